"""The images that `predict` is asked for, and the files that it writes."""

import itertools
import json
import sys
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from lightning_models.biggan.sampling import Classes
from lightning_models.biggan.sheets import COLUMNS, MAX_ROWS, sheet
from lightning_models.datamodules.readers.images.classes import SHEET
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write, write_text
from lightning_models.files.pictures import save_png
from lightning_models.files.text import decode_lines, read_lines

MAX_IMAGES = 10_000_000
LATENTS = "latents.npz"
_INDEX, _AUTHOR = "index.json", "lightning-models"


def read_labels(source: str | Path, names: Sequence[str], encoding: str | None = None) -> np.ndarray:
    """A class's name or number from each line that is not blank."""
    origin = "Standard input" if source == "-" else source
    lines = (
        decode_lines(cast(BufferedIOBase, sys.stdin.buffer), origin, encoding)
        if source == "-"
        else read_lines(Path(source), encoding)
    )
    classes, labels = Classes(names), []
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            try:
                labels.append(classes.number(line if line in classes else text))
            except InputError as error:
                raise InputError(f"{origin}, line {number}: {error}") from None
    if not labels:
        raise InputError(f"{origin} names no class. Write one on each line, or leave --input out to draw all classes.")
    return np.array(labels)


def _file_name(number: int) -> str:
    return f"{number:06d}.png"


def is_npz(output: Path) -> bool:
    return output.suffix.lower() == ".npz" and not output.is_dir()


def _earlier_count(output: Path) -> int:
    """How many images an earlier `predict` has put into this folder."""
    try:
        index = json.loads((output / _INDEX).read_bytes())
        return len(index["pictures"]) if index["written_by"] == _AUTHOR else 0
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return 0


def files_in(output: Path | None, count: int) -> Iterator[Path] | None:
    """The files that `count` images would replace in a folder. None if they go to one file."""
    if output is None or is_npz(output):
        return None
    if output.is_file() or (output.suffix.lower() in (".png", ".jpg", ".jpeg", ".npy") and not output.is_dir()):
        raise InputError(f"--output {output} must be a folder, or a file that ends in .npz.")
    images = map(_file_name, range(max(count, _earlier_count(output))))
    return (output / name for name in itertools.chain([_INDEX, SHEET, LATENTS], images))


def write_images(output: Path, images: np.ndarray, first: int, labels: np.ndarray, names: Sequence[str]) -> None:
    """Those from number `first` on. Files are named by number, so that no class's name decides a path."""
    if first == 0:
        for name in [*map(_file_name, range(_earlier_count(output))), SHEET, LATENTS]:
            (output / name).unlink(missing_ok=True)
        index = {_file_name(number): names[label] for number, label in enumerate(labels)}
        write_text(output / _INDEX, json.dumps({"written_by": _AUTHOR, "pictures": index}, indent=1) + "\n")
    for number, image in enumerate(images, first):
        save_png(output / _file_name(number), image.transpose(1, 2, 0))


def write_sheet(output: Path, labels: np.ndarray, names: Sequence[str]) -> None:
    """Of the folder's first images of its first classes."""
    shown = list(dict.fromkeys(labels.tolist()))[:MAX_ROWS]
    numbers = (np.flatnonzero(labels == label)[:COLUMNS] for label in shown)
    rows = [[np.asarray(Image.open(output / _file_name(n))).transpose(2, 0, 1) for n in row] for row in numbers]
    save_png(output / SHEET, sheet(rows, [names[label] for label in shown]))


def write_archive(
    output: Path, batches: Iterable[np.ndarray], labels: np.ndarray, names: Sequence[str], side: int
) -> None:
    """`x` and `y` are the original's arrays. The images are streamed, since 50,000 take gigabytes."""
    with atomic_write(output) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, values in (("y", labels.astype(np.int64)), ("classes", np.array(names))):
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, values)
        with archive.open("x.npy", "w", force_zip64=True) as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(labels), 3, side, side)}
            np.lib.format.write_array_header_1_0(member, header)
            for images in batches:
                member.write(images.tobytes())
