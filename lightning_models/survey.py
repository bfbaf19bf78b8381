"""Reading every file of a data set once, and keeping what was learnt until the files change."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_models.audio.excerpts import split_excerpt
from lightning_models.reporting import progress_bar
from lightning_models.storage.cache import cached_folder, digest

ROWS, CHECKSUM = "rows.bin", "sha256.txt"
"""The files of a cache entry."""
_CHUNK = 8192  # Files to a cache entry. An interrupted survey goes on from its last whole chunk.
_THREADS = 16
_AHEAD = 256  # The most results that wait to be written.


def stamp(root: Path, names: Sequence[str]) -> str:
    """Changes when one of the files does."""
    prefix, facts = f"{root}/", []
    for name in (split_excerpt(name)[0] for name in names):
        try:
            status = os.stat(name if name.startswith("/") else prefix + name)  # noqa: PTH116 (Path takes five times as long.)
            facts += [status.st_size, status.st_mtime_ns]
        except OSError:
            facts += [-1, -1]  # Examining the file will say what is wrong with it.
    return hashlib.sha256(os.fsencode("\0".join([prefix, *names])) + np.array(facts).tobytes()).hexdigest()


def write_rows(folder: Path, rows: Iterable[np.ndarray]) -> None:
    """Stream the bytes of `rows` into a cache entry, with their checksum."""
    checksum = hashlib.sha256()
    with (folder / ROWS).open("wb") as stream:
        for row in rows:
            stream.write(contents := row.tobytes())
            checksum.update(contents)
    (folder / CHECKSUM).write_text(checksum.hexdigest())


def cached_rows(cache: Path, key: Sequence[object], rows: Callable[[], Iterable[np.ndarray]]) -> Path:
    return cached_folder(cache / digest(ROWS, *key), lambda folder: write_rows(folder, rows()))


def survey_to_cache(
    root: Path, names: Sequence[str], examine: Callable[[Path], Any], dtype: Any, cache: Path, *key: object
) -> list[Path]:
    """Cache entries with `examine` of each file as `dtype`. `key` is whatever else the results depend on."""

    def rows(part: Sequence[str]) -> Iterator[np.ndarray]:
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS))
        try:
            for first in range(0, len(part), _AHEAD):
                for row in pool.map(examine, [root / name for name in part[first : first + _AHEAD]]):
                    yield np.array(row, dtype)
                    bar.update()
        finally:
            pool.shutdown(cancel_futures=True)

    entries = []
    with progress_bar("Checking the files", len(names), "files") as bar:
        for start in range(0, len(names), _CHUNK):
            part = names[start : start + _CHUNK]
            entries.append(cached_rows(cache, [stamp(root, part), *key], partial(rows, part)))
            bar.update(start + len(part) - bar.n)
    return entries


def survey(
    root: Path, names: Sequence[str], examine: Callable[[Path], Any], dtype: Any, cache: Path, *key: object
) -> np.ndarray:
    """Like `survey_to_cache`, but gives the results as one array."""
    entries = survey_to_cache(root, names, examine, dtype, cache, *key)
    return np.concatenate([np.zeros(0, dtype), *(np.fromfile(entry / ROWS, dtype) for entry in entries)])
