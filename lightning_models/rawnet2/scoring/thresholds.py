"""From scored trials to a threshold for each kind of audio, and from a score to a probability."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_models.audio.quality import Kind
from lightning_models.core.reporting import warn
from lightning_models.metrics.verification import ErrorCurve

_FEWEST_ERRORS = 3  # With none among n trials, the rate may still be 3 / n.
_ALIKE = 0.5
"""The share of random strangers who have one sex. They make nearly all false accepts, so a rate must hold for them."""
_ENOUGH, _ENOUGH_SHARE = 100, 0.2  # Of a condition's strangers, for it to say something of a kind of audio.
_TAIL, _LEAST_TAIL = 0.01, 10  # The share and the number of the highest scores that show how fast they thin out.


class Scored(NamedTuple):
    """The trials under one condition."""

    scores: np.ndarray
    kinds: np.ndarray
    """[trials, 2]"""


class OperatingPoint(NamedTuple):
    """How to decide on one kind of audio. What has not been measured is zero."""

    threshold: float
    tail: float = 0.0
    """The rise in the threshold that divides the false accepts by e."""
    slope: float = 0.0
    offset: float = 0.0
    evidence: float = 0.0
    """The number of recordings that it was measured on."""

    def among(self, people: int, is_cosine: bool = False) -> float:
        """The threshold at which a stranger passes for any of so many people as seldom as for one."""
        rise, room = self.tail * math.log(people), 1 - self.threshold
        # Cosines end at one, and thin out ever faster on the way there.
        return self.threshold + (-room * math.expm1(-rise / room) if is_cosine and room > 0 else rise)

    def probability(self, score: float) -> float | None:
        """By Laplace's rule, n recordings cannot show odds beyond n + 1 to 1."""
        most = math.log1p(self.evidence)
        return (1 + math.tanh(min(max(self.slope * score + self.offset, -most), most) / 2)) / 2 if most else None


def _union(kinds: np.ndarray) -> np.ndarray:
    return np.asarray(kinds[:, 0] | kinds[:, 1])


def choose_threshold(same: np.ndarray, strangers: np.ndarray, false_accept_rate: float | None) -> float:
    """The lowest that lets in no more of the alike strangers than asked, or else that of equal errors."""
    if false_accept_rate is None:
        scores = np.concatenate([same, strangers])
        return ErrorCurve.of(scores, np.arange(len(scores)) < len(same)).equal_error()[1]
    highest_rejected = np.sort(strangers)[::-1][int(_ALIKE * false_accept_rate * len(strangers))]
    return float(np.nextafter(np.float32(highest_rejected), np.float32(np.inf)))


def fit_logistic(same: np.ndarray, strangers: np.ndarray) -> tuple[float, float]:
    """The slope and offset that turn a score into log odds, with both kinds of trial equally likely (Platt, 1999)."""
    from scipy.optimize import minimize  # Slow to import.

    scores, counts = np.concatenate([same, strangers]).astype(np.float64), [len(same), len(strangers)]
    # Soft labels keep the slope finite where the two kinds do not overlap.
    labels = np.repeat([(counts[0] + 1) / (counts[0] + 2), 1 / (counts[1] + 2)], counts)
    weights, mean, deviation = np.repeat(1 / np.array(counts), counts), float(scores.mean()), float(scores.std()) or 1
    standard = (scores - mean) / deviation

    def cross_entropy(line: np.ndarray) -> float:
        odds = line[0] * standard + line[1]
        return float(weights @ (np.logaddexp(0, odds) - labels * odds))

    slope, offset = minimize(cross_entropy, np.array([1.0, 0.0])).x.tolist()
    return slope / deviation, offset - slope * mean / deviation


def operating_points(
    conditions: Mapping[str, Scored], is_target: np.ndarray, false_accept_rate: float | None, recordings: int
) -> dict[Kind, OperatingPoint]:
    """For each kind of audio that the trials have enough of. The condition with the highest threshold decides."""
    count = int((~is_target).sum())
    if false_accept_rate is not None and count < (needed := math.ceil(_FEWEST_ERRORS / false_accept_rate)):
        warn(
            f"{count:,} different-speaker trials are too few to show a false-accept rate of {false_accept_rate:g}: "
            f"that takes {needed:,}. The true rate may be as high as {min(_FEWEST_ERRORS / count, 1):.2g}."
        )
    points = {}
    for kind in np.unique([one.kinds for one in conditions.values()]).tolist():
        same = np.concatenate([scores[is_target & (_union(kinds) == kind)] for scores, kinds in conditions.values()])
        # Strangers are most alike where both have the flaws.
        groups = [scores[~is_target & (kinds == kind).all(1)] for scores, kinds in conditions.values()]
        if not len(same) or not (groups := [x for x in groups if len(x) >= min(_ENOUGH, _ENOUGH_SHARE * count)]):
            continue
        thresholds = [choose_threshold(same, one, false_accept_rate) for one in groups]
        strangers = groups[np.argmax(thresholds)]
        highest = np.sort(strangers)[-max(round(_TAIL * len(strangers)), _LEAST_TAIL) :]
        slope, offset = fit_logistic(same, strangers)
        tail = float(highest.mean() - highest[0])
        points[Kind(kind)] = OperatingPoint(max(thresholds), tail, slope, offset + math.log(_ALIKE), recordings)
    return points


def error_table(
    conditions: Mapping[str, Scored], is_target: np.ndarray, points: Mapping[Kind, OperatingPoint]
) -> dict[str, str]:
    """A trial of a kind that has no threshold counts as rejected."""
    rows = {}
    for name, (scores, kinds) in conditions.items():
        rows[name] = f"EER {ErrorCurve.of(scores, is_target).equal_error()[0]:5.1%}"
        if points:
            thresholds = np.array(
                [points[kind].threshold if kind in points else math.inf for kind in _union(kinds).tolist()]
            )
            rejects, accepts = (scores < thresholds)[is_target].mean(), (scores >= thresholds)[~is_target].mean()
            rows[name] += f", false rejects {rejects:5.1%}, false accepts {accepts:5.1%}"
    return rows
