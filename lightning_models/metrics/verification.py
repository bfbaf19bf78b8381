"""Error rates of verification trials. Unlike torchmetrics' `BinaryEER`, they interpolate, as the field's tools do."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from lightning_models.core.settings import check_range
from lightning_models.metrics.base import Ids, ItemMetric, Values, as_array


@dataclass(frozen=True)
class ErrorCurve:
    """The error rates when scores from each threshold up are accepted. Thresholds rise; the last accepts nothing."""

    thresholds: np.ndarray
    misses: np.ndarray
    false_accepts: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, is_target: np.ndarray) -> "ErrorCurve":
        thresholds = np.unique(scores).astype(np.float64)
        thresholds = np.append(thresholds, thresholds[-1] + 1e-6)
        targets, others = np.sort(scores[is_target]), np.sort(scores[~is_target])
        misses, rejected = (np.searchsorted(kind, thresholds) / len(kind) for kind in (targets, others))
        return cls(thresholds, misses, 1 - rejected)

    def equal_error(self) -> tuple[float, float]:
        """The rate at which both errors are equal, interpolated between the curve's points, and its threshold."""
        gap = self.misses - self.false_accepts  # Strictly rising, from -1 to 1.
        # Any threshold down to the score below gives the same errors, and the middle is the safest for new trials.
        middles = (self.thresholds + np.append(self.thresholds[0], self.thresholds[:-1])) / 2
        return float(np.interp(0, gap, self.misses)), float(np.interp(0, gap, middles))

    def min_dcf(self, prior: float) -> float:
        """The lowest detection cost with equal costs of both errors, over that of always giving the same answer."""
        return float((prior * self.misses + (1 - prior) * self.false_accepts).min() / min(prior, 1 - prior))


class _TrialMetric(ItemMetric):
    """NaN unless there are trials of both kinds, and all their scores are finite."""

    higher_is_better = False

    def update(self, preds: Values, target: Values, ids: Ids = None) -> None:
        """Each trial's score, on any scale, and whether its two sides are the same speaker."""
        self._add(ids, as_array(preds, np.float64), as_array(target, bool))

    def _score(self, scores: np.ndarray, is_target: np.ndarray) -> float:
        is_defined = is_target.any() and not is_target.all() and np.isfinite(scores).all()
        return self._error(scores, is_target) if is_defined else math.nan

    def _error(self, scores: np.ndarray, is_target: np.ndarray) -> float:
        raise NotImplementedError


class EER(_TrialMetric):
    """The equal error rate, in percent."""

    threshold: float | None = None
    """The score at which both errors were equal in the latest `compute`."""

    def _error(self, scores: np.ndarray, is_target: np.ndarray) -> float:
        rate, self.threshold = ErrorCurve.of(scores, is_target).equal_error()
        return 100 * rate


class MinDCF(_TrialMetric):
    """The normalised minimum detection cost, where `prior` is the assumed share of same-speaker trials."""

    def __init__(self, prior: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.prior = prior
        check_range(self, "prior", low=1e-9, below=1)

    def _error(self, scores: np.ndarray, is_target: np.ndarray) -> float:
        return ErrorCurve.of(scores, is_target).min_dcf(self.prior)


class GaussianEER(_TrialMetric):
    """The EER, as a share, of two normal distributions fitted to the scores. With few trials it is steadier."""

    def _error(self, scores: np.ndarray, is_target: np.ndarray) -> float:
        same, different = scores[is_target], scores[~is_target]
        return NormalDist().cdf(float((different.mean() - same.mean()) / max(different.std() + same.std(), 1e-12)))
