"""Lists of recordings."""

import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from lightning_models.core.reporting import say
from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken, report_broken
from lightning_models.files.listing import FileFinder, composed, find_files, find_named, without_suffix
from lightning_models.files.lists import MOST_HEADINGS, as_path_text, cells_of, entries_of, is_header, say_headings

_SEPARATORS = "|\t;,"  # Tried in this order, since a name may hold the later ones.


class _List:
    """Each line has a path from the list's folder, or the name of a clip in `wavs/` there, and perhaps more cells."""

    def __init__(self, path: Path, suffixes: tuple[str, ...]) -> None:
        self.path, self.suffixes, self._find = path, suffixes, FileFinder()
        self.wavs = find_named(path.parent, ["wavs"])
        self.head = list(itertools.islice(entries_of(path), 2 * MOST_HEADINGS))

    @functools.cached_property
    def _clips(self) -> dict[str, Path]:
        wavs = self.wavs if self.wavs and self.wavs.is_dir() else None
        return {composed(without_suffix(x)): wavs / x for x in find_files(wavs, self.suffixes)} if wavs else {}

    def as_file(self, text: str) -> str:
        return os.path.normpath(self.path.parent / local_path(text))

    def _locate(self, text: str) -> Path | None:
        if file := self._find(self.as_file(text)):
            return Path(file)
        return self._clips.get(composed(text)) or self._clips.get(composed(without_suffix(text)))

    def _is_name(self, cell: str) -> bool:
        return as_path_text(cell).lower().endswith(self.suffixes)

    @functools.cached_property
    def _column(self) -> tuple[str, int] | None:
        """The separator and the number of a column that has a name on the last lines of the head, if there is one."""
        for separator in f"{_SEPARATORS} ":
            rows = [cells_of(line, separator) for _, line in self.head[-MOST_HEADINGS:]]
            columns = [next((n for n, cell in enumerate(row) if self._is_name(cell)), None) for row in rows]
            named = [(column, row) for column, row in zip(columns, rows, strict=True) if column is not None]
            is_regular = len({column for column, _ in named}) == 1 and all(len(row) > 1 for _, row in named)
            if is_regular and any(self._locate(as_path_text(row[column])) for column, row in named):
                return separator, named[0][0]
        return None

    def names_in(self, line: str) -> Iterator[str]:
        """What may be the line's file, the likeliest first."""
        yield as_path_text(line.partition("|")[0]) if self._column is None else as_path_text(line)
        if self._column is not None:
            yield from map(as_path_text, cells_of(line, self._column[0])[self._column[1] :][:1])
        for separator in _SEPARATORS:
            yield from map(as_path_text, [line.partition(separator)[0], *cells_of(line, separator)[:1]])

    def file_of(self, line: str) -> Path | None:
        return next(filter(None, map(self._locate, self.names_in(line))), None)

    def headings(self) -> list[int]:
        """The lines above the first file that are unlike its line. One that is like it has lost its own file."""
        first = next((line for _, line in self.head if self.file_of(line)), None)
        if first is None:
            return [number for number, line in self.head[:1] if is_header(line)]

        def is_heading(line: str) -> bool:
            if line == first or any(self._is_name(cell) for x in f"{_SEPARATORS} " for cell in cells_of(line, x)):
                return False
            has_names = any(map(self._is_name, self.names_in(first)))
            separator = next((x for x in _SEPARATORS if x in first), "|")
            own, usual = ([*filter(None, cells_of(text, separator))] for text in (line, first))
            return has_names or is_header(line) or len(own) == 1 < len(usual) or " " in "".join(own[:1])

        return [number for number, _ in itertools.takewhile(lambda entry: is_heading(entry[1]), self.head)]

    def missing(self, number: int, line: str) -> str:
        name = min(filter(self._is_name, self.names_in(line)), key=len, default=next(self.names_in(line)))
        cause = " A cell cannot hold a line break, which this line's lone quote suggests." * (line.count('"') % 2)
        return (
            f"{self.path}, line {number}: there is no file {self.as_file(name)}. A line has a path from the list's "
            f"folder or a name in wavs/, and perhaps more columns.{cause} Correct the line, or remove it."
        )


def names_recordings(path: Path, suffixes: tuple[str, ...]) -> bool:
    """Whether a table is a list of recordings at all."""
    try:
        listed = _List(path, suffixes)
    except InputError:
        return False
    return any(listed.file_of(line) for _, line in listed.head)


def read_list(path: Path, suffixes: tuple[str, ...]) -> tuple[Path, list[str]]:
    """A root, and the files' names from it."""
    listed, files = _List(path := Path(os.path.normpath(path)), suffixes), []
    say_headings(path, headings := listed.headings())
    with gathering_broken():
        for number, line in itertools.islice(entries_of(path), len(headings), None):
            if (file := listed.file_of(line)) is None:
                report_broken((str(path), number), listed.missing(number, line))
            else:
                files.append(file)
    unique = list(dict.fromkeys(files))
    if len(unique) < len(files):
        say(f"Skipping {len(files) - len(unique):,} lines of {path} that repeat an earlier one.")
    roots = [root for root in (listed.wavs, path.parent) if root and all(x.is_relative_to(root) for x in unique)]
    root = roots[0] if roots else Path(os.path.commonpath([file.parent for file in unique]))
    return root, [file.relative_to(root).as_posix() for file in unique]
