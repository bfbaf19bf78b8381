"""Many images on one, to look at."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_models.biggan.batch import Reference
from lightning_models.biggan.sampling import between, count_variants, noise
from lightning_models.datamodules.readers.images.levels import as_bytes
from lightning_models.files.characters import encodable

COLUMNS = 10
MAX_ROWS = 50
NEAREST_ROWS = 16
_NEAREST, _THUMBNAIL, _BLOCK = 5, 16, 500
_GRID_SIDE, _INTERPOLATION_ROWS = 8, 16
_GAP, _FONT_SIZE, _MAX_CAPTION = 2, 11, 24


def sheet(rows: Sequence[Sequence[np.ndarray] | np.ndarray], captions: Sequence[str] = ()) -> np.ndarray:
    """Rows of [3, side, side] bytes as one [height, width, 3] image, each row after its caption."""
    font, captions = ImageFont.load_default(_FONT_SIZE), [" ".join(text.split())[:_MAX_CAPTION] for text in captions]
    captions = [*map(encodable, captions)]
    margin = max((int(font.getlength(text)) + 3 * _GAP for text in captions), default=_GAP)
    pitch = rows[0][0].shape[1] + _GAP
    canvas = Image.new("RGB", (margin + pitch * max(map(len, rows)), _GAP + pitch * len(rows)), "white")
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            canvas.paste(Image.fromarray(image.transpose(1, 2, 0)), (margin + column * pitch, _GAP + row * pitch))
    for row, text in enumerate(captions):
        ImageDraw.Draw(canvas).text((_GAP, row * pitch + (pitch - _FONT_SIZE) // 2), text, "black", font)
    return np.array(canvas)


def _thumbnails(planes: np.ndarray) -> Tensor:
    return F.adaptive_avg_pool2d(torch.from_numpy(planes).float(), _THUMBNAIL)


def nearest_sheet(
    samples: np.ndarray, real: Reference, numbers: np.ndarray, captions: Sequence[str] = ()
) -> np.ndarray:
    """Each of [count, 3, side, side] bytes, a gap, and the real images among `numbers` that are most like it.

    They are compared by their pixels at 16 px, also mirrored, since a memorised image is a copy.
    """
    small, distances = _thumbnails(samples), []
    queries = torch.stack([small, small.flip(3)]).flatten(2)
    for block in np.array_split(numbers, range(_BLOCK, len(numbers), _BLOCK)):
        distances.append(torch.cdist(queries, _thumbnails(real.read(block).transpose(0, 3, 1, 2)).flatten(1)).amin(0))
    nearest = numbers[torch.cat(distances, dim=1).argsort(1)[:, :_NEAREST].numpy()]
    gap = np.full_like(samples[0], 255)
    rows = [[one, gap, *real.read(found).transpose(0, 3, 1, 2)] for one, found in zip(samples, nearest, strict=True)]
    return sheet(rows, captions)


def nearest_to_fixed_samples(
    generate: Callable[[Tensor, Tensor], Tensor],
    names: Sequence[str],
    latent_size: int,
    real: Reference,
    classes: np.ndarray,
) -> np.ndarray:
    """From the same noise at every step. Only the real images whose `classes` are shown are searched."""
    present = np.unique(classes)
    labels = present[np.arange(NEAREST_ROWS) * len(present) // NEAREST_ROWS].astype(np.int64)
    samples = as_bytes(
        generate(noise(labels, count_variants(labels), latent_size, "nearest"), torch.from_numpy(labels))
    )
    captions = [names[label] for label in labels.tolist()]
    return nearest_sheet(samples.cpu().numpy(), real, np.flatnonzero(np.isin(classes, labels)), captions)


def progress_sheets(
    generate: Callable[[Tensor, Tensor], Tensor], names: Sequence[str], latent_size: int, shown: int
) -> dict[str, np.ndarray]:
    """The grid, the first `shown` classes and three interpolations, from the same noise at every step."""

    def noise_for(labels: np.ndarray, purpose: str) -> Tensor:
        return noise(labels, count_variants(labels), latent_size, purpose)

    def rows_of(z: Tensor, labels: Tensor, columns: int) -> list[np.ndarray]:
        return list(as_bytes(generate(z, labels)).cpu().unflatten(0, (-1, columns)).numpy())

    labels = np.arange(_GRID_SIDE**2) * len(names) // _GRID_SIDE**2
    sheets = {"grid": sheet(rows_of(noise_for(labels, "grid"), torch.from_numpy(labels), _GRID_SIDE))}
    for page, first in enumerate(range(0, min(shown, len(names)), MAX_ROWS), 1):
        numbers = np.arange(first, min(first + MAX_ROWS, shown, len(names)))
        labels = numbers.repeat(COLUMNS)
        rows = rows_of(noise_for(labels, "classes"), torch.from_numpy(labels), COLUMNS)
        sheets["classes" if page == 1 else f"classes-{page}"] = sheet(
            rows, [names[number] for number in numbers.tolist()]
        )
    starts = np.arange(_INTERPOLATION_ROWS) * len(names) // _INTERPOLATION_ROWS
    pairs = np.stack([starts, (starts + 1 + len(names) // 3) % len(names)], 1)
    z = noise_for(pairs.flatten(), "interpolation").unflatten(0, (-1, 2))
    held, moving = [0, 0], [0, 1]
    for name, of_z, of_class in (("z", moving, held), ("class", held, moving), ("both", moving, moving)):
        lines = [between(ends[of_z], pair[of_class], len(names), COLUMNS) for ends, pair in zip(z, pairs, strict=True)]
        inputs, weights = (torch.cat(parts) for parts in zip(*lines, strict=True))
        sheets[f"interpolation-{name}"] = sheet(rows_of(inputs, weights, COLUMNS))
    return sheets
