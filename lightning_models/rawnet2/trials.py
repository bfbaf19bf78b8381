"""Trial lists in VoxCeleb's and in Kaldi's form."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_models.errors import InputError
from lightning_models.storage.lists import as_path_text, entries_of, is_header, ways_to_split

_LEADING, _TRAILING = {"1": 1, "0": 0}, {"target": 1, "nontarget": 0, "1": 1, "0": 0}


@dataclass(frozen=True)
class Trials:
    """Pairs of recordings to compare. Each recording is listed once."""

    names: list[str]
    pairs: np.ndarray
    """[trials, 2] numbers of names."""
    is_target: np.ndarray | None
    """Whether a trial has one speaker, if the list says."""

    def lines(self, scores: np.ndarray) -> list[str]:
        """`<enrol> <test> <score>`, and `target` or `nontarget` where that is known."""
        names = [*map(quoted, self.names)]
        kinds = [2] * len(scores) if self.is_target is None else self.is_target.tolist()
        rows, labels = zip(*self.pairs.T.tolist(), scores.tolist(), kinds, strict=True), (" nontarget", " target", "")
        return [f"{names[one]} {names[other]} {score:.6f}{labels[kind]}" for one, other, score, kind in rows]


def quoted(name: str) -> str:
    return f'"{name}"' if len(name.split()) > 1 else name


def _parse(fields: list[str]) -> tuple[str, str, int] | None:
    """The two names and the label, which is -1 if there is none."""
    if len(fields) == 3 and fields[2].lower() in ("target", "nontarget"):
        return fields[0], fields[1], _TRAILING[fields[2].lower()]
    if len(fields) == 3 and fields[0] in _LEADING:
        return fields[1], fields[2], _LEADING[fields[0]]
    if len(fields) == 3 and fields[2] in _TRAILING:
        return fields[0], fields[1], _TRAILING[fields[2]]
    return (fields[0], fields[1], -1) if len(fields) == 2 and fields[0] not in _LEADING else None


def _parse_line(text: str) -> tuple[str, str, int] | None:
    """A name may hold a separator, so a reading that finds a label beats one that does not."""
    readings = [parsed for fields in ways_to_split(text) if (parsed := _parse(fields))]
    return max(readings, key=lambda parsed: parsed[2] >= 0, default=None)


def read_trials(
    path: Path, locate: Callable[[str], str | None], where: str, *, labelled: bool
) -> tuple[Trials, list[str]]:
    """The trials, and each name's file. `locate` finds that, or gives None; `where` says where it looks."""
    numbers: dict[str, int] = {}
    files, columns = list[str](), array("i")
    for place, (line, text) in enumerate(entries_of(path)):
        parsed = _parse_line(text)
        if place == 0 and is_header(text) and (parsed is None or (parsed[2] < 0 and locate(parsed[0]) is None)):
            continue
        if parsed is None or (labelled and parsed[2] < 0):
            raise InputError(
                f"{path}, line {line}: {text[:200]!r} is no trial. Write `1|0 ENROL TEST` or "
                "`ENROL TEST target|nontarget`, with quotes round a name that has spaces."
            )
        for name in parsed[:2]:
            if (number := numbers.get(name)) is None:
                if (file := locate(as_path_text(name))) is None:
                    raise InputError(
                        f"{path}, line {line}: there is no recording {name} {where}. Correct or remove it."
                    )
                number = numbers[name] = len(files)
                files.append(file)
            columns.append(number)
        columns.append(parsed[2])
    table = np.frombuffer(columns, np.int32).reshape(-1, 3)
    if not len(table):
        raise InputError(f"{path} holds no trials. Add some.")
    if labelled and len(kinds := np.unique(table[:, 2])) == 1:
        kind = "same-speaker" if kinds[0] else "different-speaker"
        raise InputError(f"{path} has only {kind} trials, and an error rate needs both kinds. Add the other kind.")
    is_target = table[:, 2] == 1 if table[:, 2].min() >= 0 else None
    return Trials([as_path_text(name) for name in numbers], table[:, :2], is_target), files
