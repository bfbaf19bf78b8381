"""From a picture file, however it was saved, to a square of RGB bytes."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lightning_models.errors import InputError

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
MAX_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")  # Some of Pillow's others run programs.


def squared(picture: Image.Image, side: int) -> np.ndarray:
    """The central square at [side, side, 3], resized bilinearly as in the original."""
    short = min(picture.size)
    left, top = (picture.width - short) // 2, (picture.height - short) // 2
    return np.asarray(
        picture.crop((left, top, left + short, top + short)).resize((side, side), Image.Resampling.BILINEAR)
    )


def _in_rgb(picture: Image.Image, path: Path) -> Image.Image:
    if picture.mode == "F" or picture.mode.startswith("I"):  # Pillow would clip these at 255.
        levels, top = np.asarray(picture, np.float32), 1 if picture.mode == "F" else 65_535
        if not 0 <= levels.min() <= levels.max() <= top:
            raise InputError(f"{path} has levels beyond 0 to {top:,}, so white is unknown. Save it with 8 or 16 bits.")
        picture = Image.fromarray(np.rint(levels * (255 / top)).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def read_picture(path: Path, side: int) -> np.ndarray:
    """Upright, with transparent parts on white. Of an animation, the first frame."""
    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down, or remove it.")
    try:
        with Image.open(
            path, formats=[name for name in _FORMATS if name in Image.registered_extensions().values()]
        ) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            picture.draft(None, (4 * side, 4 * side))  # A large JPEG decodes many times faster at a smaller scale.
            ImageOps.exif_transpose(picture, in_place=True)
            return squared(_in_rgb(picture, path), side)
    except Image.DecompressionBombError:
        raise too_large from None
    except (InputError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        raise InputError(f"{path} is damaged, cut short or no picture. Replace it, or remove it.") from error
