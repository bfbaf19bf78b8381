"""Means over items of unequal size."""

import math

import numpy as np
from torch import Tensor

from lightning_models.errors import InputError
from lightning_models.metrics.base import Ids, ItemMetric, Values, as_array


class _Mean(ItemMetric):
    def _score(self, values: np.ndarray, weights: np.ndarray) -> float:
        return float((values * weights).sum() / weights.sum()) if weights.any() else math.nan


class WeightedMean(_Mean):
    """Like torchmetrics' `MeanMetric`, but it knows items by their ids, and a NaN makes it NaN."""

    def update(self, values: Values, weights: Values, ids: Ids = None) -> None:
        """Each item's mean, and its number of tokens, frames or samples."""
        self._add(ids, as_array(values, np.float64), as_array(weights, np.float64))


class MelDistance(_Mean):
    """The mean absolute difference of log-mel spectrograms, in which every frame weighs the same."""

    higher_is_better = False

    def update(self, preds: Tensor, target: Tensor, ids: Ids = None, lengths: Ids = None) -> None:
        """[bands, frames] or [batch, bands, frames] each. `lengths` gives each clip's frames, if there is padding."""
        if preds.shape != target.shape or preds.dim() not in (2, 3):
            shapes = f"{list(preds.shape)} and {list(target.shape)}"
            raise InputError(f"MelDistance takes two mels of one shape, [batch, bands, frames], not {shapes}.")
        errors = (preds.float() - target.float()).abs().reshape(-1, *preds.shape[-2:])
        frames = as_array([errors.shape[2]] * len(errors) if lengths is None else lengths, np.int64)
        means = [float(clip[:, :count].mean()) for clip, count in zip(errors, frames.tolist(), strict=True)]
        self._add(ids, np.array(means), frames)
