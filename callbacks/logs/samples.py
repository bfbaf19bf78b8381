"""Putting what a model produced during evaluation where people can look at it."""

from pathlib import Path

from lightning_models.audio.files import write_wav
from lightning_models.core.evaluation import Samples, samples_of
from lightning_models.core.framework import LightningModule, Trainer
from lightning_models.core.loops import is_dry_run
from lightning_models.files.atomic import write_text
from lightning_models.files.listing import RUN_MARK
from lightning_models.files.pictures import save_png
from lightning_models.files.remote import Location


def _names(trainer: Trainer, prefix: str) -> tuple[str, str]:
    """A set's name in files, without the step and with it."""
    name = prefix.replace("/", "-")
    return name, f"{name}-{trainer.global_step:08d}" if trainer.state.fn == "fit" else name


def write_samples(trainer: Trainer, folder: Location, prefix: str, samples: Samples) -> None:
    name, stem = _names(trainer, prefix)
    if samples.preview:
        write_text(folder / f"{stem}.txt", samples.preview + "\n")
    for label, sound in samples.sounds.items():
        write_wav(folder / f"{name if sound.is_fixed else stem}-{label}.wav", sound.samples, sound.rate)
    for label, pixels in samples.drawn.items():
        save_png(folder / f"{stem}-{label}.png", pixels)


def write_outputs(trainer: Trainer, module: LightningModule, folder: Location, save_predictions: bool) -> None:
    """Each set's preview, sounds and images go to `samples/`. On request, its predictions go to `predictions/`."""
    for prefix, samples in () if trainer.sanity_checking or is_dry_run(trainer) else samples_of(module).items():
        if samples.predictions and (save_predictions or samples.keep_predictions):
            name, stem = _names(trainer, prefix)  # What is kept unasked is kept only of the latest evaluation.
            path = folder / "predictions" / f"{stem if save_predictions else name}.txt"
            write_text(path, "".join(f"{line}\n" for line in samples.predictions))
        if isinstance(folder, Path) and (samples.sounds or samples.drawn):
            write_text(folder / RUN_MARK, "")  # So they are never taken for data.
        write_samples(trainer, folder / "samples", prefix, samples)
