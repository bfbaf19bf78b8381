"""Evaluation results, and collecting per-item records from all ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

_Value = TypeVar("_Value")


@dataclass
class Evaluation:
    """What a model makes of one validation or test set.

    Attributes:
        scores: Numbers to log, by short name.
        notes: What must be quoted with the scores, such as a metric's signature.
        preview: A few results as text, for people to read.
        predictions: One line for each item, in input order.
    """

    scores: dict[str, float]
    notes: dict[str, str] = field(default_factory=dict)
    preview: str = ""
    predictions: list[str] = field(default_factory=list)


def merge_in_order(shares: list[Mapping[int, _Value]]) -> list[_Value]:
    """Join records that are keyed by item number, dropping the repeats that even out the ranks."""
    merged = {number: record for share in reversed(shares) for number, record in share.items()}
    return [merged[number] for number in sorted(merged)]
