"""The images that `predict` is asked for, and the files that it writes."""

import itertools
import json
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lightning_models.biggan.images.classes import SHEET
from lightning_models.biggan.sampling import Classes
from lightning_models.biggan.sheets import COLUMNS, MAX_ROWS, sheet
from lightning_models.errors import InputError
from lightning_models.storage.atomic import atomic_write, write_text
from lightning_models.storage.pictures import save_png
from lightning_models.storage.text import decode_lines, read_lines

Write = Callable[[np.ndarray], object]
MAX_IMAGES = 10_000_000
LATENTS = "latents.npz"
_INDEX, _AUTHOR = "index.json", "lightning-models"


def read_labels(source: str | Path, names: Sequence[str]) -> np.ndarray:
    """A class's name or number from each line that is not blank."""
    origin = "Standard input" if source == "-" else source
    lines = decode_lines(sys.stdin.buffer, "Standard input") if source == "-" else read_lines(Path(source))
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


def check_output(output: Path, count: int) -> None:
    """Nothing is replaced but our own earlier results."""
    if is_npz(output):
        return
    if output.is_file() or (output.suffix.lower() in (".png", ".jpg", ".jpeg", ".npy") and not output.is_dir()):
        raise InputError(f"--output {output} must be a folder, or a file that ends in .npz.")
    earlier = _earlier_count(output)
    for name in [*map(_file_name, range(earlier, count)), *(() if earlier else (_INDEX, SHEET, LATENTS))]:
        if (output / name).exists():
            raise InputError(
                f"--output {output} would overwrite {output / name}, which is not an earlier result. Give another path."
            )


@contextmanager
def _folder_writer(output: Path, labels: np.ndarray, names: Sequence[str]) -> Iterator[Write]:
    """Files are named by number, so that no class's name decides a path. The index has the classes."""
    numbers, rows = itertools.count(), defaultdict[int, list[np.ndarray]](list)

    def start() -> None:
        for name in [*map(_file_name, range(_earlier_count(output))), SHEET, LATENTS]:
            (output / name).unlink(missing_ok=True)
        images = {_file_name(number): names[label] for number, label in enumerate(labels)}
        write_text(output / _INDEX, json.dumps({"written_by": _AUTHOR, "pictures": images}, indent=1) + "\n")

    def write(images: np.ndarray) -> None:
        for image, number in zip(images, numbers, strict=False):
            if number == 0:
                start()
            save_png(output / _file_name(number), image.transpose(1, 2, 0))
            if (labels[number] in rows or len(rows) < MAX_ROWS) and len(row := rows[labels[number]]) < COLUMNS:
                row.append(image.copy())

    yield write
    save_png(output / SHEET, sheet(list(rows.values()), [names[label] for label in rows]))


@contextmanager
def _archive_writer(output: Path, labels: np.ndarray, names: Sequence[str], side: int) -> Iterator[Write]:
    """`x` and `y` are the original's arrays. The images are streamed, since 50,000 take gigabytes."""
    with atomic_write(output) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, values in (("y", labels.astype(np.int64)), ("classes", np.array(names))):
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, values)
        with archive.open("x.npy", "w", force_zip64=True) as member:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(labels), 3, side, side)}
            np.lib.format.write_array_header_1_0(member, header)
            yield lambda images: member.write(images.tobytes())


@contextmanager
def image_writer(output: Path, labels: np.ndarray, names: Sequence[str], side: int) -> Iterator[Write]:
    check_output(output, len(labels))
    is_archive = is_npz(output)
    with _archive_writer(output, labels, names, side) if is_archive else _folder_writer(output, labels, names) as write:
        yield write
