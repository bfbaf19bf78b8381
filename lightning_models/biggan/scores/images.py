"""Scoring one set of images against another, with no Trainer and no checkpoint."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models.biggan.scores.extractors import Extractor
from lightning_models.biggan.scores.features import Features, score_name, shipped_extractor
from lightning_models.biggan.sheets import NEAREST_ROWS, nearest_sheet
from lightning_models.core.reporting import progress_bar
from lightning_models.core.settings import local_path
from lightning_models.datamodules.readers.images import packed
from lightning_models.datamodules.readers.images.decoding import Resize, Square
from lightning_models.datamodules.readers.images.reading import FORMS, in_own_depth, own_side, read_images
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.errors import InputError
from lightning_models.files.cache import default_cache_dir
from lightning_models.files.pictures import save_png
from lightning_models.files.remote import AnyPath
from lightning_models.metrics import FrechetDistance, InceptionScore, KernelDistance, Precision, Recall

_BATCH, _FEWEST_IMAGES = 50, 4
_COMPARISONS: dict[str, Any] = {"fid": FrechetDistance, "kid": KernelDistance, "precision": Precision, "recall": Recall}
_SIDES = range(8, 1025)


def _image_set(images: Any, square: Square, cache: Path, role: str) -> ImageSet:
    if not isinstance(images, str | os.PathLike):
        found: ImageSet | None = packed.read_array(packed.as_planes(images, f"The {role} set"), square, cache)
    else:
        found = in_own_depth(lambda own: read_images([local_path(images)], "train", own, cache, known=None), square)
    if found is None:
        raise InputError(f"There are no {role} images in {images}. We read {FORMS}.")
    if len(found) < _FEWEST_IMAGES:
        raise InputError(f"There are {len(found)} {role} images, and the scores need {_FEWEST_IMAGES} or more.")
    return found


def _features(extractor: str | Extractor | Features, weights: AnyPath | None, cache: Path) -> Features:
    if isinstance(extractor, str):
        return Features(
            extractor, lambda: shipped_extractor(extractor, local_path(weights) if weights else None, cache)
        )
    if weights is not None:
        raise InputError("extractor_weights are for a shipped extractor. Name that as `extractor` too.")
    if isinstance(extractor, Features):
        return extractor
    return Features(type(extractor).__name__.lower(), lambda: extractor)


def _describe(images: ImageSet, extract: Features, device: torch.device) -> tuple[Tensor, Tensor | None]:
    features, logits = [], []
    with torch.no_grad(), progress_bar("Extracting features", len(images), "images") as bar:
        for numbers in np.array_split(np.arange(len(images)), range(_BATCH, len(images), _BATCH)):
            some, their_logits = extract(
                torch.from_numpy(images.read(numbers)).permute(0, 3, 1, 2).contiguous().to(device)
            )
            features.append(some.cpu())
            logits += [] if their_logits is None else [their_logits.cpu()]
            bar.update(len(numbers))
    return torch.cat(features), torch.cat(logits) if logits else None


def score_images(
    generated: Any,
    real: Any,
    *,
    extractor: str | Extractor | Features = "inception",
    extractor_weights: AnyPath | None = None,
    resolution: int | None = None,
    resize: Resize = "crop",
    nearest: AnyPath | None = None,
    device: str | torch.device = "cpu",
    cache_dir: AnyPath | None = None,
) -> dict[str, float]:
    """The Fréchet and kernel distances, precision and recall, and the Inception score if the extractor has classes.

    Args:
        generated: A folder, a zip or tar, an `.npz`, or an array of bytes or of floats in [-1, 1].
        real: Likewise.
        extractor: `inception`, `dinov2`, `resnet18`, `pixels`, or one of your own. All but the first's scores end in
            its name.
        extractor_weights: The extractor's file, in place of the download.
        resolution: The side that both sets are brought to. By default it is that of the first generated image.
        resize: How an image becomes square: `crop`, `pad` or `stretch`.
        nearest: A new PNG to write, of generated images beside the real ones that they are most like.
        device: Where the extractor runs.
        cache_dir: Where the resized images and the extractor are kept.
    """
    cache = default_cache_dir() if cache_dir is None else local_path(cache_dir)
    if resolution is None and isinstance(generated, str | os.PathLike):
        resolution = min(own_side(local_path(generated)) or _SIDES[0], _SIDES[-1])
    elif resolution is None:
        generated = packed.as_planes(generated, "The generated set")
        resolution = min(*generated.shape[2:], _SIDES[-1])
    if resolution not in _SIDES:
        raise InputError(f"resolution must be from {_SIDES[0]} to {_SIDES[-1]:,}, but it is {resolution}.")
    sheet = None if nearest is None else local_path(nearest)
    if sheet is not None and (sheet.suffix.lower() != ".png" or sheet.exists()):
        raise InputError(f"nearest must name a .png file that does not exist yet, and not {nearest}.")
    square, extract = Square.checked(resolution, resize), _features(extractor, extractor_weights, cache)
    ours = _image_set(generated, square, cache / "pictures", "generated")
    theirs = _image_set(real, square, cache / "pictures", "real")
    (fake, logits), (true, _) = (_describe(images, extract, torch.device(device)) for images in (ours, theirs))

    scores = {}
    for score, kind in _COMPARISONS.items():
        metric = kind()
        metric.update(true, real=True)
        metric.update(fake, real=False)
        scores[score] = float(metric.compute())
    if logits is not None:
        (inception_score := InceptionScore()).update(logits)
        scores["inception_score"] = float(inception_score.compute())
    if sheet is not None:
        shown = np.unique(np.arange(NEAREST_ROWS) * len(ours) // NEAREST_ROWS)
        save_png(sheet, nearest_sheet(ours.read(shown).transpose(0, 3, 1, 2), theirs, np.arange(len(theirs))))
    return {score_name(score, extract.name): value for score, value in scores.items()}
