"""Finding the columns that a reader wants: by the user's word, by the header, or by what their cells hold."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_models.core.reporting import first_few, say
from lightning_models.errors import InputError
from lightning_models.files.characters import as_it_looks
from lightning_models.files.tables.base import Layout, Row, Table, is_filled

MOST_HEADINGS = 10
"""The most lines of titles and column names above a table."""
_GRADED_ROWS, _MOST_COLUMNS, _LONGEST_NAME = 40, 500, 100


@dataclass(frozen=True)
class Role:
    """What a reader wants from one column."""

    rank: Callable[[str], Any]
    """How well a column's name fits. The least is best, and None is no fit."""
    grade: Callable[[Any], int] | None = None
    """How sure a cell is to belong here, from 0 for not at all. Text cannot be told in this way, but a file can."""
    is_required: bool = True


def named(*names: str) -> Callable[[str], int | None]:
    """A `rank` for these names, the best first. Case, spaces and underscores do not matter."""
    ranks = {name.replace("_", ""): rank for rank, name in enumerate(names)}
    return lambda name: ranks.get(re.sub(r"[\W_]", "", name.lower()))


def _grades(role: Role, rows: Sequence[Row]) -> list[int]:
    """Of each column."""
    totals = [0] * min(max((len(cells) for _, cells in rows), default=0), _MOST_COLUMNS)
    for _, cells in rows[:_GRADED_ROWS] if role.grade else ():
        for column, cell in enumerate(cells[:_MOST_COLUMNS]):
            totals[column] += role.grade(cell) if role.grade and is_filled(cell) else 0
    return totals


def _ranks(table: Table, name: str, role: Role, header: Sequence[Any]) -> dict[int, Any]:
    """Of the columns whose names fit."""
    titles = [as_it_looks(x) if isinstance(x, str) and len(x) < _LONGEST_NAME else "" for x in header[:_MOST_COLUMNS]]
    # The user may give all of `translation.en`, and otherwise its last part counts.
    lasts = [title.rpartition(".")[2] if table.keys else title for title in titles]
    if isinstance(stated := table.options.columns.get(name), str):
        wanted = as_it_looks(stated)
        tests = [(wanted, titles), (wanted, lasts), (wanted.casefold(), [title.casefold() for title in titles])]
        return next(({x: 0 for x, own in enumerate(some) if own == text} for text, some in tests if text in some), {})
    return {column: rank for column, title in enumerate(lasts) if title and (rank := role.rank(title)) is not None}


def _header(table: Table, roles: Mapping[str, Role], rows: Sequence[Row]) -> Row | None:
    """The first of the rows that name most roles. Text needs all of its own named, or the row could be text too."""
    if table.keys is not None:
        return 0, table.keys
    grade, best, most = next(iter(roles.values())).grade, None, 0
    for number, cells in rows[: MOST_HEADINGS + 1]:
        if grade and any(is_filled(cell) and grade(cell) for cell in cells[:_MOST_COLUMNS]):
            break
        found = [ranks for name, role in roles.items() if (ranks := _ranks(table, name, role, cells))]
        count = min(len(found), len({column for ranks in found for column in ranks}))
        if count > most and (grade or count == len(roles)):
            best, most = (number, cells), count
    return best


def _shape(cells: Sequence[Any], column: int) -> tuple[int, bool, bool, bool]:
    text = str(cells[column]).strip() if column < len(cells) else ""
    return sum(map(is_filled, cells)), "." in text, " " in text, any(map(str.isdigit, text))


def _titles(role: Role, column: int, rows: Sequence[Row]) -> list[int]:
    """The rows above the first file that are unlike its row. One that is like it has lost its own file."""
    for count, (_, first) in enumerate(rows[: MOST_HEADINGS + 1]):
        if role.grade and any(is_filled(cell) and role.grade(cell) for cell in first[:_MOST_COLUMNS]):
            alike = (n for n, (_, cells) in enumerate(rows[:count]) if _shape(cells, column) == _shape(first, column))
            return [number for number, _ in rows[: next(alike, count)]]
    return []


@dataclass(frozen=True)
class _Reading:
    layout: Layout
    merit: tuple[int, ...]
    doubt: str | None


def _read(table: Table, roles: Mapping[str, Role], separator: str, rows: Sequence[Row]) -> _Reading:
    start, header = _header(table, roles, rows) or (0, ())
    headings, body = [number for number, _ in rows if number <= start], [row for row in rows if row[0] > start]
    columns, total, doubt = dict[str, int](), 0, None
    for name, role in roles.items():
        grades, stated = _grades(role, body), table.options.columns.get(name)
        grades += [0] * (len(header) - len(grades))
        ranks = {stated - 1: 0} if isinstance(stated, int) else _ranks(table, name, role, header)
        ranks = {column: rank for column, rank in ranks.items() if column < len(grades)}
        if stated is None and role.grade and not any(grades[column] for column in ranks):
            ranks = {column: column for column, grade in enumerate(grades) if grade} or ranks
        merits = sorted((-grades[x], rank, x) for x, rank in ranks.items() if x not in columns.values())
        if merits:
            columns[name], total = merits[0][2], total - merits[0][0]
        if merits[1:] and merits[0][:2] == merits[1][:2] and not role.grade:
            doubt = f"{header[merits[0][2]]!r} and {header[merits[1][2]]!r} could both be the {name}"
    first = next(iter(roles))
    if first in columns and not table.is_typed:
        headings += _titles(roles[first], columns[first], body)
    is_whole = all(name in columns for name, role in roles.items() if role.is_required)
    wide = sum(len(cells) > max(columns.values(), default=0) for _, cells in body)
    # With one cell to read, the others may hold what they like.
    allowed = frozenset(range(len(header))) if header and len(columns) > 1 else None
    merit = total, is_whole, len(columns), wide * is_whole, start
    return _Reading(Layout(separator, columns, header, headings, allowed), merit, doubt)


def find_columns(table: Table, roles: Mapping[str, Role]) -> Layout:
    """The reading that finds most. It may lack roles. Spaces part cells only where files are named."""
    names_files = next(iter(roles.values())).grade is not None
    readings = [_read(table, roles, x, rows) for x, rows in table.heads.items() if x != " " or names_files]
    best = max(readings, key=lambda reading: reading.merit)
    if best.doubt:
        raise InputError(f"In {table.name}, the columns {best.doubt}. Name the right one with --data.columns.")
    if absent := [name for name in roles if name in table.options.columns and name not in best.layout.columns]:
        raise InputError(
            f"{table.name} has no column {table.options.columns[absent[0]]!r} for the {absent[0]}. "
            f"{describe(table)} Check --data.columns."
        )
    return best.layout


def describe(table: Table) -> str:
    """For a message about a column that is missing."""
    if table.keys is not None:
        return f"Its columns are {first_few(table.keys, 20)}."
    rows = next(iter(table.heads.values()))
    return f"Its {table.unit} {rows[0][0]} is {list(rows[0][1])!r:.200}." if rows else "It is empty."


def say_headings(table: Table, layout: Layout) -> None:
    """A header explains itself, but a title may be a row that was misjudged."""
    if numbers := layout.headings[: len(layout.headings) - bool(layout.header)]:
        say(f"Passing over the heading of {table.name}, in line{'s' * (len(numbers) > 1)} {first_few(numbers)}.")
