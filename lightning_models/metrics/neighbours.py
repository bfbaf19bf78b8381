"""Scores of generated images that need every image's features, and not only their moments."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_models.metrics.base import HostMetric, as_score

_SUBSETS, _SUBSET_SIZE = 100, 1000
_NEIGHBOUR = 3
_BLOCK = 1000


class _FeatureSets(HostMetric):
    _fewest = 2

    def update(self, features: Tensor, real: bool) -> None:
        """[count, size] features of real or of generated images."""
        self.parts.append((real, features.detach().to("cpu", torch.float32, copy=True)))

    def _compare(self, real: Tensor, generated: Tensor) -> float:
        raise NotImplementedError

    def compute(self) -> Tensor:
        sides = [[features for is_real, features in self.parts if is_real == side] for side in (True, False)]
        if min(sum(map(len, side)) for side in sides) < self._fewest:
            return as_score(math.nan)
        real, generated = (rows[rows.sum(1).argsort()] for rows in map(torch.cat, sides))  # Whichever rank had them.
        return as_score(self._compare(real, generated))


class KernelDistance(_FeatureSets):
    """The KID of Bińkowski et al. (2018), over 100 seeded subsets of up to 1,000. It has no bias on small sets."""

    higher_is_better = False

    def _compare(self, real: Tensor, generated: Tensor) -> float:
        from torchmetrics.image.kid import poly_mmd  # Its class draws subsets from torch's global state.

        size, random = min(len(real), len(generated), _SUBSET_SIZE), torch.Generator().manual_seed(0)

        def subset(features: Tensor) -> Tensor:
            return features[torch.randperm(len(features), generator=random)[:size]].double()

        return sum(float(poly_mmd(subset(real), subset(generated))) for _ in range(_SUBSETS)) / _SUBSETS


def _distances(rows: Tensor, others: Tensor) -> Iterator[Tensor]:
    centre = others.mean(0)  # Products of centred features lose less to rounding.
    centred = others - centre
    return (torch.cdist(block - centre, centred) for block in rows.split(_BLOCK))


def _share_inside(points: Tensor, support: Tensor) -> float:
    """The share of `points` that lie as near to one of `support` as its third neighbour does."""
    radii = torch.cat([block.kthvalue(_NEIGHBOUR + 1).values for block in _distances(support, support)])
    return sum(int((block <= radii).any(1).sum()) for block in _distances(points, support)) / len(points)


class Precision(_FeatureSets):
    """The share of generated images that lie among real ones, after Kynkäänniemi et al. (2019)."""

    higher_is_better, _fewest = True, _NEIGHBOUR + 1

    def _compare(self, real: Tensor, generated: Tensor) -> float:
        return _share_inside(generated, real)


class Recall(_FeatureSets):
    """The share of real images that lie among generated ones, likewise. Mode collapse lowers it."""

    higher_is_better, _fewest = True, _NEIGHBOUR + 1

    def _compare(self, real: Tensor, generated: Tensor) -> float:
        return _share_inside(real, generated)
