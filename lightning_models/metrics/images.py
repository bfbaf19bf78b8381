"""Scores of generated images, from the features and logits of any extractor.

Torchmetrics' own keep float64 on the device, which an NPU lacks, and put their extractor into checkpoints.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_models.core.randomness import derive_seed
from lightning_models.core.settings import check_range
from lightning_models.metrics.base import SumMetric, add_sums, as_score


class Moments(NamedTuple):
    mean: Tensor
    covariance: Tensor
    spread: Tensor
    """The features' summed variance within a class, or over all where no class has two images."""

    @classmethod
    def of(cls, sums: dict[str, Tensor]) -> "Moments":
        """From `feature_sums`."""
        counts, by_class, products = sums["counts"], sums["by_class"], sums["products"]
        count, mean = counts.sum(), by_class.sum(0) / counts.sum()
        covariance = (products - count * mean.outer(mean)) / (count - 1)
        within = products.trace() - (by_class.square().sum(1) / counts.clamp(min=1)).sum()
        freedom = count - counts.count_nonzero()
        return cls(mean, covariance, (within / freedom if freedom else covariance.trace()).clamp(min=0))


def _on_grid(values: Tensor, bits: int) -> Tensor:
    """Sums of such numbers are exact in float64, so that a score does not depend on which rank added what."""
    return (values * 2.0**bits).round() / 2.0**bits


def _sum_by(groups: Tensor, rows: Tensor) -> Tensor:
    return rows.new_zeros(int(groups.max()) + 1, *rows.shape[1:]).index_add_(0, groups, rows)


def feature_sums(features: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
    if not len(features):
        return {}
    rows = _on_grid(features.detach().cpu().double(), 16)
    labels = rows.new_zeros(len(rows), dtype=torch.long) if labels is None else labels.cpu().long()
    counts = _sum_by(labels, rows.new_ones(len(rows)))
    return {"counts": counts, "by_class": _sum_by(labels, rows), "products": rows.T @ rows}


def frechet_distance(one: Moments, other: Moments) -> float:
    if not (one.covariance.isfinite().all() and other.covariance.isfinite().all()):
        return math.nan
    # The product of the covariances has the eigenvalues of a symmetric matrix, which are found stably.
    values, vectors = torch.linalg.eigh(one.covariance)
    root = vectors * values.clamp(min=0).sqrt()
    shared = torch.linalg.eigvalsh(root.T @ other.covariance @ root).clamp(min=0).sqrt().sum()
    distance = (one.mean - other.mean).square().sum() + one.covariance.trace() + other.covariance.trace() - 2 * shared
    return max(float(distance), 0.0)


class _Comparison(SumMetric):
    reference: Moments | None = None
    """The real images' moments, where they are known already. Until `reset`, they stand in for real features."""

    def update(self, features: Tensor, real: bool, labels: Tensor | None = None) -> None:
        """[count, size] features of real or of generated images, and perhaps their classes' numbers."""
        side = "real" if real else "fake"
        self._add(**{f"{side}.{name}": values for name, values in feature_sums(features, labels).items()})

    def _moments(self, side: str) -> Moments | None:
        sums = {name.removeprefix(side): x for name, x in add_sums(self.parts).items() if name.startswith(side)}
        return Moments.of(sums) if sums else None

    def _compare(self, real: Moments, generated: Moments) -> float:
        raise NotImplementedError

    def compute(self) -> Tensor:
        real, generated = self.reference or self._moments("real."), self._moments("fake.")
        return as_score(self._compare(real, generated) if real and generated else math.nan)

    def reset(self) -> None:
        super().reset()
        self.reference = None


class FrechetDistance(_Comparison):
    """Between normal distributions fitted to real and to generated features. On Inception's, it is the FID."""

    higher_is_better = False

    def _compare(self, real: Moments, generated: Moments) -> float:
        return frechet_distance(real, generated)


class Diversity(_Comparison):
    """How far generated images of one class lie apart, as a share of how far real ones do. Mode collapse gives 0."""

    higher_is_better = True

    def _compare(self, real: Moments, generated: Moments) -> float:
        return float((generated.spread / real.spread).sqrt()) if real.spread > 0 else 1.0


class InceptionScore(SumMetric):
    """The exponential of the mutual information between image and class, averaged over `splits` parts of the set."""

    higher_is_better = True

    def __init__(self, splits: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.splits = splits
        check_range(self, "splits", low=1)

    def update(self, logits: Tensor, split: Tensor | None = None) -> None:
        """[count, classes] logits. `split` gives each image's part; by default that is drawn, from a fixed seed."""
        if not len(logits):
            return
        if split is None:
            random = torch.Generator().manual_seed(derive_seed("splits", self.update_count))
            split = torch.randint(self.splits, (len(logits),), generator=random)
        shares = logits.detach().cpu().double().softmax(1)
        rows = torch.cat([torch.ones_like(shares[:, :1]), torch.special.entr(shares).sum(1, keepdim=True), shares], 1)
        self._add(splits=_sum_by(split.cpu(), _on_grid(rows, 32)))

    def compute(self) -> Tensor:
        if (sums := add_sums(self.parts).get("splits")) is None:
            return as_score(math.nan)
        filled = sums[sums[:, 0] > 0]
        means = filled[:, 1:] / filled[:, :1]  # The entropy, and then each class's share.
        score: Tensor = (torch.special.entr(means[:, 1:]).sum(1) - means[:, 0]).exp().mean()
        return score
