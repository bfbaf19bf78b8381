"""Lightning's CSV and TensorBoard loggers, made to run on unbroken across a resume."""

import csv
import io
import time
from pathlib import Path
from typing import Any

from lightning_fabric.loggers.logger import rank_zero_experiment
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.loggers.csv_logs import ExperimentWriter
from pytorch_lightning.utilities import rank_zero_only

from lightning_models.storage.atomic import write_text


class _Table(ExperimentWriter):
    """Lightning's deletes the file that it finds, and rewrites it in place when a column is added."""

    def __init__(self, folder: str) -> None:
        self.path = Path(folder, self.NAME_METRICS_FILE)
        self.metrics, self.metrics_keys = [], []

    def log_hparams(self, params: dict[str, Any]) -> None:
        """They are in `config.yaml` and in every checkpoint."""

    def save(self) -> None:
        names = [name for row in self.metrics for name in row]
        if not set(names) <= set(self.metrics_keys):
            self.rewrite(self.read(), names)
        if self.metrics:
            with self.path.open("a", encoding="utf-8", newline="") as stream:
                rows = ({name: f"{x:.7g}" for name, x in row.items()} | {"step": row["step"]} for row in self.metrics)
                csv.DictWriter(stream, self.metrics_keys, lineterminator="\n").writerows(rows)
            self.metrics = []

    def read(self) -> list[dict[str, str]]:
        text = self.path.read_text(encoding="utf-8-sig") if self.path.exists() else ""
        whole_lines = text[: text.rfind("\n") + 1]  # A kill can leave half a line.
        return [row for row in csv.DictReader(io.StringIO(whole_lines)) if (row.get("step") or "").isdigit()]

    def rewrite(self, rows: list[dict[str, str]], new_columns: list[str]) -> None:
        self.metrics_keys = list(dict.fromkeys(["step", "epoch", *(rows[0] if rows else ()), *new_columns]))
        writer = csv.DictWriter(text := io.StringIO(), self.metrics_keys, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path, text.getvalue())


class RunCSVLogger(CSVLogger):
    """Writes `metrics.csv` in the run folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="")
        self._experiment = self._table = _Table(self.save_dir)

    @rank_zero_only
    def rewind(self, step: int) -> None:
        """Forget what was logged from `step` on: the run is about to do that again."""
        self._table.rewrite([row for row in self._table.read() if int(row["step"]) < step], [])


class RunTensorBoardLogger(TensorBoardLogger):
    """Writes `tensorboard/` in the run folder. Lightning's opens a file at once, and cannot drop undone steps."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)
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
        from torch.utils.tensorboard.writer import SummaryWriter  # Slow to import, and only training needs it.

        self.finalize("success")
        events = Path(self.save_dir, "tensorboard")
        # Readers order files by name, which starts with the second of their creation.
        while any(events.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)
        self._experiment = SummaryWriter(str(events), purge_step=purge_step)

    @rank_zero_only
    def rewind(self, step: int) -> None:
        self._open(purge_step=step)

    def save(self) -> None:
        if self._experiment is not None:
            self._experiment.flush()

    def finalize(self, status: str) -> None:
        super().finalize(status)
        self._experiment = None
