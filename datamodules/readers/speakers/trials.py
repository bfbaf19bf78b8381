"""Trial lists in VoxCeleb's and in Kaldi's form."""

import functools
import itertools
import math
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken
from lightning_models.files.listing import as_path_text
from lightning_models.files.tables import Layout, Role, Table, describe, find_columns, named, say_headings
from lightning_models.files.tables.writing import path_cell

_WORDS = {"target": 1, "nontarget": 0, "non-target": 0, "true": 1, "false": 0, "same": 1, "different": 0}
_NUMBER = re.compile(r"[01]([.,]0*)?([eE][-+]?0+)?")
_NAMES = {"enrol": named("enrol", "enroll", "enrolment", "enrollment"), "test": named("test")}
_LABEL = Role(named("label", "is_target", "is_same", "same_speaker", "target_type", "key", "match"), is_required=False)
_FORM = "Write `1|0 ENROL TEST` or `ENROL TEST target|nontarget`, with quotes round a name that has spaces."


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


def is_audio_name(cell: Any) -> bool:
    return isinstance(cell, str) and as_path_text(cell).lower().endswith(AUDIO_SUFFIXES)


def _label(cell: Any) -> int | None:
    text = str(cell).strip().lower()
    return int(text[0]) if _NUMBER.fullmatch(text) else _WORDS.get(text)


def _label_column(table: Table, layout: Layout) -> int | None:
    """For a header that names none. Words are likelier labels than numbers, and so is a column that varies."""
    rows = [cells for number, cells in table.heads[layout.separator] if number not in layout.headings]
    columns = dict(enumerate(itertools.zip_longest(*rows, fillvalue="")))
    labels = {n: [*map(_label, cells)] for n, cells in columns.items() if n not in layout.columns.values()}
    found = [n for n, own in labels.items() if 2 * own.count(None) <= len(own)]
    found = [n for n in found if None not in labels[n]] or found
    found = [n for n in found if str(columns[n][0]).strip().lower() in _WORDS] or found
    found = [n for n in found if {0, 1} <= {*labels[n]}] or found
    if len({tuple(labels[n]) for n in found}) > 1:
        raise InputError(
            f"{table.name}: columns {found[0] + 1} and {found[1] + 1} could both be the labels. Remove one, or add a "
            "header that calls the right one `label`."
        )
    return found[0] if found else None


def _layout(table: Table, find: Callable[[str], str | None], where: str) -> Layout:
    def grade(cell: Any) -> int:
        is_found = find(str(cell)) is not None  # A label of 1 may find 1.wav.
        return is_audio_name(cell) + is_found + (is_found and _label(cell) is None)

    layout = find_columns(table, {**{role: Role(rank, grade) for role, rank in _NAMES.items()}, "label": _LABEL})
    if not _NAMES.keys() <= (columns := dict(layout.columns)).keys():
        raise InputError(f"{table.name} has no trials of two recordings {where}. {describe(table)} {_FORM}")
    is_named = any(rank(title) is not None for rank in _NAMES.values() for title in layout.header)
    if not is_named and not _NAMES.keys() & table.options.columns.keys():
        columns |= zip(_NAMES, sorted(columns[role] for role in _NAMES), strict=True)
    if "label" not in columns and (label := _label_column(table, layout)) is not None:
        columns["label"] = label
    return replace(layout, columns=columns)


def read_trials(
    listed: Table, locate: Callable[[str], str | None], where: str, *, labelled: bool
) -> tuple[Trials, list[str]]:
    """The trials, and each name's file. `locate` finds that, or gives None; `where` says where it looks."""
    find = functools.cache(lambda name: locate(as_path_text(name)) if name.strip() else None)
    layout, path = _layout(listed, find, where), listed.name
    if labelled and "label" not in layout.columns:
        raise InputError(f"{path} has no labels. {describe(listed)} {_FORM}")
    say_headings(listed, layout)
    numbers, columns = dict[str, int](), array("i")
    with gathering_broken():
        for line, cells in listed.rows(layout, [role for role in (*_NAMES, "label") if role in layout.columns]):
            if not (names := [str(cell).strip() for cell in cells[:2]]):
                continue
            label = _label(cells[2]) if len(cells) > 2 else -1
            if label is None:
                listed.report(line, f"{cells[2]!r:.200} is no label. {_FORM}")
            elif missing := [name for name in names if find(name) is None]:
                listed.report(line, f"there is no recording {missing[0]} {where}. Correct or remove it.")
            else:
                columns.extend([*(numbers.setdefault(name, len(numbers)) for name in names), label])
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
