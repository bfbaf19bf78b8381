"""Training speed, time spent waiting for data, and peak memory."""

import time
from collections import Counter
from typing import Any

import torch

from lightning_models.framework import Callback, LightningModule, Trainer
from lightning_models.kernels import peak_memory_bytes
from lightning_models.loops import ends_update, is_logged_step


class Throughput(Callback):
    """Logs `speed/*` at each logged step. Rates are summed over the ranks, and leave validation out.

    A batch gives its size by unit, such as items and tokens, in its attribute `counts`.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._since = self._paused_at = self._waited = 0.0

    def _restart(self, trainer: Trainer) -> None:
        self._counts.clear()
        self._since, self._waited = time.perf_counter(), getattr(trainer.train_dataloader, "seconds_waited", 0.0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart(trainer)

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
        if (peak := peak_memory_bytes(pl_module.device)) is not None:
            rates["speed/peak_memory_mb"] = peak / 1e6
        pl_module.log_dict(rates, batch_size=1)
        self._restart(trainer)
