"""From scored trials to a threshold, and from a score to a probability."""

import math
from collections.abc import Sequence

import numpy as np

from lightning_models.core.reporting import warn
from lightning_models.metrics.verification import ErrorCurve

_FEWEST_ERRORS = 3  # With none among n trials, the rate may still be 3 / n.


def choose_threshold(scores: Sequence[np.ndarray], is_target: np.ndarray, false_accept_rate: float | None) -> float:
    """For the same trials under one condition or more.

    It is the lowest at which no condition has more false accepts than asked, or else that of equal errors over all.
    """
    if false_accept_rate is None:
        return ErrorCurve.of(np.concatenate(scores), np.tile(is_target, len(scores))).equal_error()[1]
    count, needed = int((~is_target).sum()), math.ceil(_FEWEST_ERRORS / false_accept_rate)
    if count < needed:
        warn(
            f"{count:,} different-speaker trials are too few to show a false-accept rate of {false_accept_rate:g}: "
            f"that takes {needed:,}. The true rate may be as high as {min(_FEWEST_ERRORS / count, 1):.2g}."
        )
    highest_rejected = max(np.sort(one[~is_target])[::-1][int(false_accept_rate * count)] for one in scores)
    return float(np.nextafter(np.float32(highest_rejected), np.float32(np.inf)))


def fit_logistic(scores: np.ndarray, is_target: np.ndarray) -> list[float]:
    """The slope and offset that turn a score into log odds, with both kinds of trial equally likely (Platt, 1999)."""
    from scipy.optimize import minimize  # Slow to import.

    same, different = is_target.sum(), (~is_target).sum()
    # Soft labels keep the slope finite where the two kinds do not overlap.
    labels = np.where(is_target, (same + 1) / (same + 2), 1 / (different + 2))
    weights, mean, deviation = (
        np.where(is_target, 1 / same, 1 / different),
        float(scores.mean()),
        float(scores.std()) or 1,
    )
    standard = (scores.astype(np.float64) - mean) / deviation

    def cross_entropy(line: np.ndarray) -> float:
        odds = line[0] * standard + line[1]
        return float(weights @ (np.logaddexp(0, odds) - labels * odds))

    slope, offset = minimize(cross_entropy, np.array([1.0, 0.0])).x.tolist()
    return [slope / deviation, offset - slope * mean / deviation]


def probability(score: float, line: Sequence[float]) -> float:
    return (1 + math.tanh((line[0] * score + line[1]) / 2)) / 2
