"""Writing predictions in input order, however many ranks make them."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning_models.core.distributed import all_ranks_together, from_all_ranks
from lightning_models.core.framework import Callback, LightningModule, Trainer
from lightning_models.files.outputs import Output
from lightning_models.files.remote import AnyPath


class PredictionWriter(Callback):
    """Streams each round of batches to rank 0, which writes through the datamodule's `prediction_writer`.

    Args:
        output: A file, a folder, or `-` for standard output.
        overwrite: Whether it may replace files.
        job: Plain values for all that decides the results. A stopped run goes on if they and the files read are equal.
        reads: The files that are read besides the input. They are never replaced.
    """

    def __init__(
        self, output: AnyPath, overwrite: bool = False, job: object = None, reads: Iterable[Path] = ()
    ) -> None:
        self.output, self._settings = output, (overwrite, job, list(reads))
        self._exits = ExitStack()
        self._write: Callable[[Any], object] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "predict":
            output = trainer.datamodule.destination = Output(self.output, *self._settings)  # type: ignore[attr-defined]
            self._exits.push(lambda error, *_: output.close(is_whole=error is None))

    def _open(self, trainer: Trainer) -> None:
        datamodule: Any = trainer.datamodule  # type: ignore[attr-defined]
        with all_ranks_together():
            if trainer.is_global_zero and self._write is None:
                if (output := datamodule.destination).journal is None and output.path:  # A loader of the user's own.
                    output.check([output.path, *output.path.rglob("*")])
                self._write = self._exits.enter_context(datamodule.prediction_writer(self.output))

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
            self._open(trainer)  # Lightning skips the hooks above if no batch is left to predict.
            self._write = None
            self._exits.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._write = None
        self._exits.__exit__(type(exception), exception, exception.__traceback__)
