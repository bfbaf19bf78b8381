"""The features by which generated images are compared with real ones."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_models import kernels
from lightning_models.biggan.batch import Reference
from lightning_models.biggan.scores.dinov2 import DINOv2
from lightning_models.biggan.scores.extractors import Extractor, Pixels, Pretrained, ResNet18
from lightning_models.biggan.scores.inception import Inception
from lightning_models.core.distributed import from_all_ranks, host_group, rank_and_count
from lightning_models.core.randomness import seeded_cpu
from lightning_models.core.reporting import progress_bar
from lightning_models.core.settings import suggest
from lightning_models.errors import InputError
from lightning_models.files.cache import cached_folder, digest, is_intact
from lightning_models.metrics.base import add_sums, sum_over_ranks
from lightning_models.metrics.images import Moments, feature_sums

_PRETRAINED: dict[str, type[Pretrained]] = {"dinov2": DINOv2, "inception": Inception, "resnet18": ResNet18}
_REAL_BATCH = 50


def score_name(score: str, extractor: str) -> str:
    """Only Inception's scores may be set beside published ones, so only they have plain names."""
    return score if extractor == "inception" else f"{score}_{extractor}"


def shipped_extractor(name: str, weights: Path | None, cache_dir: Path) -> Extractor:
    if name == "pixels":
        if weights is not None:
            raise InputError("The extractor pixels has no weights. Leave extractor_weights out, or name another.")
        return Pixels()
    if name not in _PRETRAINED:
        raise InputError(f"There is no extractor {name!r}. {suggest(name, ['pixels', *_PRETRAINED])}")
    extractor = _PRETRAINED[name]()
    try:
        extractor.load(weights, cache_dir)
    except InputError as error:
        if weights is not None:
            raise
        raise InputError(
            f"The extractor for scoring is missing. {error} Or give its file as --model.extractor_weights, "
            "or score without one by --model.extractor pixels. The command `score` has them without `model.`"
        ) from None
    return extractor


class Features:
    """Runs an extractor. This is no `nn.Module`, so that the extractor stays out of checkpoints, DDP and train mode."""

    def __init__(self, name: str, make: Callable[[], Extractor]) -> None:
        self.name, self._make = name, make

    @cached_property
    def extractor(self) -> Extractor:
        """Made at its first use, since that may take a download."""
        with seeded_cpu(0), torch.inference_mode(False):
            return self._make().eval().requires_grad_(False)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        with kernels.without_autocast(pixels), kernels.tensor_float32(pixels.device, False):
            features, logits = self.extractor.to(pixels.device)(pixels)
        return features, logits

    def moments(self, reference: Reference, cache_dir: Path, device: torch.device) -> Moments:
        """Those of the real images, which are measured once. The ranks must call this together."""
        weights = hashlib.sha256(type(self.extractor).__qualname__.encode())
        for tensor in self.extractor.state_dict().values():
            weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
        folder = cache_dir / "moments" / digest(self.name, weights.hexdigest(), reference.digest(), device.type)
        if not all(from_all_ranks(is_intact(folder))):
            moments = self._measure(reference, device)._asdict()
            cached_folder(folder, lambda partial: save_file(moments, partial / "moments.safetensors"))
        return Moments(**load_file(folder / "moments.safetensors"))

    def of_real(
        self, reference: Reference, numbers: np.ndarray, device: torch.device
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """This rank's batches of these images' numbers, each with its features."""
        (rank, ranks), starts = rank_and_count(), range(0, len(numbers), _REAL_BATCH)
        with progress_bar("Extracting the real images' features", len(starts), "batches") as bar:
            for start in starts[rank::ranks]:
                batch = numbers[start : start + _REAL_BATCH]
                pixels = torch.from_numpy(reference.read(batch)).permute(0, 3, 1, 2).contiguous()
                yield batch, self(pixels.to(device))[0]
                bar.update(ranks)

    def _measure(self, reference: Reference, device: torch.device) -> Moments:
        labels, sums = torch.from_numpy(reference.labels), dict[str, Tensor]()
        for numbers, features in self.of_real(reference, np.arange(len(labels)), device):
            sums = add_sums([sums, feature_sums(features, labels[numbers])])
        return Moments.of(sum_over_ranks(sums, host_group()))
