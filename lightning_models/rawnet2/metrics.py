"""Scoring trials, and the error rates of those scores. It is all NumPy on the host, which has float64."""

from dataclasses import dataclass

import numpy as np

_CACHED_VALUES = 1 << 18


def unit_rows(embeddings: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("...d,...d->...", embeddings, embeddings))[..., None]
    rows: np.ndarray = embeddings / lengths.clip(1e-12)
    return rows


def cosine_scores(embeddings: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The cosine of each of [trials, 2] row numbers. Rows are gathered a cacheful at a time, and never all copied."""
    lengths = np.sqrt(np.einsum("nd,nd->n", embeddings, embeddings)).clip(1e-12)
    scores, step = np.empty(len(pairs), np.float32), max(_CACHED_VALUES // embeddings.shape[1], 1)
    for start in range(0, len(pairs), step):
        one, other = pairs[start : start + step].T
        scores[start : start + step] = np.einsum("nd,nd->n", embeddings[one], embeddings[other])
    cosines: np.ndarray = scores / (lengths[pairs[:, 0]] * lengths[pairs[:, 1]])
    return cosines


def as_norm(scores: np.ndarray, embeddings: np.ndarray, pairs: np.ndarray, cohort: np.ndarray, top: int) -> np.ndarray:
    """Each score as the mean of two z-scores: among the `top` cosines of either side with the `cohort` of speakers."""
    cohort, step = unit_rows(cohort), max(16 * _CACHED_VALUES // len(cohort), 1)
    top = min(top, len(cohort))
    means, deviations = np.empty((2, len(embeddings)), np.float32)
    for start in range(0, len(embeddings), step):
        closest = np.partition(unit_rows(embeddings[start : start + step]) @ cohort.T, -top, axis=1)[:, -top:]
        means[start : start + step], deviations[start : start + step] = closest.mean(1), closest.std(1).clip(1e-6)
    normalised: np.ndarray = ((scores[:, None] - means[pairs]) / deviations[pairs]).mean(1)
    return normalised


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
