"""What all tables have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_models.files.broken import report_broken

HEAD_ROWS = 200
"""How many rows are looked at to find the columns."""
Row = tuple[int, Sequence[Any]]
"""Its number from 1, and its cells. An empty cell is the empty string."""


@dataclass(frozen=True)
class TableOptions:
    """What the user has said of their files."""

    encoding: str | None = None
    columns: Mapping[str, str | int] = field(default_factory=dict)
    """For some roles, the column's header or its number from 1."""


NO_OPTIONS = TableOptions()


@dataclass(frozen=True)
class Layout:
    """Where a table keeps what a reader wants."""

    separator: str
    columns: Mapping[str, int]
    """By role."""
    header: Sequence[str] = ()
    headings: Sequence[int] = ()
    """The lines of titles and the header."""
    allowed: frozenset[int] | None = None
    """The columns that may be filled, if a cell outside them would mean that one was cut in two."""


def is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


class Table(ABC):
    """Rows that can be read any number of times."""

    name: str
    options: TableOptions
    files: Sequence[Path] = ()
    keys: Sequence[str] | None = None
    """The columns' names, where the format keeps them apart from the rows."""
    unit = "row"
    is_typed = True
    """Whether a cell can be more than text."""

    @property
    @abstractmethod
    def heads(self) -> Mapping[str, Sequence[Row]]:
        """The first rows that are not blank, as each separator would part them."""

    @abstractmethod
    def rows(self, layout: Layout, roles: Sequence[str]) -> Iterator[Row]:
        """The cells of these `roles`, below the headings. A row that is blank, or is reported as broken, has none."""

    def class_names(self, column: int) -> Sequence[str] | None:
        """What the numbers in a column stand for, if the table says."""
        return None

    @property
    def folder(self) -> Path:
        """Where its relative paths start."""
        return self.files[0].parent if self.files else Path.cwd()

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def report(self, number: int, problem: str) -> None:
        report_broken((self.name, number), f"{self.place(number)}: {problem}")
