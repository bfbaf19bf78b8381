"""Evaluation results, and collecting per-item records from all ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Sound:
    """Mono samples in [-1, 1]. One that `is_fixed` is the same at every step, so its file is not named by the step."""

    samples: np.ndarray
    rate: int
    is_fixed: bool = False


@dataclass
class Evaluation:
    """What a model makes of one validation or test set.

    Attributes:
        scores: Numbers to log, by short name.
        notes: What must be quoted with the scores, such as a metric's signature.
        preview: A few results as text, for people to read.
        predictions: One line for each item, in input order.
        keep_predictions: Whether they are saved even if nobody asks.
        sounds: Results to listen to, by names that are fit for files.
        pictures: Likewise, functions that draw [height, width, 3] bytes. They are called only if the picture is kept.
    """

    scores: dict[str, float]
    notes: dict[str, str] = field(default_factory=dict)
    preview: str = ""
    predictions: list[str] = field(default_factory=list)
    keep_predictions: bool = False
    sounds: dict[str, Sound] = field(default_factory=dict)
    pictures: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)


def merge_in_order(shares: list[Mapping[int, _Value]]) -> list[_Value]:
    """Join records that are keyed by item number, dropping the repeats that even out the ranks."""
    merged = {number: record for share in reversed(shares) for number, record in share.items()}
    return [merged[number] for number in sorted(merged)]
