"""From an image file, however it was saved, to a square of RGB bytes."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lightning_models.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
MAX_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")  # Some of Pillow's others run programs.


def squared(image: Image.Image, side: int) -> np.ndarray:
    """The central square at [side, side, 3], resized bilinearly as in the original."""
    short = min(image.size)
    left, top = (image.width - short) // 2, (image.height - short) // 2
    return np.asarray(
        image.crop((left, top, left + short, top + short)).resize((side, side), Image.Resampling.BILINEAR)
    )


def _in_rgb(image: Image.Image, path: Path) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow would clip these at 255.
        levels, top = np.asarray(image, np.float32), 1 if image.mode == "F" else 65_535
        if not 0 <= levels.min() <= levels.max() <= top:
            raise InputError(f"{path} has levels beyond 0 to {top:,}, so white is unknown. Save it with 8 or 16 bits.")
        image = Image.fromarray(np.rint(levels * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(path: Path, side: int) -> np.ndarray:
    """Upright, with transparent parts on white. Of an animation, the first frame."""
    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels. Scale it down, or remove it.")
    try:
        with Image.open(
            path, formats=[name for name in _FORMATS if name in Image.registered_extensions().values()]
        ) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.draft(None, (4 * side, 4 * side))  # A large JPEG decodes many times faster at a smaller scale.
            ImageOps.exif_transpose(image, in_place=True)
            return squared(_in_rgb(image, path), side)
    except Image.DecompressionBombError:
        raise too_large from None
    except (InputError, PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        raise InputError(f"{path} is damaged, cut short or no image. Replace it, or remove it.") from error
