"""Finding where two sides of a corpus have slipped against each other, by the lengths of their lines."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

_CORRELATION = 0.8  # Of translations' lengths. Multi30k's captions reach 0.87, and running text more.
_OUTLIERS = 0.05
_MOST_SHIFT = 10
_LEAST_LEAD = 0.3  # Nats a pair. A true slip has about 1.
_MARGIN = 8.0  # Nats beyond the evidence that chance would give once in the whole search.


class Slip(NamedTuple):
    start: int
    """The place of the first pair that is affected, from 0."""
    length: int
    shift: int
    """How much further on a source's translation stands."""

    def describe(self, line: int) -> str:
        lines = f"{abs(self.shift)} line{'s' * (abs(self.shift) > 1)} {'lower' if self.shift > 0 else 'higher'}"
        return f"Judging by their lengths, each translation stands {lines} than its source from about line {line:,}"


def _normal_scores(lengths: ArrayLike) -> NDArray[np.float32]:
    """Each length's quantile, in a standard normal distribution."""
    values = np.asarray(lengths, np.int32)
    counts = np.bincount(values)
    scores: NDArray[np.float32] = ndtri((counts.cumsum() - counts / 2) / len(values)).astype(np.float32)[values]
    return scores


def _evidence(x: NDArray[np.float32], y: NDArray[np.float32]) -> NDArray[np.float32]:
    """The log-likelihood ratio that these lengths belong to translations, against unrelated lines."""
    rho, rest = _CORRELATION, 1 - _CORRELATION**2
    ratio = np.exp((2 * rho * x * y - rho**2 * (x * x + y * y)) / (2 * rest)) / math.sqrt(rest)
    evidence: NDArray[np.float32] = np.log((1 - _OUTLIERS) * ratio + _OUTLIERS)
    return evidence


def _is_sharp(slip: Slip, x: NDArray[np.float32], y: NDArray[np.float32]) -> bool:
    """Where a corpus is sorted by length, or repeats itself, the next shifts fit about as well."""
    places = np.arange(slip.start, slip.start + slip.length)
    lower, own, higher = (_evidence(x[places], y.take(places + slip.shift + n, mode="clip")).mean() for n in (-1, 0, 1))
    return bool(own - max(lower, higher) > _LEAST_LEAD)


def find_slips(source_lengths: ArrayLike, target_lengths: ArrayLike, more_shifts: Iterable[int] = ()) -> list[Slip]:
    """For each shift, the stretch that it pairs up best, if that is far beyond chance. The earliest comes first."""
    if min(np.size(source_lengths), np.size(target_lengths)) <= _MOST_SHIFT:
        return []
    x, y = _normal_scores(source_lengths), _normal_scores(target_lengths)
    count, slips = min(len(x), len(y)), []
    as_given = _evidence(x[:count], y[:count]).clip(0)  # Lines that fit as they stand count for nothing.
    for shift in {*range(-_MOST_SHIFT, _MOST_SHIFT + 1), *more_shifts} - {0}:
        first, end = max(-shift, 0), min(count, len(y) - shift)
        if end <= first:
            continue
        gains = _evidence(x[first:end], y[first + shift : end + shift]) - as_given[first:end]
        totals = np.append(0, gains.cumsum(dtype=np.float64))
        last = int((totals - np.minimum.accumulate(totals)).argmax())
        start = int(totals[: last + 1].argmin())
        slip = Slip(first + start, last - start, shift)
        if totals[last] - totals[start] > math.log(2 * _MOST_SHIFT * count) + _MARGIN and _is_sharp(slip, x, y):
            slips.append(slip)
    return sorted(slips)
