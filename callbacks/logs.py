"""The files behind a run's loggers. Trouble with one never stops the run, and never destroys what it held."""

import csv
import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_models.core.framework import ExperimentWriter
from lightning_models.core.reporting import warn
from lightning_models.files.atomic import copy_file, write_text

_Row = dict[str, str]
_NUMBER = re.compile(r"(-?(\d+\.?\d*(e[-+]?\d+)?|nan|inf))?", re.IGNORECASE | re.ASCII)


class LogFile:
    """Takes a record whole or not at all, and tells of trouble once."""

    def __init__(self) -> None:
        self._has_failed = False

    def attempt(self, path: Path, write: Callable[[], object]) -> bool:
        try:
            write()
        except OSError as error:
            if not self._has_failed:
                warn(f"Cannot write to {path} ({error.strerror}). The run goes on, and this log may have gaps.")
            self._has_failed = True
            return False
        return True

    def append(self, path: Path, record: bytes) -> bool:
        def write() -> None:
            with path.open("ab", buffering=0) as stream:
                size, rest = stream.tell(), record
                try:
                    while rest:
                        rest = rest[stream.write(rest) :]
                except OSError:
                    stream.truncate(size)
                    raise

        return self.attempt(path, write)


def _cells(line: str) -> list[str]:
    """A spreadsheet may have saved the file with semicolons or tabs, and then with decimal commas."""
    separator = next((one for one in ";\t" if one in line), ",")
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() if separator == "," else cell.strip().replace(",", ".") for cell in cells]


def _read_table(contents: bytes) -> tuple[list[str], list[_Row], bool]:
    """The columns, the rows that can be made out, and whether those are all that the file holds."""
    text = contents.decode("utf-8-sig", "surrogateescape")
    lines = [line for line in re.split("[\r\n]", text) if line]
    start = next((number for number, line in enumerate(lines) if "step" in _cells(line)), None)
    if start is None:
        return [], [], not lines
    is_ours = not re.search("[;\t]", lines[start])
    columns, *table = map(_cells, lines[start:])
    if table and len(table[-1]) < len(columns) and not text.endswith("\n"):  # A kill can leave half a line.
        table.pop()
    is_whole = is_ours and start == 0 and "" not in columns and len(set(columns)) == len(columns)
    rows = []
    for cells in table:
        row = {name: cell for name, cell in zip(columns, cells, strict=False) if name and _NUMBER.fullmatch(cell)}
        row["step"] = re.sub(r"\.00?$", "", row.get("step", ""))  # As pandas may write it.
        is_whole &= len(row) == len(cells) == len(columns) and row["step"].isdigit()
        rows += [row] * (row["step"].isdigit() and not any(cells[len(columns) + 1 :]))
    return [*filter(None, columns)], rows, is_whole


class MetricsTable(ExperimentWriter):
    """Lightning's deletes the file that it finds, and rewrites it in place when a column is added."""

    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate, self._file = locate, LogFile()
        self._first_undone: int | None = None
        self.metrics, self.metrics_keys = [], []

    def log_hparams(self, params: dict[str, Any]) -> None:
        """They are in `config.yaml` and in every checkpoint."""

    def rewind(self, step: int) -> None:
        self._first_undone = step
        self.save()

    def save(self) -> None:
        """Rows that cannot be written now wait for the next time."""
        names = [name for row in self.metrics for name in row]
        if not names and self._first_undone is None:
            return
        path = self._locate(self.NAME_METRICS_FILE)
        is_stale = self._first_undone is not None or not set(names) <= set(self.metrics_keys) or not path.exists()
        if is_stale and not self._file.attempt(path, lambda: self._rewrite(path, names)):
            return
        rows = [{name: f"{x:.7g}" for name, x in row.items()} | {"step": str(row["step"])} for row in self.metrics]
        if self._file.append(path, _as_csv(self.metrics_keys, rows, header=False).encode()):
            self.metrics = []

    def _rewrite(self, path: Path, new_columns: list[str]) -> None:
        columns, rows, is_whole = _read_table(path.read_bytes() if path.exists() else b"")
        if not is_whole:
            names = (path.with_suffix(f".{number}.csv").name for number in itertools.count(1))
            copy_file(path, copy := next(one for one in map(self._locate, names) if not one.exists()))
            warn(f"{path.name} was changed outside this run. It is kept as {copy.name}, and {len(rows):,} rows go on.")
        columns = list(dict.fromkeys(["step", "epoch", *columns, *new_columns]))
        kept = [row for row in rows if self._first_undone is None or float(row["step"]) < self._first_undone]
        write_text(path, _as_csv(columns, kept, header=True))
        self.metrics_keys, self._first_undone = columns, None


def _as_csv(columns: list[str], rows: list[_Row], header: bool) -> str:
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
