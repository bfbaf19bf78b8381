"""Scoring generated pictures against real ones with one extractor."""

import hashlib
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightning_models import kernels
from lightning_models.biggan.batch import Draws, Reference
from lightning_models.biggan.extractors import Extractor, Pixels, ResNet18
from lightning_models.biggan.inception import Inception
from lightning_models.biggan.scores import FeatureSums, Moments, diversity, frechet_distance
from lightning_models.distributed import from_all_ranks
from lightning_models.errors import InputError
from lightning_models.reporting import progress_bar
from lightning_models.settings import suggest
from lightning_models.storage.cache import cached_folder, digest

_PRETRAINED: dict[str, type[Inception | ResNet18]] = {"inception": Inception, "resnet18": ResNet18}
_REAL_BATCH = 50


def score_modes(extractor: str) -> dict[str, Literal["min", "max"]]:
    """The distance first. Only Inception's scores may be set beside published ones, so only they have plain names."""
    ending = "" if extractor == "inception" else f"_{extractor}"
    by_logits: dict[str, Literal["max"]] = {} if extractor == "pixels" else {f"inception_score{ending}": "max"}
    return {f"fid{ending}": "min", f"diversity{ending}": "max", **by_logits}


def shipped_extractor(name: str, weights: Path | None, cache_dir: Path) -> Extractor:
    if name == "pixels":
        if weights is not None:
            raise InputError("The extractor pixels has no weights. Leave extractor_weights out, or name another.")
        return Pixels()
    if name not in _PRETRAINED:
        raise InputError(f"There is no extractor {name!r}. {suggest(name, ['pixels', *_PRETRAINED])}")
    extractor = _PRETRAINED[name]()
    extractor.load(weights, cache_dir)
    return extractor


class Judge:
    """This is no `nn.Module`, so that the extractor stays out of checkpoints, DDP and train mode."""

    def __init__(self, name: str, extractor: Extractor, cache_dir: Path, rank: int, ranks: int) -> None:
        self.name, self.extractor = name, extractor.eval().requires_grad_(False)
        self.cache_dir, self.rank, self.ranks = cache_dir, rank, ranks
        contents = hashlib.sha256(type(extractor).__qualname__.encode())
        for tensor in extractor.state_dict().values():
            contents.update(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())
        self._identity = contents.hexdigest()
        self._generated: FeatureSums | None = None

    def _describe(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        with kernels.without_autocast(pixels):
            features, logits = self.extractor.to(pixels.device)(pixels)
        return features, logits

    def reset(self) -> None:
        self._generated = None

    def add(self, pixels: Tensor, draws: Draws, classes: int) -> None:
        self._generated = self._generated or FeatureSums(classes)
        # The batches that only even out the ranks come to another rank than the one whose turn they were.
        kept = len(pixels) if draws.number % self.ranks == self.rank else 0
        features, logits = self._describe(pixels)
        self._generated.add(features[:kept], torch.from_numpy(draws.labels[:kept]))
        if logits is not None:
            self._generated.add_logits(logits[:kept], draws.first, draws.total)

    def scores(self, reference: Reference, device: torch.device) -> dict[str, float]:
        """Of all that the ranks have added. They must call this together."""
        assert self._generated is not None
        self._generated.join_ranks()
        generated, real = self._generated.moments(), self._real_moments(reference, device)
        values = frechet_distance(real, generated), diversity(generated, real), self._generated.inception_score()
        self.reset()
        return {name: x for name, x in zip(score_modes(self.name), values, strict=False) if x is not None}

    def _real_moments(self, reference: Reference, device: torch.device) -> Moments:
        folder = self.cache_dir / "moments" / digest(self.name, self._identity, reference.digest(), device.type)
        if not all(from_all_ranks(folder.is_dir())):
            moments = self._measure(reference, device)._asdict()
            cached_folder(folder, lambda partial: save_file(moments, partial / "moments.safetensors"))
        return Moments(**load_file(folder / "moments.safetensors"))

    def _measure(self, reference: Reference, device: torch.device) -> Moments:
        labels = torch.from_numpy(reference.labels).long()
        sums, starts = FeatureSums(int(labels.max()) + 1), range(0, len(labels), _REAL_BATCH)
        with progress_bar("Describing the real pictures", len(starts), "batches") as bar:
            for start in starts[self.rank :: self.ranks] or [None]:
                numbers = np.arange(start or 0, min((start or 0) + _REAL_BATCH, len(labels)))
                pixels = torch.from_numpy(reference.read(numbers)).permute(0, 3, 1, 2).contiguous()
                kept = 0 if start is None else len(numbers)  # A rank with no share still needs the sums' sizes.
                sums.add(self._describe(pixels.to(device))[0][:kept], labels[numbers[:kept]])
                bar.update(self.ranks)
        sums.join_ranks()
        return sums.moments()
