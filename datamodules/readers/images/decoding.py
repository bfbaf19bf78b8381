"""From an image file, however it was saved, to a square of RGB bytes."""

import functools
import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps

from lightning_models.core.settings import suggest
from lightning_models.datamodules.readers.images.levels import as_bytes, check_levels
from lightning_models.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
MAX_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")  # Some of Pillow's others run programs.
WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
"""Cameras and scanners put levels of these depths into files of 16 bits."""
FACTS = np.dtype([("lost", "f4"), ("peak", "i4")])
_BITS_PER_SAMPLE = 258  # TIFF's tag.

Resize = Literal["crop", "pad", "stretch"]
Source = Path | IO[bytes] | Image.Image


class Facts(NamedTuple):
    lost: float
    """How much of the image lies outside its central square."""
    peak: int
    """Its highest level if it has over 8 bits, and otherwise 0."""


class Square(NamedTuple):
    """What images are made into."""

    side: int
    resize: Resize = "crop"
    white: int = WHITES[-1]
    """The level that becomes white, in a grey image of over 8 bits."""

    @classmethod
    def checked(cls, side: int, resize: Resize) -> Self:
        if resize not in get_args(Resize):
            raise InputError(f"resize cannot be {resize!r}. {suggest(str(resize), get_args(Resize))}")
        return cls(side, resize)


def squared(image: Image.Image, side: int, resize: Resize = "crop") -> np.ndarray:
    """[side, side, 3], resized bilinearly. The original takes the central square."""
    if resize == "stretch":
        return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
    if resize == "pad":
        width, height = (max(round(length * side / max(image.size)), 1) for length in image.size)
        canvas = Image.new("RGB", (side, side), "white")
        canvas.paste(
            image.resize((width, height), Image.Resampling.BILINEAR), ((side - width) // 2, (side - height) // 2)
        )
        return np.asarray(canvas)
    short = min(image.size)
    left, top = (image.width - short) // 2, (image.height - short) // 2
    return np.asarray(
        image.crop((left, top, left + short, top + short)).resize((side, side), Image.Resampling.BILINEAR)
    )


def as_image(pixels: Any, origin: object) -> Image.Image:
    """Of grey, RGB or RGBA levels whose channels come first or last: whole numbers, or floats in [-1, 1]."""
    if isinstance(pixels, Image.Image):
        return pixels.copy()
    try:
        values = pixels.detach().cpu() if isinstance(pixels, torch.Tensor) else torch.from_numpy(np.array(pixels))
    except (TypeError, ValueError):
        raise InputError(
            f"{origin} is a {type(pixels).__name__}. Give a path, bytes, an array or a PIL image."
        ) from None
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or not values.numel() or not {values.shape[0], values.shape[2]} & {1, 3, 4}:
        raise InputError(f"{origin} has the shape {list(values.shape)}. Give [height, width] and up to 4 channels.")
    check_levels(values, origin)
    levels = (as_bytes(values) if values.is_floating_point() else values).numpy()
    levels = levels if levels.shape[2] in (1, 3, 4) else levels.transpose(1, 2, 0)
    is_deep = levels.dtype == np.uint16 and levels.shape[2] == 1
    if not is_deep and not 0 <= levels.min() <= levels.max() <= 255:
        raise InputError(f"{origin} has levels beyond 0 to 255. Give bytes, or for greys uint16.")
    levels = levels[..., 0] if levels.shape[2] == 1 else levels
    return Image.fromarray(levels if is_deep else levels.astype(np.uint8) * (255 if levels.dtype == bool else 1))


def white_for(peak: int) -> int:
    return next(white for white in WHITES if white >= peak)


def _peak(image: Image.Image) -> int:
    """32 bits are only a container, which programs fill with levels of 8 bits or more. Pillow gives a PPM's 16."""
    peak = int(np.asarray(image).max()) if image.mode.startswith("I") else 0
    return 0 if image.mode == "I" and image.format == "TIFF" and peak <= 255 else peak


@functools.lru_cache(32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if it is sRGB already. As in a browser, a profile that is damaged or does not fit counts for that."""
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    # The profiles of sRGB go by many names, and differ in their rounding.
    probe = Image.fromarray(np.array([[*itertools.product(range(15, 256, 48), repeat=3)]], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def _in_rgb(image: Image.Image, origin: object, white: int) -> Image.Image:
    profile, bits = image.info.get("icc_profile"), getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE)
    if image.mode == "RGB" and bits == (16, 16, 16) and 0 < np.asarray(image).max() < 16:  # Pillow keeps the top 8.
        raise InputError(f"{origin} has 12-bit colours in 16 bits, and would be black. Save it with 8 or all 16 bits.")
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255.
        levels, top = np.asarray(image, np.float32), 1 if image.mode == "F" else WHITES[-1]
        if not 0 <= levels.min() <= levels.max() <= top:
            raise InputError(
                f"{origin} has levels beyond 0 to {top:,}, so white is unknown. Save it with 8 or 16 bits."
            )
        white = 1 if image.mode == "F" else white if _peak(image) else 255
        image = Image.fromarray(np.rint(levels * (255 / white)).clip(0, 255).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    image = image.convert("RGBA") if alpha and mode == "RGB" else image  # A palette's transparency would warn.
    transform = _to_srgb(profile, mode) if isinstance(profile, bytes) and profile else None
    image = transform.apply(image.convert(mode)) if transform else image.convert("RGB")
    if alpha is None:
        return image
    image.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@contextmanager
def _opened(path: Any, source: Source | None) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down, or remove it.")
    try:
        formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
        with (
            nullcontext(source)
            if isinstance(source, Image.Image)
            else Image.open(source or path, formats=formats) as image
        ):
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (InputError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        raise InputError(f"{path} is damaged, cut short or no image. Replace it, or remove it.") from error


def read_image(
    origin: object, side: int, resize: Resize = "crop", white: int = WHITES[-1], source: Source | None = None
) -> np.ndarray:
    """In sRGB and upright, with transparent parts on white. Of an animation, the first frame.

    `origin` is the file or, if there is a `source`, what to call that.
    """
    with _opened(origin, source) as image:
        image.draft(None, (4 * side, 4 * side))  # A large JPEG decodes many times faster at a smaller scale.
        ImageOps.exif_transpose(image, in_place=True)
        return squared(_in_rgb(image, origin, white), side, resize)


def image_size(origin: object, source: Source | None = None) -> tuple[int, int]:
    with _opened(origin, source) as image:
        return image.size


def examine(origin: object, source: Source | None = None) -> Facts:
    with _opened(origin, source) as image:
        return Facts(1 - min(image.size) / max(image.size), _peak(image))
