"""`metrics.csv` and TensorBoard events that run on unbroken across a resume."""

import csv
import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from lightning_models.storage.atomic import write_text

if TYPE_CHECKING:
    from torch.utils.tensorboard.writer import SummaryWriter


class RunLogger(Logger):
    """Lightning's CSV logger deletes the file that it finds, and its TensorBoard logger cannot drop undone steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._table = folder / "metrics.csv"
        self._columns: list[str] | None = None
        self._writer: SummaryWriter | None = None

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    @property
    def tensorboard(self) -> "SummaryWriter":
        if self._writer is None:
            self._open_events(None)
        assert self._writer is not None
        return self._writer

    def _open_events(self, purge_step: int | None) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter  # Slow to import, and only training needs it.

        self.finalize("success")
        events = self.folder / "tensorboard"
        # Readers order files by name, which starts with the second of their creation.
        while any(events.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)
        self._writer = SummaryWriter(str(events), purge_step=purge_step, flush_secs=10)

    @rank_zero_only
    def rewind(self, step: int) -> None:
        """Forget what was logged from `step` on: the run is about to do that again."""
        self._rewrite([row for row in self._read() if int(row["step"]) < step], [])
        self._open_events(purge_step=step)

    def _read(self) -> list[dict[str, str]]:
        text = self._table.read_text(encoding="utf-8-sig") if self._table.exists() else ""
        whole_lines = text[: text.rfind("\n") + 1]  # A kill can leave half a line.
        return [row for row in csv.DictReader(io.StringIO(whole_lines)) if (row.get("step") or "").isdigit()]

    def _rewrite(self, rows: list[dict[str, str]], new_columns: list[str]) -> None:
        self._columns = list(dict.fromkeys(["step", "epoch", *(rows[0] if rows else ()), *new_columns]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self._table, text.getvalue())

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._columns is None or not metrics.keys() <= set(self._columns):
            self._rewrite(self._read(), list(metrics))
        with self._table.open("a", encoding="utf-8", newline="") as stream:
            row = {name: f"{value:.7g}" for name, value in metrics.items()} | {"step": str(step or 0)}
            csv.DictWriter(stream, self._columns or (), lineterminator="\n").writerow(row)
        for name, value in metrics.items():
            self.tensorboard.add_scalar(name, value, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The settings are in `config.yaml` and in every checkpoint."""

    def save(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def finalize(self, status: str) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_writer": None}
