"""The Fréchet distance, the Inception Score and diversity, from sums that ranks can add up."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_models.distributed import sum_on_host_

_SPLITS = 10


class Moments(NamedTuple):
    mean: Tensor
    covariance: Tensor
    spread: Tensor
    """The features' summed variance within a class, or over all where no class has two pictures."""


def _on_grid(values: Tensor, bits: int) -> Tensor:
    """Sums of such numbers are exact in float64, so that the score does not depend on who added what."""
    return (values * 2.0**bits).round() / 2.0**bits


class FeatureSums:
    """Kept on the CPU, since an NPU has no float64. Every rank must add a batch, if only an empty one."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.sums: dict[str, Tensor] = {}

    def _total(self, name: str, *shape: int) -> Tensor:
        if name not in self.sums:
            self.sums[name] = torch.zeros(shape, dtype=torch.float64)
        return self.sums[name]

    def add(self, features: Tensor, labels: Tensor) -> None:
        rows, size = _on_grid(features.cpu().double(), 16), features.shape[1]
        self._total("counts", self.classes).index_add_(0, labels, rows.new_ones(len(rows)))
        self._total("by_class", self.classes, size).index_add_(0, labels, rows)
        self._total("products", size, size).addmm_(rows.T, rows)

    def add_logits(self, logits: Tensor, first: int, total: int) -> None:
        """For the pictures from `first` on. Each tenth of the `total` is scored apart."""
        splits = torch.arange(first, first + len(logits)) * _SPLITS // total
        shares = logits.cpu().double().softmax(1)
        rows = torch.cat([torch.ones(len(shares), 1), torch.special.entr(shares).sum(1, keepdim=True), shares], 1)
        self._total("splits", _SPLITS, rows.shape[1]).index_add_(0, splits, _on_grid(rows, 32))

    def join_ranks(self) -> None:
        for total in self.sums.values():
            sum_on_host_(total)

    def moments(self) -> Moments:
        counts, by_class, products = (self.sums[name] for name in ("counts", "by_class", "products"))
        count, mean = counts.sum(), by_class.sum(0) / counts.sum()
        covariance = (products - count * mean.outer(mean)) / (count - 1)
        within = products.trace() - (by_class.square().sum(1) / counts.clamp(min=1)).sum()
        freedom = count - counts.count_nonzero()
        return Moments(mean, covariance, (within / freedom if freedom else covariance.trace()).clamp(min=0))

    def inception_score(self) -> float | None:
        """The exponential of the mutual information between picture and class, averaged over the splits."""
        if "splits" not in self.sums:
            return None
        filled = self.sums["splits"][self.sums["splits"][:, 0] > 0]
        means = filled[:, 1:] / filled[:, :1]
        return float((torch.special.entr(means[:, 1:]).sum(1) - means[:, 0]).exp().mean())


def frechet_distance(one: Moments, other: Moments) -> float:
    if not (one.covariance.isfinite().all() and other.covariance.isfinite().all()):
        return math.nan
    # The product of the covariances has the eigenvalues of a symmetric matrix, which are found stably.
    values, vectors = torch.linalg.eigh(one.covariance)
    root = vectors * values.clamp(min=0).sqrt()
    shared = torch.linalg.eigvalsh(root.T @ other.covariance @ root).clamp(min=0).sqrt().sum()
    distance = (one.mean - other.mean).square().sum() + one.covariance.trace() + other.covariance.trace() - 2 * shared
    return max(float(distance), 0.0)


def diversity(generated: Moments, real: Moments) -> float:
    """How far generated pictures of one class lie apart, as a share of how far real ones do."""
    return float((generated.spread / real.spread).sqrt()) if real.spread > 0 else 1.0
