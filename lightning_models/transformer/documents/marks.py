"""Putting markup and emoji into a translation that was made without them."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from lightning_models.transformer.documents.alignment import Alignment, Values, best_run
from lightning_models.transformer.documents.spans import Range

_TAG = regex.compile(r"[<\[](/?)([\w:.-]+)")
_MOST_MARKS = 500  # Beyond so many in a sentence, pairs are not sought.
_Role = Literal["opening", "closing", "alone"]


def is_separator(mark: str) -> bool:
    """Whether it parts words as a space does."""
    return mark.lower().startswith(("&nbsp;", "\\", "<br"))


class Mark(NamedTuple):
    """Text that was taken out before character `place`, with the spaces that stood round it."""

    place: int
    text: str
    space_before: bool
    space_after: bool


@dataclass
class _Element:
    """A pair of marks with what lies between them, or a mark alone."""

    opening: Mark
    closing: Mark | None = None
    children: list["_Element"] = field(default_factory=list)


def _closes(mark: str, opening: str) -> bool:
    if (tag := _TAG.match(mark)) and (other := _TAG.match(opening)):
        return bool(tag[1]) and not other[1] and tag[2].lower() == other[2].lower()
    return (mark.startswith("](") and opening in ("[", "![")) or (mark == opening and not mark.strip("*_~"))


def _nest(marks: list[Mark]) -> list[_Element]:
    if len(marks) > _MOST_MARKS:
        return [_Element(mark) for mark in marks]
    elements: list[_Element] = []
    for mark in marks:
        places = (n for n in reversed(range(len(elements))) if not elements[n].closing)
        if (place := next((n for n in places if _closes(mark.text, elements[n].opening.text)), None)) is None:
            elements.append(_Element(mark))
        else:
            elements[place:] = [_Element(elements[place].opening, mark, elements[place + 1 :])]
    return elements


class _Placer:
    """Places are gaps between words: gap n lies before word n."""

    def __init__(self, alignment: Alignment, unbroken: list[Range]) -> None:
        self.alignment, self.starts = alignment, [start for start, _ in alignment.source_words]
        self.closed = {gap for place in unbroken for gap in alignment.target_range(place)[1:]}

    def _gap(self, mark: Mark) -> int:
        return bisect.bisect_left(self.starts, mark.place)

    def _run(self, first: int, last: int, taken: NDArray[np.bool_], low: int) -> tuple[int, int] | None:
        """The free target words that translate the source words from `first` to before `last`."""
        if taken.all():
            return None
        gains = self.alignment.gains(range(first, last))
        gains[low : low + len(taken)][taken] = -1e6
        start, end = best_run(gains, low, low + len(taken))
        while start in self.closed and start > low and not taken[start - 1 - low]:
            start -= 1
        while end in self.closed and end - low < len(taken) and not taken[end - low]:
            end += 1
        return start, end

    @cached_property
    def _shares(self) -> Values:
        """Each source word has one say, so that an article stays with its own and not with its noun."""
        shares: Values = (self.alignment.links / self.alignment.links.max(1, keepdims=True, initial=1e-9)) ** 2
        return shares

    def _cut(self, gap: int, allowed: list[int]) -> int:
        """The allowed gap that keeps most of what lies on either side of the source's `gap` on that side."""
        links = self._shares
        kept = np.concatenate([[0], (links[:gap].max(0, initial=0) - links[gap:].max(0, initial=0)).cumsum()])
        return max(allowed, key=lambda place: (place not in self.closed, kept[place]))

    def place(self, elements: list[_Element], source: range, target: range) -> Iterator[tuple[int, Mark, _Role]]:
        """Each mark's gap and role, in the order of writing. Pairs stay nested."""
        taken, runs = np.zeros(len(target), bool), dict[int, tuple[int, int]]()
        gaps = [(self._gap(one.opening), self._gap(one.closing or one.opening)) for one in elements]
        for number, (first, last) in enumerate(gaps):
            is_all = (first, last) == (source.start, source.stop)
            if first < last and (
                run := (target.start, target.stop) if is_all else self._run(first, last, taken, target.start)
            ):
                runs[number], taken[run[0] - target.start : run[1] - target.start] = run, True
        allowed = [n for n in range(target.start, target.stop + 1) if not any(a < n < b for a, b in runs.values())]
        for number, (first, _) in enumerate(gaps):
            if number not in runs:
                edges = {source.stop: target.stop, source.start: target.start}
                allowed = allowed[allowed.index(edges[first] if first in edges else self._cut(first, allowed)) :]
                runs[number] = allowed[0], allowed[0]
        for number in sorted(runs, key=lambda n: (runs[n], n)):
            one, (start, end) = elements[number], runs[number]
            yield start, one.opening, "opening" if one.closing else "alone"
            if one.closing:
                yield from self.place(one.children, range(*gaps[number]), range(start, end))
                yield end, one.closing, "closing"


def mark_edits(alignment: Alignment, marks: list[Mark], unbroken: list[Range]) -> list[tuple[int, int, str]]:
    """The ranges of the target, and their new text, that put each mark where its place in the source has gone.

    No mark goes inside one of the target's `unbroken` ranges.
    """
    if not marks:
        return []
    target, words, count = alignment.target, alignment.target_words, len(alignment.source_words)
    placer = _Placer(alignment, unbroken)
    by_gap = defaultdict(list)
    for gap, mark, role in placer.place(_nest(marks), range(count), range(len(words))):
        by_gap[gap].append((mark, role))
    ends, starts = [0, *(end for _, end in words)], [*(start for start, _ in words), len(target)]
    return [
        (ends[gap], starts[gap], _filled(target[ends[gap] : starts[gap]], placed, gap == 0, gap == len(words)))
        for gap, placed in by_gap.items()
    ]


def edited(text: str, edits: list[tuple[int, int, str]]) -> str:
    for start, end, new in sorted(edits, key=lambda edit: edit[:2], reverse=True):
        text = text[:start] + new + text[end:]
    return " ".join(filter(None, text.split(" ")))


def _filled(space: str, placed: list[tuple[Mark, _Role]], is_first: bool, is_last: bool) -> str:
    """A gap's text. Pairs hug their words, and a mark alone keeps the spaces that it had."""
    text = ""
    for mark, role in placed:
        keeps_spaces = role == "alone" or is_first or is_last
        if (keeps_spaces and mark.space_before) or (role == "opening" and space and " " not in text):
            text = text.removesuffix(" ") + " "
        text += mark.text + " " * (keeps_spaces and mark.space_after and (is_first or bool(space)))
    last, role = placed[-1]
    hugs_next = role == "opening" or (
        not last.space_after and (is_separator(last.text) or (role == "alone" and last.space_before))
    )
    return text if hugs_next or text.endswith(" ") else text + space
