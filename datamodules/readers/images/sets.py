"""A split's images, memory-mapped from the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_models.core.reporting import first_few
from lightning_models.datamodules.readers.images.classes import FLAT_CLASS, classes_from
from lightning_models.datamodules.readers.images.decoding import WHITES
from lightning_models.datamodules.readers.survey import CHECKSUM, KEYS, ROWS
from lightning_models.errors import InputError
from lightning_models.files.cache import digest


@dataclass
class ImageSet:
    origin: Path | str
    side: int
    entries: list[Path]
    """The cache entries that hold the images, in order."""
    labels: np.ndarray
    names: list[str]
    named: bool = True
    """Whether the names are more than numbers that we gave."""
    kind: str = "training"
    rows: np.ndarray | None = None
    """Each image's place in the entries, if they hold others too, or have another order."""
    facts: np.ndarray | None = None
    """Each image's `Facts`."""
    white: int = WHITES[0]
    """The level that has become white, if there are images of over 8 bits."""
    _maps: list[np.ndarray] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": []}  # Pickling a map would copy all that is in it.

    def digest(self) -> str:
        checksums = [(entry / CHECKSUM).read_text() for entry in self.entries]
        return digest(self.side, checksums, self.labels.tolist(), *([] if self.rows is None else [self.rows.tolist()]))

    @property
    def _places(self) -> np.ndarray:
        return np.arange(len(self)) if self.rows is None else self.rows

    def keys(self) -> np.ndarray:
        """A hash of each image's square, whatever file it came from."""
        keys: np.ndarray = np.concatenate([np.fromfile(entry / KEYS, "<u8") for entry in self.entries])[self._places]
        return keys

    def among(self, is_kept: np.ndarray) -> Self:
        facts = None if self.facts is None else self.facts[is_kept]
        return replace(self, labels=self.labels[is_kept], rows=self._places[is_kept], facts=facts)

    @classmethod
    def joined(cls, shards: Sequence["ImageSet"], origin: Path) -> "ImageSet":
        """Each shard has one entry."""
        if len(shards) == 1:
            return shards[0]
        firsts = np.cumsum([0, *((one.entries[0] / KEYS).stat().st_size // 8 for one in shards)])
        rows = np.concatenate([one._places + first for one, first in zip(shards, firsts, strict=False)])
        if 0 < len(bare := [one for one in shards if one.names == [FLAT_CLASS]]) < len(shards):
            raise InputError(f"{bare[0].origin} has no labels, though other shards do. Give each image a .cls file.")
        classes = classes_from([one.names[label] for one in shards for label in one.labels], origin)
        facts = np.concatenate([one.facts for one in shards if one.facts is not None])
        return cls(origin, shards[0].side, [one.entries[0] for one in shards], *classes, rows=rows, facts=facts)

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """[count, side, side, 3] bytes."""
        if not self._maps:
            shape = -1, self.side, self.side, 3
            self._maps = [np.asarray(np.memmap(entry / ROWS, np.uint8, "r")).reshape(shape) for entry in self.entries]
        numbers = numbers if self.rows is None else self.rows[numbers]
        ends = np.cumsum([len(part) for part in self._maps])
        parts = np.searchsorted(ends, numbers, side="right")
        return np.stack([self._maps[part][n - ends[part]] for n, part in zip(numbers, parts, strict=True)])

    def labels_for(self, names: Sequence[str], named: bool) -> np.ndarray:
        """Its labels as the numbers of a model's classes: by name, or by place if either side has only numbers."""
        places = {name: number for number, name in enumerate(names)}
        if not (named and self.named) and (
            len(self.names) == len(names) or (not self.named and len(self.names) < len(names))
        ):
            return self.labels
        if unknown := [self.names[number] for number in np.unique(self.labels) if self.names[number] not in places]:
            raise InputError(
                f"{self.origin} has the class {unknown[0]!r}, and the model's are {first_few(names)}. Rename or remove "
                "it. To train on new classes, start a new run with --model.init_from."
            )
        numbers: np.ndarray = np.array([places.get(name, -1) for name in self.names], np.int32)[self.labels]
        return numbers
