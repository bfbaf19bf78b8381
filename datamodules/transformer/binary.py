"""A split of a fairseq data folder: both languages' ids, perhaps in several shards."""

import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lightning_models.checkpoints.seen import is_among
from lightning_models.datamodules.transformer.batching import Joined
from lightning_models.datamodules.transformer.corpora import Place
from lightning_models.datamodules.transformer.indexed import IndexedFile, Numbers
from lightning_models.datamodules.transformer.preparation import held_out_bound
from lightning_models.errors import InputError
from lightning_models.files.cache import digest


class BinaryCorpus:
    def __init__(self, shards: Sequence[tuple[IndexedFile, IndexedFile]], place: Place) -> None:
        for source, target in shards:
            if len(source.lengths) != len(target.lengths):
                raise InputError(
                    f"{source.index} has {len(source.lengths):,} sentences but {target.index.name} has "
                    f"{len(target.lengths):,}. Run the preprocessing again on two files of equal length."
                )
        self.sources, self.targets = (Joined(files) for files in zip(*shards, strict=True))
        self.place, (source, target) = place, shards[0]
        self.name = f"{source.path} and {target.path.name}" + f", with {len(shards)} shards in all" * (len(shards) > 1)

    @property
    def digest(self) -> str:
        return digest([file.survey for file in (*self.sources.parts, *self.targets.parts)])

    @property
    def is_empty(self) -> NDArray[np.bool_]:
        """Which pairs have a side that is `</s>` alone."""
        shorter: Numbers = np.minimum(self.sources.lengths, self.targets.lengths)
        return shorter < 2

    def has_source_in(self, sentences: Sequence[list[int]]) -> NDArray[np.bool_]:
        """For each pair. Only those whose length and sum fit are read."""
        marks = np.concatenate([file.sums() for file in self.sources.parts]) << 16 | self.sources.lengths
        wanted = {*map(tuple, sentences)}
        found = is_among(marks, np.array([sum(ids) << 16 | len(ids) for ids in wanted], np.int64))
        found[found] = [tuple(self.sources[number].tolist()) in wanted for number in found.nonzero()[0].tolist()]
        return found

    @cached_property
    def hold_out(self) -> tuple[list[int], NDArray[np.bool_]]:
        """The pairs to validate on where there is no such split, and which pairs share a source with those."""
        count = len(self.sources.lengths)
        hashes = np.fromiter((zlib.crc32(self.sources[number].data) for number in range(count)), np.uint32, count)
        is_usable = ~self.is_empty
        is_held = is_usable & (hashes < held_out_bound(hashes[is_usable], self.name))
        numbers = np.flatnonzero(is_held)
        return sorted(numbers[np.unique(hashes[numbers], return_index=True)[1]].tolist()), is_held
