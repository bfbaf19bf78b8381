"""Results that outlast the command that is making them."""

import io
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_models.files.atomic import write_text


class Journal:
    """A file that grows batch by batch. A hidden record beside it says how far it is whole, and for which `job`."""

    def __init__(self, path: Path, job: str | None) -> None:
        """This only reads. It takes up the batches that are there, if they are that job's and are unchanged."""
        self.path, self.job, self._record = path, job, path.with_name(f".{path.name.lstrip('.')}.json")
        self.batches = self.items = self._size = self._checksum = 0
        try:
            owner, batches, items, size, checksum = json.loads(self._record.read_bytes())
            self.is_resumed = job is not None and owner == job and _checksum(path, size) == checksum
        except (FileNotFoundError, TypeError, ValueError):
            self.is_resumed = False
        if self.is_resumed:
            self.batches, self.items, self._size, self._checksum = batches, items, size, checksum

    def start(self) -> None:
        """Drop all that was not taken up."""
        with self.path.open("ab") as stream:
            stream.truncate(self._size)
        self._write_record()

    def _write_record(self) -> None:
        write_text(self._record, json.dumps([self.job, self.batches, self.items, self._size, self._checksum]))

    def append(self, items: int, data: bytes = b"") -> None:
        """Add one batch. Results that are files of their own are only counted."""
        with self.path.open("ab") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        self.batches, self.items, self._size = self.batches + 1, self.items + items, self._size + len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        self._write_record()

    def append_arrays(self, *arrays: np.ndarray) -> None:
        """Add one batch. Each array has a row for every item."""
        data = io.BytesIO()
        for array in arrays:
            np.save(data, array)
        self.append(len(arrays[0]), data.getvalue())

    def arrays(self) -> Iterator[np.ndarray]:
        """All that were appended, in order."""
        with self.path.open("rb") as stream:
            while stream.tell() < self._size:
                yield np.load(stream)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self._record.unlink(missing_ok=True)


def _checksum(path: Path, size: int) -> int:
    """Of the file's first `size` bytes."""
    checksum = 0
    with path.open("rb") as stream:
        while block := stream.read(min(size - stream.tell(), 1 << 20)):
            checksum = zlib.crc32(block, checksum)
    return checksum
