"""CSV, TSV and lists, as people and spreadsheets write them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from lightning_models.errors import InputError
from lightning_models.files.kinds import text_kind
from lightning_models.files.tables.base import HEAD_ROWS, Layout, Row, Table, TableOptions
from lightning_models.files.tables.columns import MOST_HEADINGS
from lightning_models.files.text import read_lines

SEPARATORS = "\t|;, "
"""In the order to try them, since a cell may hold the later ones. A space stands for any run of white space."""
_WORD = re.compile(r'"([^"]*)"|(\S+)')
_NUMBER = re.compile(r"[-+\d.,]*")


def words_of(line: str) -> list[str]:
    """Double quotes keep a word together."""
    return [quoted or bare for quoted, bare in _WORD.findall(line)] if '"' in line else line.split()


def is_comment(line: str) -> bool:
    return line.lstrip()[:2] in ("# ", "#")


def _quoted_record(first: str, rest: Iterable[str], separator: str) -> tuple[list[str] | None, list[str]]:
    """The cells that begin in the line `first`, or None if the quotes do not pair up, and the lines that they take."""
    lines = list[str]()

    def taken() -> Iterator[str]:
        for line in itertools.chain([first], rest):
            lines.append(line)
            yield line + "\n"

    def parse(source: Iterable[str]) -> list[str] | None:
        try:
            return next(csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            return None

    # The module takes spaces before a quoted cell, but not after it.
    padding = rf'(?<=") +(?={re.escape(separator)}|$)'
    return parse(taken()) or parse(re.sub(padding, "", line) + "\n" for line in lines), lines


def _has_quoted_cells(lines: Iterator[str], separator: str) -> bool:
    """Corpora with tabs or bars take quotation marks as text. Only a file that is quoted throughout does not."""
    mark = re.escape(separator)
    cell = re.compile(rf'(?:^|{mark})(?: *"((?:[^"]|"")*+)" *|([^"\n{mark}]*))(?={mark}|\Z)')
    always, only_as_needed, has_doubled, has_any = True, True, False, False
    for number, line in enumerate(lines):
        if '"' not in line:
            always &= (number < MOST_HEADINGS and not has_any) or not line.strip(SEPARATORS)
            continue
        cells, taken = _quoted_record(line, lines, separator)
        found = list(cell.finditer(record := "\n".join(taken)))
        if cells is None or "".join(match[0] for match in found) != record:
            return False
        quoted, has_any = [match[1] for match in found if match[1] is not None], True
        if any(separator in text and ("\n" in text or len(cells) == 1) for text in quoted):
            return False  # A quotation that opens in one sentence, and closes in another.
        always &= all(_NUMBER.fullmatch(match[2] or "") for match in found)
        only_as_needed &= all(re.search(rf"[\n,;{mark}]", text) for text in quoted)
        has_doubled |= any('""' in text or "\n" in text for text in quoted)
    return has_any and (always or only_as_needed or has_doubled)


class Delimited(Table):
    """The csv module reads quoted cells. Which separator parts them is for `find_columns` to say."""

    unit, is_typed = "line", False

    def __init__(
        self, name: str, lines: Callable[[], Iterator[str]], options: TableOptions, has_comments: bool = False
    ) -> None:
        self.name, self._lines, self.options, self._has_comments = name, lines, options, has_comments
        self._is_quoted = {",": True, ";": True, " ": False}

    @classmethod
    def of_file(cls, path: Path, options: TableOptions, has_comments: bool = False) -> Self:
        lines = partial(read_lines, path, options.encoding, are_items=True)
        table = cls.of_stream(str(path), lines(), options) if path.is_fifo() else cls(str(path), lines, options)
        table.files, table._has_comments = (path,), has_comments
        return table

    @classmethod
    def of_stream(cls, name: str, lines: Iterator[str], options: TableOptions) -> Self:
        """Its rows can be read once. It waits for few lines, so between tabs and bars quotation marks are text."""
        head = []
        for line in itertools.islice(lines, 2 * MOST_HEADINGS):
            head.append(line)
            if sum(bool(cell.strip()) for cell in line.split("\t")) > 1:
                break
        table = cls(name, lambda: itertools.chain(head, lines), options)
        table._head, table._is_quoted = head, table._is_quoted | {"\t": False, "|": False}
        return table

    @cached_property
    def _head(self) -> list[str]:
        filled = itertools.count()  # Of the lines so far.
        return list(itertools.takewhile(lambda line: not line or next(filled) < HEAD_ROWS, self._lines()))

    @cached_property
    def heads(self) -> Mapping[str, Sequence[Row]]:
        if kind := text_kind("\n".join(line[:500] for line in self._head[:MOST_HEADINGS])):
            raise InputError(
                f"{self.name} is {kind}, and no table that we read under this name. Give CSV, TSV, JSON lines or "
                "Parquet or, for parallel text, a file that ends in .tmx, .xlf or .po."
            )
        used = [x for x in SEPARATORS if x == "\t" or any(x in line for line in self._head)]
        rows = {separator: self._records(iter(self._head), separator) for separator in used}
        return {x: [(n, cells) for n, cells, _ in rows[x] if "".join(cells).strip(SEPARATORS)] for x in used}

    def _records(self, source: Iterator[str], separator: str) -> Iterator[tuple[int, list[str], bool]]:
        """Each one's first line, its cells, and whether its quotes pair up. If not, it is that line alone."""
        again, number = deque[str](), 1

        def take() -> str | None:
            return again.popleft() if again else next(source, None)

        while (line := take()) is not None:
            if self._has_comments and is_comment(line):
                yield number, [], True
            elif separator == " " or '"' not in line or not self._has_quotes(separator):
                yield number, words_of(line) if separator == " " else line.split(separator), True
            else:
                cells, taken = _quoted_record(line, iter(take, None), separator)
                yield number, line.split(separator) if cells is None else cells, cells is not None
                if cells is None:
                    again.extendleft(taken[:0:-1])
                else:
                    number += len(taken) - 1
            number += 1

    def _has_quotes(self, separator: str) -> bool:
        if separator not in self._is_quoted:
            self._is_quoted[separator] = _has_quoted_cells(self._lines(), separator)
        return self._is_quoted[separator]

    def rows(self, layout: Layout, roles: Sequence[str]) -> Iterator[Row]:
        columns, start = [layout.columns[role] for role in roles], max(layout.headings, default=0)
        width, allowed, header = max(columns) + 1, layout.allowed, list(layout.header)
        is_plain = allowed == frozenset(range(len(allowed or ())))
        for number, cells, is_sound in self._records(self._lines(), layout.separator):
            if number <= start or (header and cells == header):  # Joined files repeat their header.
                continue
            if not is_sound and (allowed is not None or any('"' in cell for cell in cells[:width])):
                self.report(number, 'a quoted cell does not end where it should. Inside one, write each " as "".')
            elif not "".join(cells).strip(SEPARATORS):
                pass
            elif len(cells) < width or (
                allowed is not None
                and (not is_plain or len(cells) > len(allowed))
                and any(cell.strip() for column, cell in enumerate(cells) if column not in allowed)
            ):
                self.report(
                    number,
                    f"expected {' and '.join(roles)} in {len(allowed or range(width))} cells parted by "
                    f"{layout.separator!r}, but found {len(cells)}. Put a cell that holds that mark or a line break "
                    "in double quotes. If there are more columns, give them a header.",
                )
            else:
                yield number, [cells[column] for column in columns]
                continue
            yield number, ()
