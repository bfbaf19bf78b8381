"""Putting what a model produced during evaluation where people can look at it."""

from pathlib import Path

from lightning_models.audio.files import write_wav
from lightning_models.core.evaluation import Samples, samples_of
from lightning_models.core.framework import Callback, LightningModule, Trainer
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


class SampleWriter(Callback):
    """Writes each set's preview, sounds and images to `samples/`. On request, its predictions go to `predictions/`."""

    def __init__(self, folder: Location, save_predictions: bool) -> None:
        self.folder, self.save_predictions = folder, save_predictions

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or is_dry_run(trainer) or not trainer.is_global_zero:
            return
        for prefix, samples in samples_of(pl_module).items():
            if samples.predictions and (self.save_predictions or samples.keep_predictions):
                name, stem = _names(trainer, prefix)  # What is kept unasked is kept only of the latest evaluation.
                path = self.folder / "predictions" / f"{stem if self.save_predictions else name}.txt"
                write_text(path, "".join(f"{line}\n" for line in samples.predictions))
            if isinstance(self.folder, Path) and (samples.sounds or samples.drawn):
                write_text(self.folder / RUN_MARK, "")  # So they are never taken for data.
            write_samples(trainer, self.folder / "samples", prefix, samples)

    on_test_end = on_validation_end
