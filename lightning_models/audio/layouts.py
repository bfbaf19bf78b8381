"""Where the recordings lie in a file that is not one clean recording, since libsndfile stops after the first header's.

People join files with `cat`, radio streams are chains of Ogg, and a recorder that dies leaves a stale size behind.
"""

import functools
import io
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

_CHUNKED = {b"RIFF": ("<I", b"data"), b"FORM": (">I", b"SSND")}
_CHUNK_NAME, _TAGS = re.compile(rb"[A-Za-z_(][ -~]{3}"), (b"ID3", b"TAG", b"APETAGEX")
_TEXT_CHUNKS = (b"LIST", b"id3 ", b"ID3 ")  # Some programs leave out the byte that pads samples to an even size.
_NOT_ZERO = re.compile(rb"[^\0]")
_LEAST_UNDECLARED = 64  # Bytes. Fewer after the samples are padding.
_LARGEST_SIZE = 2**32 - 1
_LEAST_REMEMBERED = 1 << 20  # Bytes. A smaller file is quickly searched again for each crop.


class Part(NamedTuple):
    """The bytes of one recording, and the corrections to them by place."""

    start: int
    stop: int
    corrections: tuple[tuple[int, bytes], ...] = ()


class PartReader(io.RawIOBase):
    def __init__(self, path: Path, part: Part) -> None:
        self._stream, self._part, self._place = path.open("rb"), part, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._part.stop - self._part.start)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        first = self._stream.seek(self._part.start + max(self._place, 0))
        data = bytearray(self._stream.read(max(min(len(buffer), self._part.stop - first), 0)))
        for start, correction in self._part.corrections:
            for place, byte in enumerate(correction, start - first):
                if 0 <= place < len(data):
                    data[place] = byte
        buffer[: len(data)] = data
        self._place += len(data)
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()


def _chunked_part(data: mmap.mmap, start: int) -> Part:
    """Of WAV or AIFF. It ends where the next begins."""
    (order, samples), place, size_at = _CHUNKED[data[start : start + 4]], start + 12, None
    while len(header := data[place : place + 8]) == 8:
        (size,), name = struct.unpack(order, header[4:]), header[:4]
        if size_at is not None and name in _CHUNKED:
            return Part(start, place)
        if size_at is not None and not (_CHUNK_NAME.fullmatch(name) and place + 8 + size <= len(data)):
            is_last_chunk = place - size_at - 4 - struct.unpack(order, data[size_at : size_at + 4])[0] in (0, 1)
            is_metadata = data[place : place + 8].startswith(_TAGS) or any(
                x in data[place - 1 : place + 4] for x in _TEXT_CHUNKS
            )
            is_sound = len(data) - place >= _LEAST_UNDECLARED and _NOT_ZERO.search(data, place)
            if not is_last_chunk or is_metadata or not is_sound:
                break
            sizes = ((at, min(len(data) - at - 4, _LARGEST_SIZE)) for at in (start + 4, size_at))
            return Part(start, len(data), tuple((at, struct.pack(order, size)) for at, size in sizes))
        size_at = place + 4 if name == samples and size_at is None else size_at
        place += 8 + size + size % 2
    return Part(start, len(data))


def _starts(data: mmap.mmap) -> list[int]:
    """Of the streams in Ogg or FLAC. Ogg's that run side by side have their first pages in a row."""
    starts, is_ogg = [0], data[:4] == b"OggS"
    while (place := data.find(b"OggS\0\2" if is_ogg else b"fLaC", starts[-1] + 1)) > 0:
        starts.append(place)
    if is_ogg:
        return [0, *(place for place in starts[1:] if data.rfind(b"OggS", 0, place) not in starts)]
    return [place for place in starts if not place or data[place + 5 : place + 8] == b"\0\0\x22"]


@functools.lru_cache(1024)
def _parts(path: Path, size: int, modified: int) -> tuple[Part, ...]:
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] in (b"OggS", b"fLaC"):
            starts = _starts(data)
            return tuple(map(Part, starts, [*starts[1:], size]))
        parts = [_chunked_part(data, 0) if data[:4] in _CHUNKED else Part(0, size)]
        while parts[-1].stop < size:
            parts.append(_chunked_part(data, parts[-1].stop))
        return tuple(parts)


def irregular_parts(path: Path) -> tuple[Part, ...]:
    """There are none in a file that libsndfile reads whole as it is."""
    status = path.stat()
    find = _parts if status.st_size >= _LEAST_REMEMBERED else _parts.__wrapped__
    parts = find(path, status.st_size, status.st_mtime_ns)
    return () if parts == (Part(0, status.st_size),) else parts
