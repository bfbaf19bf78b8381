"""Putting what a model produced during evaluation where people can look at it."""

import textwrap
from pathlib import Path

from PIL import Image
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import TensorBoardLogger

from lightning_models.audio.files import write_wav
from lightning_models.evaluation import Samples, samples_of
from lightning_models.loops import is_dry_run
from lightning_models.storage.atomic import atomic_write, write_text


class SampleWriter(Callback):
    """Writes each set's preview, sounds and images to `samples/` and TensorBoard.

    On request, its predictions go to `predictions/`.
    """

    def __init__(self, folder: Path, save_predictions: bool) -> None:
        self.folder, self.save_predictions = folder, save_predictions

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or is_dry_run(trainer) or not trainer.is_global_zero:
            return
        for prefix, samples in samples_of(pl_module).items():
            self._write(trainer, prefix, samples)

    on_test_end = on_validation_end

    def _write(self, trainer: Trainer, prefix: str, samples: Samples) -> None:
        boards = [logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        folder, step, name = self.folder / "samples", max(trainer.global_step - 1, 0), prefix.replace("/", "-")
        stem = f"{name}-{trainer.global_step:08d}" if trainer.state.fn == "fit" else name
        if samples.predictions and (self.save_predictions or samples.keep_predictions):
            # What is kept unasked is kept only of the latest evaluation.
            path = self.folder / "predictions" / f"{stem if self.save_predictions else name}.txt"
            write_text(path, "".join(f"{line}\n" for line in samples.predictions))
        if samples.preview:
            write_text(folder / f"{stem}.txt", samples.preview + "\n")
            for board in boards:
                # Indented, the text is a code block, so TensorBoard reads no Markdown or HTML in it.
                board.add_text(prefix, textwrap.indent(samples.preview, "    ", lambda _: True), step)
        for label, sound in samples.sounds.items():
            write_wav(folder / f"{name if sound.is_fixed else stem}-{label}.wav", sound.samples, sound.rate)
            for board in boards:
                board.add_audio(f"{prefix}/{label}", sound.samples.clip(-1, 1), step, sound.rate)
        for label, draw in samples.images.items():
            pixels = draw()
            with atomic_write(folder / f"{stem}-{label}.png") as stream:
                Image.fromarray(pixels).save(stream, "PNG")
            for board in boards:
                board.add_image(f"{prefix}/{label}", pixels, step, dataformats="HWC")
