"""Comparing generated images with a set of real ones, and showing some."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_models.biggan.batch import Draws, Images
from lightning_models.biggan.inference import Sampler
from lightning_models.biggan.scores.features import Features
from lightning_models.biggan.sheets import nearest_to_fixed_samples, progress_sheets
from lightning_models.core.distributed import rank_and_count
from lightning_models.core.evaluation import SetResults
from lightning_models.core.reporting import warn
from lightning_models.datamodules.readers.images.levels import as_bytes, check_levels
from lightning_models.metrics import Diversity, FrechetDistance, InceptionScore, KernelDistance, Precision, Recall

_COLLAPSED = 0.25
_IN_TESTS = {"kid": KernelDistance, "precision": Precision, "recall": Recall}
_MOST_KEPT = 10_000  # Those three compare every image with every other.


def image_metrics() -> dict[str, Metric]:
    always = {"fid": FrechetDistance(), "diversity": Diversity(), "inception_score": InceptionScore()}
    return always | {name: kind() for name, kind in _IN_TESTS.items()}


def _keep(results: SetResults, features: Tensor, is_real: bool) -> None:
    for name in _IN_TESTS if results.stage == "test" else ():
        results.metrics[name].update(features, real=is_real)


def compare_with_reference(results: SetResults, data: Any, extract: Features, device: torch.device) -> None:
    """Our datamodule's real images are measured once, and kept in the cache."""
    reference = data.reference(results.stage)
    real = extract.moments(reference, data.cache_dir, device)
    results.metrics.fid.reference = results.metrics.diversity.reference = real
    results.samples.notes["compared"] = f"{len(reference.labels):,} {reference.kind}"
    if results.stage == "test":
        chosen = np.sort(np.random.default_rng(0).permutation(len(reference.labels))[:_MOST_KEPT])
        for _, features in extract.of_real(reference, chosen, device):
            _keep(results, features, True)


def update_scores(results: SetResults, batch: Draws | Images, generated: Tensor, extract: Features) -> None:
    """A batch of the user's own brings its real images with it."""
    metrics, sides, splits = results.metrics, {False: extract(generated)}, None
    if isinstance(batch, Draws):
        labels, (rank, ranks) = torch.from_numpy(batch.labels), rank_and_count()
        # The batches that only even out the ranks come to another rank than the one whose turn they were.
        new = len(labels) if batch.number % ranks == rank else 0
        numbers = list(range(batch.first, batch.first + new))
        splits = torch.tensor(numbers, dtype=torch.long) * metrics.inception_score.splits // batch.total
        results.outputs[batch.number] = len(labels)
    else:
        pixels, labels = batch
        if not results.outputs:
            check_levels(pixels, "The batch")
        numbers, new = results.number_items(len(labels))
        sides[True] = extract(pixels if pixels.dtype == torch.uint8 else as_bytes(pixels))
        results.outputs |= dict.fromkeys(numbers, 1)
    for is_real, (features, _) in sides.items():
        for metric in (metrics.fid, metrics.diversity):
            metric.update(features[:new], real=is_real, labels=labels[:new])
        _keep(results, features[: sum(number < _MOST_KEPT for number in numbers[:new])], is_real)
    if (logits := sides[False][1]) is not None:
        metrics.inception_score.update(logits[:new], splits)


def finish_set(results: SetResults, sampler: Sampler, data: Any, previews: int, is_truncated: bool) -> None:
    if not (count := sum(results.gather_outputs())):
        return
    notes, diversity = results.samples.notes, float(results.metrics.diversity.compute())
    notes["compared"] = f"{count:,} generated and {notes.get('compared', 'as many real')} images"
    if diversity < _COLLAPSED and not is_truncated:
        warn(
            f"The samples have collapsed: those of a class differ {diversity:.0%} as much as real ones. Early in "
            "a run this often passes. If it stays, lower the learning rates or set --model.diff_augment."
        )
    if previews:  # They are drawn now, because a weight average is swapped out again before they are written.
        drawing = sampler.generate, sampler.class_names, sampler.latent_size
        sheets = progress_sheets(*drawing, previews)
        if training := getattr(data, "training_images", lambda: None)():
            sheets["nearest"] = nearest_to_fixed_samples(*drawing, *training)
        results.samples.images = {name: pixels.copy for name, pixels in sheets.items()}
