"""Writing predictions in input order, however many ranks make them."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_models.distributed import from_all_ranks
from lightning_models.framework import Callback, LightningModule, Trainer


class PredictionWriter(Callback):
    """Streams each round of batches to rank 0, which writes through the datamodule's `prediction_writer`."""

    def __init__(self, output: str | os.PathLike[str]) -> None:
        self.output = output
        self._exits = ExitStack()
        self._write: Callable[[Any], object] | None = None

    def _open(self, trainer: Trainer) -> None:
        if trainer.is_global_zero and self._write is None:
            writer = trainer.datamodule.prediction_writer(self.output)  # type: ignore[attr-defined]
            self._write = self._exits.enter_context(writer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        results = from_all_ranks(outputs)
        if self._write is not None:
            # The last round may hold repeats that only even out the ranks.
            batches = getattr(trainer.predict_dataloaders, "batches", None)
            for result in results[: None if batches is None else len(batches) - batch_idx * trainer.world_size]:
                self._write(result)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            self._open(trainer)  # Lightning skips the hooks above for an empty input, which still gets its output.
            self._write = None
            self._exits.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._write = None
        self._exits.__exit__(type(exception), exception, exception.__traceback__)
