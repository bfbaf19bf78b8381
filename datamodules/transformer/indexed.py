"""One language's sentences in fairseq's two binary formats: an index, `.idx`, into the ids, `.bin`."""

import os
import struct
import threading
import weakref
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_models.errors import InputError
from lightning_models.transformer.text.vocabulary import EOS, PAD

Numbers = NDArray[np.integer[Any]]
_MMAP_MAGIC, _MMAP_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQ")
_LEGACY_MAGIC, _LEGACY_HEADER = b"TNTIDX\0\0", struct.Struct("<8s5Q")
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_CHUNK_SENTENCES = 1 << 16
_CURE = "Copy the .idx and .bin files again, or run the preprocessing again."


class _Layout(NamedTuple):
    """What an index's header says. Places are bytes into the index."""

    version: int
    code: int
    sentences: int
    size: int
    lengths: tuple[int, str]
    starts_at: int
    is_legacy: bool


def _read_layout(path: Path) -> _Layout:
    with path.open("rb") as stream:
        head = stream.read(_LEGACY_HEADER.size)
    if head.startswith(_MMAP_MAGIC) and len(head) >= (at := _MMAP_HEADER.size):
        _, version, code, count = _MMAP_HEADER.unpack_from(head)
        return _Layout(version, code, count, at + 12 * count, (at, "<i4"), at + 4 * count, is_legacy=False)
    if head.startswith(_LEGACY_MAGIC) and len(head) >= (at := _LEGACY_HEADER.size):
        _, version, code, _, count, _ = _LEGACY_HEADER.unpack_from(head)
        table = 8 * (count + 1)
        return _Layout(version, code, count, at + 3 * table - 8, (at + 2 * table, "<i8"), at + table, is_legacy=True)
    raise InputError(f"{path} does not begin as fairseq's mmap and legacy indexes do. {_CURE}")


class IndexedFile:
    """Opening it checks the index against the size of the ids. `survey` reads and checks the ids themselves."""

    def __init__(self, index: Path, ids: Path) -> None:
        self.index, self.path = index, ids
        layout, size = _read_layout(index), index.stat().st_size
        if layout.version != 1 or layout.code not in _TYPES:
            raise InputError(f"{index} has version {layout.version} and type {layout.code}, which are unknown. {_CURE}")
        if size != layout.size:
            raise InputError(
                f"{index} has {size:,} bytes, but its {layout.sentences:,} sentences need {layout.size:,}. {_CURE}"
            )
        if not layout.sentences:
            raise InputError(f"{index} holds no sentences. Fill that set in, or remove it.")
        self._type, self._shift = np.dtype(_TYPES[layout.code]), int(layout.is_legacy)  # Lua counted from 1.
        lengths = np.fromfile(index, layout.lengths[1], layout.sentences, offset=layout.lengths[0])
        self._ends = lengths.cumsum(dtype=np.int64)
        starts = np.fromfile(index, "<i8", layout.sentences, offset=layout.starts_at)
        starts //= 1 if layout.is_legacy else self._type.itemsize
        starts += lengths
        if (is_wrong := (starts != self._ends) | (lengths < 1) | (lengths >= 1 << 31)).any():
            raise InputError(f"{index}, sentence {is_wrong.argmax() + 1:,}: its place or length is impossible. {_CURE}")
        self.lengths: NDArray[np.int32] = lengths.astype(np.int32, copy=False)
        self._check_size()
        # Mapped, the file would count as the process's memory: the kernel maps megabytes round each sentence.
        self._streams: dict[tuple[int, int], BinaryIO] = {}

    def _stream(self) -> BinaryIO:
        """One for each process and thread, which would otherwise move each other's place in the file."""
        if (reader := (os.getpid(), threading.get_ident())) not in self._streams:
            self._streams[reader] = self.path.open("rb", buffering=0)
            weakref.finalize(self, self._streams[reader].close)
        return self._streams[reader]

    def _check_size(self) -> None:
        size, needed = self.path.stat().st_size, int(self._ends[-1]) * self._type.itemsize
        sizes = f"it has {size:,} bytes, and {self.index.name} describes {needed:,}"
        if size < needed:
            sentence = self._sentence_at(size // self._type.itemsize)
            raise InputError(f"{self.path} is cut short in sentence {sentence:,}: {sizes}. {_CURE}")
        if size > needed:
            raise InputError(f"{self.path} goes on after sentence {len(self.lengths):,}, the last: {sizes}. {_CURE}")

    def __reduce__(self) -> tuple[Any, ...]:  # A spawned worker opens the files again.
        return type(self), (self.index, self.path)

    def __getitem__(self, number: int) -> Numbers:
        length, size = int(self.lengths[number]), self._type.itemsize
        (stream := self._stream()).seek((int(self._ends[number]) - length) * size)
        raw = stream.read(length * size)
        if len(raw) < length * size:
            raise InputError(f"{self.path}, sentence {number + 1:,}: the file has shrunk since it was opened. {_CURE}")
        return np.frombuffer(raw, self._type).astype(np.int64) - self._shift

    def _sentence_at(self, place: int) -> int:
        """Counted from 1."""
        return int(self._ends.searchsorted(place, "right")) + 1

    @cached_property
    def survey(self) -> tuple[int, int, int]:
        """The ids' checksum, the largest of them, and its sentence."""
        checksum, largest, sentence, start = 0, 0, 0, 0
        with self.path.open("rb") as stream:
            for first in range(0, len(self._ends), _CHUNK_SENTENCES):
                ends = self._ends[first : first + _CHUNK_SENTENCES] - start
                ids = np.fromfile(stream, self._type, ends[-1])
                if (is_open := ids[ends - 1] != EOS + self._shift).any():
                    raise InputError(
                        f"{self.path}, sentence {first + is_open.argmax() + 1:,}: it does not end in </s> where "
                        f"{self.index.name} says, so they do not belong together. {_CURE}"
                    )
                if (is_stray := (ids < self._shift) | (ids == PAD + self._shift)).any():
                    place = self._sentence_at(start + int(is_stray.argmax()))
                    raise InputError(f"{self.path}, sentence {place:,}: it holds <pad> or a negative id. {_CURE}")
                if (top := int(ids.max()) - self._shift) > largest:
                    largest, sentence = top, self._sentence_at(start + int(ids.argmax()))
                checksum, start = zlib.crc32(ids.data, checksum), start + len(ids)
        return checksum, largest, sentence

    def sums(self) -> NDArray[np.int64]:
        """Of each sentence's ids."""
        parts = []
        with self.path.open("rb") as stream:
            for first in range(0, len(self._ends), _CHUNK_SENTENCES):
                lengths = self.lengths[first : first + _CHUNK_SENTENCES]
                ids = np.fromfile(stream, self._type, lengths.sum())
                parts.append(np.add.reduceat(ids, lengths.cumsum() - lengths, dtype=np.int64) - self._shift * lengths)
        return np.concatenate(parts)

    def check_ids(self, count: int) -> None:
        _, largest, sentence = self.survey
        if largest >= count:
            raise InputError(
                f"{self.path}, sentence {sentence:,}: id {largest:,} is past the dictionary, which has {count:,} ids. "
                "Use the dictionary that the data was made with, or run the preprocessing again with this one."
            )
