"""Trial lists in VoxCeleb's and in Kaldi's form."""

import functools
import itertools
import math
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken, report_broken
from lightning_models.files.lists import (
    MOST_HEADINGS,
    as_path_text,
    cells_of,
    entries_of,
    is_header,
    path_cell,
    say_headings,
    separators_in,
    ways_to_split,
)

_WORDS = {"target": 1, "nontarget": 0, "non-target": 0, "true": 1, "false": 0, "same": 1, "different": 0}
_NUMBER = re.compile(r"[01]([.,]0*)?([eE][-+]?0+)?")
_LABEL_COLUMN = re.compile(r"(is[_ ]?)?(label|target|same|key|match|class)([_ ]?(speaker|type))?", re.IGNORECASE)
_HEAD_LINES = 200
_Trial = tuple[str, str, int]
"""The two names and the label, which is -1 if there is none."""


@dataclass(frozen=True)
class Trials:
    """Pairs of recordings to compare. Each recording is listed once."""

    names: list[str]
    pairs: np.ndarray
    """[trials, 2] numbers of names."""
    is_target: np.ndarray | None
    """Whether a trial has one speaker, if the list says."""

    def among(self, is_kept: np.ndarray) -> "Trials":
        """Without some of the recordings, and so without their trials."""
        has_both = is_kept[self.pairs].all(1)
        pairs = (is_kept.cumsum() - 1)[self.pairs[has_both]].astype(self.pairs.dtype)
        is_target = None if self.is_target is None else self.is_target[has_both]
        return Trials(list(itertools.compress(self.names, is_kept)), pairs, is_target)

    def lines(self, scores: np.ndarray) -> list[str]:
        """`<enrol> <test> <score>`, and `target` or `nontarget` where that is known."""
        names = [*map(quoted, self.names)]
        kinds = [2] * len(scores) if self.is_target is None else self.is_target.tolist()
        rows, labels = zip(*self.pairs.T.tolist(), scores.tolist(), kinds, strict=True), (" nontarget", " target", "")
        return [f"{names[one]} {names[other]} {score:.6f}{labels[kind]}" for one, other, score, kind in rows]

    def table(self, scores: np.ndarray) -> list[Sequence[str | float | None]]:
        """The same under a header. A score that is not finite is left empty, since spreadsheets have no such number."""
        names = [*map(path_cell, self.names)]
        columns: dict[str, Sequence[str | float | None]] = {
            "enrol": [names[number] for number in self.pairs[:, 0]],
            "test": [names[number] for number in self.pairs[:, 1]],
            "score": [round(score, 6) if math.isfinite(score) else None for score in scores.tolist()],
        }
        if self.is_target is not None:
            columns["label"] = ["target" if is_target else "nontarget" for is_target in self.is_target]
        return [[*columns], *zip(*columns.values(), strict=True)]


def quoted(name: str) -> str:
    return f'"{name}"' if len(name.split()) > 1 else name


def is_audio_name(cell: str) -> bool:
    return as_path_text(cell).lower().endswith(AUDIO_SUFFIXES)


def _label(cell: str) -> int | None:
    return int(cell[0]) if _NUMBER.fullmatch(cell) else _WORDS.get(cell.lower())


def _parse(cells: list[str]) -> _Trial | None:
    if len(cells) == 3 and cells[2].lower() not in _WORDS and (label := _label(cells[0])) is not None:
        return cells[1], cells[2], label
    if len(cells) == 3 and (label := _label(cells[2])) is not None:
        return cells[0], cells[1], label
    return (cells[0], cells[1], -1) if len(cells) == 2 and cells[0] not in ("0", "1") else None


def _parse_line(text: str) -> _Trial | None:
    """A name may hold a separator, so a reading that finds a label beats one that does not."""
    readings = [parsed for cells in ways_to_split(text) if (parsed := _parse([*filter(None, cells)]))]
    return max(readings, key=lambda parsed: parsed[2] >= 0, default=None)


