"""Reading every file of a data set once, and keeping what was learnt until the files change."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from lightning_models.reporting import progress_bar
from lightning_models.storage.cache import cached_folder, digest

_CHUNK = 8192  # Files to a cache entry. An interrupted survey goes on from its last whole chunk.
_THREADS = 16


def _stamp(root: Path, names: Sequence[str]) -> str:
    prefix, facts = f"{root}/", []
    for name in names:
        try:
            status = os.stat(name if name.startswith("/") else prefix + name)  # noqa: PTH116 (Path takes five times as long.)
            facts += [status.st_size, status.st_mtime_ns]
        except OSError:
            facts += [-1, -1]  # Examining the file will say what is wrong with it.
    return hashlib.sha256(os.fsencode("\0".join([prefix, *names])) + np.array(facts).tobytes()).hexdigest()


def survey(
    root: Path, names: Sequence[str], examine: Callable[[Path], Any], dtype: Any, cache: Path, *key: object
) -> np.ndarray:
    """`examine` of each file, as an array of `dtype`. `key` is whatever else the results depend on."""
    chunks = [np.zeros(0, dtype)]
    with progress_bar("Checking the files", len(names), "files") as bar:
        for start in range(0, len(names), _CHUNK):
            part = names[start : start + _CHUNK]

            def build(folder: Path, part: Sequence[str] = part) -> None:
                pool, rows = ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS)), []
                try:
                    for row in pool.map(examine, [root / name for name in part]):
                        rows.append(row)
                        bar.update()
                finally:
                    pool.shutdown(cancel_futures=True)
                np.save(folder / "facts.npy", np.array(rows, dtype))

            chunks.append(np.load(cached_folder(cache / digest(_stamp(root, part), *key), build) / "facts.npy"))
            bar.update(start + len(part) - bar.n)
    return np.concatenate(chunks)
