"""Giving every logger the run's settings, its best score and its samples."""

import math
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection

from lightning_models.audio.files import within_full_scale
from lightning_models.callbacks.logs.loggers import RunCSVLogger
from lightning_models.callbacks.logs.samples import write_samples
from lightning_models.core.evaluation import Samples, samples_of
from lightning_models.core.framework import LightningModule, MLFlowLogger, TensorBoardLogger, Trainer
from lightning_models.core.loops import logged_step
from lightning_models.core.reporting import warn
from lightning_models.core.settings import storable
from lightning_models.files.characters import encodable

_TRAINER_SETTINGS = ("max_steps", "max_epochs", "precision", "accumulate_grad_batches", "gradient_clip_val")


def trainer_settings(trainer: Trainer) -> dict[str, Any]:
    return {name: getattr(trainer, name) for name in _TRAINER_SETTINGS} | {"devices": trainer.world_size}


def hyperparameters(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    """Lightning's own logging gives the values from before tuning, and fails if the data has a name of the model's."""
    model = storable(module.hparams)
    data = storable(getattr(getattr(trainer, "datamodule", None), "hparams", {}))
    data = {f"data/{name}" if name in model else name: value for name, value in data.items()}
    settings: dict[str, Any] = apply_to_collection(model | data, str, encodable)
    return settings | {"trainer": trainer_settings(trainer)}


def log_settings(trainer: Trainer, module: LightningModule, best: dict[str, float]) -> None:
    settings = hyperparameters(trainer, module)
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):  # Its HParams tab shows only the scores that are named here.
            logger.log_hyperparams(settings, best or {"hp_metric": math.nan}, logged_step(trainer))
            continue
        try:
            logger.log_hyperparams(settings)
        except Exception as error:  # MLflow refuses a resumed run's changed settings, which must not stop it.
            warn(f"{type(logger).__name__} did not take the hyperparameters: {error}")


def log_results(trainer: Trainer, module: LightningModule, best: dict[str, float]) -> None:
    for logger in trainer.loggers:
        if not isinstance(logger, RunCSVLogger) and not math.isnan(best.get("hp_metric", math.nan)):
            logger.log_metrics(best, logged_step(trainer))
        for prefix, samples in samples_of(module).items():
            if isinstance(logger, TensorBoardLogger):
                _to_tensorboard(logger.experiment, prefix, samples, max(trainer.global_step - 1, 0))
            elif isinstance(logger, MLFlowLogger):
                with tempfile.TemporaryDirectory() as folder:
                    write_samples(trainer, Path(folder), prefix, samples)
                    logger.experiment.log_artifacts(logger.run_id, folder, "samples")


def _to_tensorboard(board: Any, prefix: str, samples: Samples, step: int) -> None:
    if samples.preview:  # Indented, the text is a code block, so TensorBoard reads no Markdown or HTML in it.
        board.add_text(prefix, textwrap.indent(encodable(samples.preview), "    ", lambda _: True), step)
    for label, sound in samples.sounds.items():
        board.add_audio(f"{prefix}/{label}", within_full_scale(sound.samples), step, sound.rate)
    for label, pixels in samples.drawn.items():
        board.add_image(f"{prefix}/{label}", pixels, step, dataformats="HWC")