def _table_parser(
    path: Path, header: str, lines: Sequence[str], is_recording: Callable[[str], bool]
) -> Callable[[str], _Trial | None]:
    """For a list with further columns, whose first `lines` tell which are which. Others are read line by line."""
    plain = [parsed for parsed in map(_parse_line, lines) if parsed and all(map(is_recording, parsed[:2]))]
    for separator in separators_in(lines[0]) if 2 * len(plain) < len(lines) else ():
        columns = list(zip(*(cells_of(line, separator) for line in lines), strict=False))
        names = [n for n, cells in enumerate(columns) if 2 * sum(map(is_recording, cells)) > len(cells)]
        names = sorted(sorted(names, key=lambda n: not is_audio_name(columns[n][0]))[:2])  # A 1 may be 1.wav too.
        others = [n for n, cells in enumerate(columns) if n not in names and any(cells)]
        labels = [n for n in others if all(_label(cell) is not None for cell in columns[n])]
        if len(names) == 2 and others:
            break
    else:
        return _parse_line
    titles = cells_of(header, separator)
    labels = [n for n in others if _LABEL_COLUMN.fullmatch("".join(titles[n : n + 1]))] or labels
    labels = [n for n in labels if columns[n][0].lower() in _WORDS] or labels
    labels = [n for n in labels if len(set(columns[n])) > 1] or labels
    if len({tuple(map(_label, columns[n])) for n in labels}) > 1:
        raise InputError(
            f"{path}: columns {labels[0] + 1} and {labels[1] + 1} could both be the labels. Remove one, or add a "
            "header that calls the right one `label`."
        )

    def parse(text: str) -> _Trial | None:
        if len(cells := cells_of(text, separator)) <= max(names + labels[:1]):
            return None
        label = _label(cells[labels[0]]) if labels else -1
        return None if label is None else (cells[names[0]], cells[names[1]], label)

    return parse


def read_trials(
    path: Path, locate: Callable[[str], str | None], where: str, *, labelled: bool
) -> tuple[Trials, list[str]]:
    """The trials, and each name's file. `locate` finds that, or gives None; `where` says where it looks."""
    find = functools.cache(lambda name: locate(as_path_text(name)))

    def is_recording(cell: str) -> bool:
        return is_audio_name(cell) or bool(cell and find(cell))

    def is_heading(entry: tuple[int, str]) -> bool:
        has_label = (parsed := _parse_line(entry[1])) is not None and parsed[2] >= 0 and not is_header(entry[1])
        return not has_label and not any(map(is_recording, itertools.chain(*ways_to_split(entry[1]))))

    head = list(itertools.islice(entries_of(path), _HEAD_LINES))
    headings = list(itertools.takewhile(is_heading, head))
    if len(headings) > MOST_HEADINGS or len(headings) == len(head):  # Then it is the recordings that are missing.
        headings = [entry for entry in head[:1] if is_header(entry[1])]
    say_headings(path, [number for number, _ in headings])
    header = headings[-1][1] if headings else ""
    parse = _table_parser(path, header, [text for _, text in head[len(headings) :]], is_recording)
    numbers, columns = dict[str, int](), array("i")
    with gathering_broken():
        for line, text in itertools.islice(entries_of(path), len(headings), None):
            if (parsed := parse(text)) is None or (labelled and parsed[2] < 0):
                problem = (
                    f"{text[:200]!r} is no trial. Write `1|0 ENROL TEST` or `ENROL TEST target|nontarget`, with quotes "
                    "round a name that has spaces."
                )
            elif missing := [name for name in parsed[:2] if find(name) is None]:
                problem = f"there is no recording {missing[0]} {where}. Correct or remove it."
            else:
                columns.extend([*(numbers.setdefault(name, len(numbers)) for name in parsed[:2]), parsed[2]])
                continue
            report_broken((str(path), line), f"{path}, line {line}: {problem}")
    table = np.frombuffer(columns, np.int32).reshape(-1, 3)
    if not len(table):
        raise InputError(f"{path} holds no trials. Add some.")
    if labelled and len(kinds := np.unique(table[:, 2])) == 1:
        kind = "same-speaker" if kinds[0] else "different-speaker"
        raise InputError(f"{path} has only {kind} trials, and an error rate needs both kinds. Add the other kind.")
    is_target = table[:, 2] == 1 if table[:, 2].min() >= 0 else None
    return Trials([as_path_text(name) for name in numbers], table[:, :2], is_target), [
        str(find(name)) for name in numbers
    ]
