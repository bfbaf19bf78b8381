"""From an image file, however it was saved, to a square of RGB bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple, Self, get_args

import numpy as np
from PIL import Image, ImageOps

from lightning_models.core.settings import suggest
from lightning_models.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
MAX_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")  # Some of Pillow's others run programs.


Resize = Literal["crop", "pad", "stretch"]


class Square(NamedTuple):
    """What images are made into."""

    side: int
    resize: Resize = "crop"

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


def _in_rgb(image: Image.Image, path: Path) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255.
        levels, top = np.asarray(image, np.float32), 1 if image.mode == "F" else 65_535
        # 32 bits are only a container, which programs fill with levels of 8 bits or of 16. Pillow gives a PPM's 16.
        top = 255 if image.mode == "I" and image.format == "TIFF" and levels.max() <= 255 else top
        if not 0 <= levels.min() <= levels.max() <= top:
            raise InputError(f"{path} has levels beyond 0 to {top:,}, so white is unknown. Save it with 8 or 16 bits.")
        image = Image.fromarray(np.rint(levels * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(path: Path, stream: IO[bytes] | None) -> Iterator[Image.Image]:
    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down, or remove it.")
    try:
        with Image.open(
            stream or path, formats=[name for name in _FORMATS if name in Image.registered_extensions().values()]
        ) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (InputError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        raise InputError(f"{path} is damaged, cut short or no image. Replace it, or remove it.") from error


def read_image(path: Path, side: int, resize: Resize = "crop", stream: IO[bytes] | None = None) -> np.ndarray:
    """Upright, with transparent parts on white. Of an animation, the first frame. A `stream` stands in for the file."""
    with _opened(path, stream) as image:
        image.draft(None, (4 * side, 4 * side))  # A large JPEG decodes many times faster at a smaller scale.
        ImageOps.exif_transpose(image, in_place=True)
        return squared(_in_rgb(image, path), side, resize)


def image_size(path: Path, stream: IO[bytes] | None = None) -> tuple[int, int]:
    with _opened(path, stream) as image:
        return image.size


def lost_share(path: Path, stream: IO[bytes] | None = None) -> float:
    """How much of an image lies outside its central square."""
    size = image_size(path, stream)
    return 1 - min(size) / max(size)
