"""The images that `predict` is to find latents for, and the files that it writes of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from lightning_models.biggan.batch import Projected, Targets
from lightning_models.biggan.projection import UNKNOWN
from lightning_models.biggan.sheets import MAX_ROWS, sheet
from lightning_models.datamodules.biggan import prediction
from lightning_models.datamodules.loader import NumberedBatches
from lightning_models.datamodules.readers.images import archives
from lightning_models.datamodules.readers.images.classes import SHEET
from lightning_models.datamodules.readers.images.decoding import IMAGE_SUFFIXES, Square, examine, read_image, white_for
from lightning_models.datamodules.readers.survey import attempt
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write
from lightning_models.files.broken import report_broken
from lightning_models.files.journal import Journal
from lightning_models.files.listing import composed, find_files, without_suffix
from lightning_models.files.pictures import save_png

_BATCH = 16


def _files(path: Path, output: Path | None) -> Iterator[tuple[str, Path, IO[bytes] | None]]:
    if archives.is_archive(path):
        yield from ((name, path / name, stream) for name, stream in archives.image_files(path))
    elif path.is_dir():
        names = find_files(path, IMAGE_SUFFIXES, skip=[output] if output else [])
        yield from ((name, path / name, None) for name in names if name != SHEET)
    elif path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        yield path.name, path, None


def _read(path: Path, square: Square, output: Path | None) -> dict[str, np.ndarray]:
    """White is that of the set, as in training."""
    images, peak = {}, 0
    for name, file, stream in _files(path, output):
        outcome = attempt(partial(read_image, **square._asdict(), source=stream), file)
        if isinstance(outcome, InputError):
            report_broken(file, str(outcome))
        else:
            images[name], peak = outcome, max(peak, examine(file, stream).peak)
    white = white_for(peak) if peak else square.white
    return images if white == square.white else _read(path, square._replace(white=white), output)


class TargetBatches(NumberedBatches):
    """An image, or all in a folder or an archive. One under a folder that is named for a class has that class."""

    def __init__(self, path: Path, square: Square, names: Sequence[str], output: Path | None) -> None:
        if output is not None and output.resolve() == (path if path.is_dir() else path.parent).resolve():
            raise InputError(f"--output {output} is the folder of the images. Give another.")
        images = _read(path, square, output)
        if not images:
            raise InputError(f"There is no image of {', '.join(IMAGE_SUFFIXES)} at {path}. Check --input.")
        self.files = sorted(images, key=lambda name: (without_suffix(name), name))
        self.paths = [path / name for name in self.files] if path.is_dir() else [path]
        self.pixels = np.stack([images[name].transpose(2, 0, 1) for name in self.files])
        self.names, numbers = names, {name: number for number, name in enumerate(names)}
        folders = ([composed(folder) for folder in name.split("/")[:-1]] for name in self.files)
        self.labels = np.array([next((numbers[x] for x in above if x in numbers), UNKNOWN) for above in folders])

    def __len__(self) -> int:
        return math.ceil(len(self.files) / _BATCH)

    def load(self, entry: int, random: object = None) -> Targets:
        part = slice(entry * _BATCH, (entry + 1) * _BATCH)
        return Targets(torch.from_numpy(self.pixels[part]), self.labels[part])

    @contextmanager
    def writer(self, output: Path, journal: Journal) -> Iterator[Callable[[Projected], object]]:
        yield lambda result: journal.append_arrays(*result)
        parts = list(journal.arrays())
        x, z, y, error = (np.concatenate(parts[first::4]) for first in range(4))
        arrays: dict[str, Any] = {
            "z": z,
            "y": y,
            "error": error,
            "files": np.array(self.files),
            "classes": np.array(self.names),
        }
        if prediction.is_npz(output):
            arrays["x"] = x
        else:
            prediction.write_images(output, x, 0, y, self.names)
            pairs = np.stack([self.pixels[:MAX_ROWS], x[:MAX_ROWS]], axis=1)
            save_png(output / SHEET, sheet(list(pairs), self.files[:MAX_ROWS]))
        with atomic_write(output if prediction.is_npz(output) else output / prediction.LATENTS) as stream:
            np.savez(stream, **arrays)
