"""Lightning's CSV and TensorBoard loggers, made to run on unbroken across a resume.

A store cannot append. For a folder there, they write on this machine, and `upload` their files with each checkpoint.
"""

import csv
import io
import itertools
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_models.core.framework import (
    CSVLogger,
    ExperimentWriter,
    TensorBoardLogger,
    rank_zero_experiment,
    rank_zero_only,
)
from lightning_models.core.reporting import warn
from lightning_models.files.atomic import copy_file, write_text
from lightning_models.files.remote import Location, is_stored, names_in

_LARGEST_EVENTS_BYTES = 8 << 20  # A file is uploaded whole each time, so a new one is begun at this size.


class _Staging:
    """The local folder in which a logger writes, which for a local run folder is that folder itself."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.is_remote = folder, not isinstance(folder, Path)
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    @property
    def local(self) -> Path:
        if isinstance(self.folder, Path):
            return self.folder
        self._temporary = self._temporary or tempfile.TemporaryDirectory()
        return Path(self._temporary.name)

    def fetch(self, name: str) -> Path:
        if self.is_remote and not (self.local / name).exists() and is_stored(self.folder / name):
            copy_file(self.folder / name, self.local / name)
        return self.local / name

    def upload(self) -> list[Path]:
        files = sorted(self.local.iterdir()) if self._temporary else []
        for file in files:
            copy_file(file, self.folder / file.name)
        return files

    def discard(self) -> None:
        if self._temporary is not None:
            self._temporary.cleanup()
            self._temporary = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_temporary": None}


class MetricsTable(ExperimentWriter):
    """Lightning's deletes the file that it finds, and rewrites it in place when a column is added.

    Trouble with the file never stops the run, since a spreadsheet that has it open may lock it.
    """

    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate, self._has_failed = locate, False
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
        rows = [{name: f"{x:.7g}" for name, x in row.items()} | {"step": str(row["step"])} for row in self.metrics]
        try:
            if self._first_undone is not None or not set(names) <= set(self.metrics_keys) or not path.exists():
                self._rewrite(path, names)
            with path.open("a", encoding="utf-8", newline="") as stream:
                csv.DictWriter(stream, self.metrics_keys, lineterminator="\n").writerows(rows)
            self.metrics = []
        except OSError as error:
            if not self._has_failed:
                warn(f"Cannot write to {path} ({error.strerror}). The run goes on, and this log may have gaps.")
            self._has_failed, self.metrics_keys = True, []  # The next try drops a line that was cut short.

    def _rewrite(self, path: Path, new_columns: list[str]) -> None:
        try:
            columns, rows = _read_table(path) if path.exists() else ([], [])
        except (ValueError, TypeError, KeyError, csv.Error):
            names = (path.with_suffix(f".{number}.csv").name for number in itertools.count(1))
            copy_file(path, copy := next(one for one in map(self._locate, names) if not one.exists()))
            warn(f"{path.name} was changed outside this run. It is kept as {copy.name}, and a new one begins.")
            columns, rows = [], []
        columns = list(dict.fromkeys(["step", "epoch", *columns, *new_columns]))
        writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for row in rows if self._first_undone is None or int(row["step"]) < self._first_undone)
        write_text(path, text.getvalue())
        self.metrics_keys, self._first_undone = columns, None


def _read_table(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    """It raises unless the file is a table of numbers by step."""
    reader = csv.DictReader(lines := path.read_text("utf-8-sig").splitlines(keepends=True))
    rows, columns = list(reader), list(reader.fieldnames or ["step"])
    if rows and not lines[-1].endswith("\n") and None in rows[-1].values():  # A kill can leave half a line.
        rows.pop()
    if "step" not in columns or "" in columns or len(set(columns)) < len(columns):
        raise KeyError("step")
    for row in rows:
        _ = int(row["step"]), [float(cell) for cell in row.values() if cell]
    return columns, rows


class RunCSVLogger(CSVLogger):
    """Writes `metrics.csv` in the run folder."""

    def __init__(self, folder: Location) -> None:
        super().__init__(str(folder), name="", version="")
        self._staging = _Staging(folder)
        self._experiment = self._table = MetricsTable(self._staging.fetch)

    @rank_zero_only
    def rewind(self, step: int) -> None:
        """Forget what was logged from `step` on: the run is about to do that again."""
        self._table.rewind(step)

    @rank_zero_only
    def upload(self) -> None:
        self.save()
        self._staging.upload()

    def abandon(self) -> None:
        """Upload no more. What came after the last checkpoint will be logged again."""
        if self._staging.is_remote:
            self._table.metrics = []
            self._staging.discard()

    def finalize(self, status: str) -> None:
        self.upload()
        self._staging.discard()


class RunTensorBoardLogger(TensorBoardLogger):
    """Writes `tensorboard/` in the run folder. Lightning's opens a file at once, and cannot drop undone steps."""

    def __init__(self, folder: Location) -> None:
        super().__init__(str(folder), name="", version="", default_hp_metric=False)
        self._staging = _Staging(folder / "tensorboard")
        self.may_write = False
        """Off until the run has checked its data and holds the folder."""

    @property
    def log_dir(self) -> str:
        return self.save_dir

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._experiment is None and self.may_write:
            self._open(purge_step=None)
        return self._experiment

    def _open(self, purge_step: int | None) -> None:
        from lightning_models.callbacks.logs.events import EventWriter  # Slow to import, and only training needs it.

        self.finalize("success")
        # Readers order files by name, which starts with the second of their creation. So this one must be later.
        seconds = re.findall(r"\.tfevents\.(\d+)\.", "/".join(names_in(self._staging.folder)))
        second = max([int(time.time()), *(int(one) + 1 for one in seconds)])
        self._experiment = EventWriter(self._staging.local, second, purge_step)

    @rank_zero_only
    def rewind(self, step: int) -> None:
        self._open(purge_step=step)

    def save(self) -> None:
        if self._experiment is not None:
            self._experiment.flush()

    def upload(self) -> None:
        self.save()
        if any(file.stat().st_size > _LARGEST_EVENTS_BYTES for file in self._staging.upload()):
            self.abandon()

    def _close(self) -> None:
        if self._experiment is not None:
            self._experiment.close()
            self._experiment = None

    def abandon(self) -> None:
        """Upload no more of the present file."""
        self._close()
        self._staging.discard()

    def finalize(self, status: str) -> None:
        self._close()
        self._staging.upload()
        self._staging.discard()
