"""Training speed, time spent waiting for data, and peak memory."""

import time
from collections import Counter
from typing import Any

import torch

from lightning_models.core.framework import Callback, LightningModule, Trainer
from lightning_models.core.loops import ends_update, is_logged_step
from lightning_models.core.reporting import warn
from lightning_models.kernels import peak_memory_bytes, runs_behind_host

_JUDGED_SECONDS, _LARGE_WAIT = 60, 0.2


class Throughput(Callback):
    """Logs `speed/*` at each logged step. Rates are summed over the ranks, and leave validation out.

    A batch gives its size by unit, such as items and tokens, in its attribute `counts`.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._since = self._paused_at = self._waited = 0.0
        self._seconds = self._idle = 0.0
        self._has_advised = False

    def _restart(self, trainer: Trainer) -> None:
        self._counts.clear()
        self._since, self._waited = time.perf_counter(), getattr(trainer.train_dataloader, "seconds_waited", 0.0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart(trainer)
        self._seconds = self._idle = 0.0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused_at = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += time.perf_counter() - self._paused_at

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._counts.update(getattr(batch, "counts", None) or {"batches": 1})
        is_logged = is_logged_step(trainer) or trainer.global_step == trainer.max_steps
        if not (is_logged and ends_update(trainer, batch_idx)):
            return
        counts = list(self._counts.values())
        if trainer.world_size > 1:
            totals = torch.tensor(counts, dtype=torch.float32, device=pl_module.device)
            counts = trainer.strategy.reduce(totals, reduce_op="sum").tolist()
        seconds = time.perf_counter() - self._since
        rates = {f"speed/{unit}_per_second": count / seconds for unit, count in zip(self._counts, counts, strict=True)}
        if (waited := getattr(trainer.train_dataloader, "seconds_waited", None)) is not None:
            rates["speed/data_wait_fraction"] = max(waited - self._waited, 0) / seconds
            self._advise(trainer, seconds, max(waited - self._waited, 0))
        if (peak := peak_memory_bytes(pl_module.device)) is not None:
            rates["speed/peak_memory_mb"] = peak / 1e6
        pl_module.log_dict(rates, batch_size=1)
        self._restart(trainer)

    def _advise(self, trainer: Trainer, seconds: float, idle: float) -> None:
        self._seconds, self._idle = self._seconds + seconds, self._idle + idle
        if self._seconds < _JUDGED_SECONDS or self._has_advised:
            return
        share, workers = self._idle / self._seconds, getattr(trainer.train_dataloader, "num_workers", 0)
        self._seconds = self._idle = 0.0
        # On a CPU, workers would only take their cores from training.
        if share > _LARGE_WAIT and runs_behind_host(trainer.strategy.root_device):
            self._has_advised = True
            warn(
                f"Training waits for data {share:.0%} of the time. Raise --data.num_workers, now {workers}, as far as "
                "each device has cores. If that does not help, copy the data to a local disk, and store audio as WAV."
            )
