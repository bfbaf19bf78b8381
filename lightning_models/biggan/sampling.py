"""Which images are asked for, the noise behind each, and making them."""

import math
import numbers
import os
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.biggan.network.generator import Generator
from lightning_models.biggan.network.spectral import fixed_weights
from lightning_models.core.randomness import derive_seed
from lightning_models.core.reporting import first_few, progress_bar
from lightning_models.core.settings import local_path, suggest
from lightning_models.datamodules.readers.images.classes import read_class_names
from lightning_models.errors import InputError
from lightning_models.files.listing import composed

Label = str | int
Labels = Label | Sequence[Label] | np.ndarray | Tensor


def class_assets(classes: int | Sequence[str] | os.PathLike[str]) -> dict[str, Any]:
    """A model's assets from the number of classes, their names, or a file with a name on each line."""
    if isinstance(classes, int):
        names = [str(number) for number in range(classes)]
    elif isinstance(classes, str | os.PathLike):
        names = read_class_names(local_path(classes))
    else:
        names = [composed(str(name)) for name in classes]
    if not names or len(set(names)) < len(names):
        problem = f"{Counter(names).most_common(1)[0][0]!r} is there twice" if names else "there are none"
        raise InputError(f"classes must be one or more different names, but {problem}.")
    return {"classes": names, "named": not isinstance(classes, int)}


class Classes:
    """Finds a class by its name or its number. Digits in a string are a name if there is such a name."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._numbers = names, {name: number for number, name in enumerate(names)}

    def __contains__(self, name: str) -> bool:
        return name in self._numbers

    def number(self, label: Any) -> int:
        if isinstance(label, str):
            if (name := composed(label)) in self._numbers:
                return self._numbers[name]
            if not (name.isascii() and name.isdecimal() and len(name) < 10):
                advice = suggest(name, self.names)
                advice = advice if advice.startswith("Did") else f"The classes are: {first_few(self.names, 20)}."
                raise InputError(f"There is no class {name[:100]!r}. {advice}")
            label = int(name)
        if isinstance(label, bool) or not isinstance(label, numbers.Integral) or not 0 <= int(label) < len(self.names):
            raise InputError(f"There is no class {label!r}. Give a name, or a number from 0 to {len(self.names) - 1}.")
        return int(label)

    def numbers(self, labels: Labels) -> np.ndarray:
        given = labels.tolist() if isinstance(labels, np.ndarray | Tensor) else labels
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        return np.array([self.number(label) for label in listed], np.int64)


def count_variants(labels: np.ndarray, seen: Counter[int] | None = None) -> np.ndarray:
    """For each label, how many equal ones come before it. `seen` keeps count from one call to the next."""
    seen, variants = Counter[int]() if seen is None else seen, np.zeros(len(labels), np.int64)
    for place, label in enumerate(labels.tolist()):
        variants[place] = seen[label]
        seen[label] += 1
    return variants


def noise(
    labels: np.ndarray, variants: np.ndarray, size: int, seed: int | str | None, truncation: float | None = None
) -> Tensor:
    """[count, size] of a normal distribution cut at ±`truncation`.

    A row follows from the seed, the class and the variant alone. Lowering the truncation moves it smoothly to zero.
    """
    if truncation is not None and not truncation >= 0:
        raise InputError(f"truncation must be 0 or more, such as 0.5, but it is {truncation}.")
    seed = secrets.randbits(64) if seed is None else seed if isinstance(seed, str) else int(seed)
    uniform = np.empty((len(labels), size))
    for row, key in zip(uniform, zip(labels.tolist(), variants.tolist(), strict=True), strict=True):
        np.random.default_rng(derive_seed(seed, *key)).random(out=row)
    mass = min(1.0 if truncation is None else math.erf(truncation / math.sqrt(2)), 1 - 1e-12)
    return (math.sqrt(2) * torch.erfinv(torch.from_numpy(2 * uniform - 1) * mass)).float()


def given_or_drawn(
    z: Tensor | np.ndarray | None, labels: np.ndarray, size: int, truncation: float | None, seed: int | None
) -> Tensor:
    """[count, size] noise for `labels`."""
    if z is None:
        return noise(labels, count_variants(labels), size, seed, truncation)
    if truncation is not None or seed is not None:
        raise InputError("z is used as it is, so truncation and seed would do nothing. Leave those out, or z.")
    given: Tensor = torch.atleast_2d(z.detach() if isinstance(z, Tensor) else torch.tensor(np.array(z, np.float32)))
    if given.shape not in ((len(labels), size), (1, size)):
        raise InputError(f"z must be [{len(labels)}, {size}], or one row for all, but it is {list(given.shape)}.")
    return given.expand(len(labels), size)


def images_at_once(generator: Generator) -> int:
    """How many suit its device."""
    largest = max(stage.outputs * stage.size**2 for stage in generator.architecture.generator_stages)
    return max(kernels.scratch_elements(next(generator.parameters()).device) // largest, 1)


def generate(generator: Generator, z: Tensor, labels: Tensor) -> Tensor:
    """Any number of images, as many at a time as suit the device. The generator is in eval mode."""
    sizes, weight, parts = generator.architecture, next(generator.parameters()), []
    count = images_at_once(generator)
    labels = labels.to(weight) if labels.is_floating_point() else labels.to(weight.device)
    with fixed_weights(generator), progress_bar("Sampling", len(z), "images") as bar:
        for start in range(0, len(z), count):
            chunk = z[start : start + count].to(weight)
            parts.append(generator(chunk, labels[start : start + count]).float().contiguous())
            bar.update(len(chunk))
    return torch.cat(parts) if parts else torch.empty(0, 3, sizes.resolution, sizes.resolution, device=weight.device)


def between(z: Tensor, labels: np.ndarray, classes: int, steps: int) -> tuple[Tensor, Tensor]:
    """z and class weights along the straight line from the first of two rows to the second."""
    shares = torch.linspace(0, 1, steps)[:, None]
    weights = torch.nn.functional.one_hot(torch.from_numpy(labels), classes).float()
    return torch.lerp(z[:1], z[1:], shares), torch.lerp(weights[:1], weights[1:], shares)
