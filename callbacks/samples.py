"""Putting what a model produced during evaluation where people can look at it."""

import textwrap
from pathlib import Path
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_models.callbacks.logger import RunLogger
from lightning_models.storage.atomic import write_text
from lightning_models.training.module import BaseModule
from lightning_models.training.position import is_dry_run


class SampleWriter(Callback):
    """Writes each set's preview to `samples/` and TensorBoard and, on request, its predictions to `predictions/`."""

    def __init__(self, folder: Path, save_predictions: bool) -> None:
        self.folder, self.save_predictions = folder, save_predictions

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or is_dry_run(trainer) or not trainer.is_global_zero:
            return
        ending = f"-{trainer.global_step:08d}.txt" if trainer.state.fn == "fit" else ".txt"
        for prefix, evaluation in cast(BaseModule[Any], pl_module).evaluations.items():
            name = prefix.replace("/", "-") + ending
            if self.save_predictions and evaluation.predictions:
                write_text(self.folder / "predictions" / name, "".join(f"{line}\n" for line in evaluation.predictions))
            if not evaluation.preview:
                continue
            write_text(self.folder / "samples" / name, evaluation.preview + "\n")
            for logger in trainer.loggers:
                if isinstance(logger, RunLogger):
                    # Indented, the text is a code block, so TensorBoard reads no Markdown or HTML in it.
                    block = textwrap.indent(evaluation.preview, "    ", lambda _: True)
                    logger.tensorboard.add_text(prefix, block, max(trainer.global_step - 1, 0))

    on_test_end = on_validation_end
