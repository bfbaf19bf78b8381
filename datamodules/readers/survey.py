"""Reading every file of a data set once, and keeping what was learnt until the files change."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_models.audio.excerpts import split_excerpt
from lightning_models.core.reporting import progress_bar
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken, noting_broken, report_broken
from lightning_models.files.cache import cached_folder, digest

ROWS, KEYS, CHECKSUM = "rows.bin", "keys.bin", "sha256.txt"
"""The files of a cache entry: the rows, eight bytes of each one's hash, and the hash of them all."""
_BROKEN = "broken.json"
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
    """Stream the bytes of `rows` into a cache entry, with their hashes."""
    checksum = hashlib.sha256()
    with (folder / ROWS).open("wb") as stream, (folder / KEYS).open("wb") as keys:
        for row in rows:
            stream.write(contents := row.tobytes())
            keys.write(hashlib.sha256(contents).digest()[:8])
            checksum.update(contents)
    (folder / CHECKSUM).write_text(checksum.hexdigest())


def cached_rows(cache: Path, key: Sequence[object], rows: Callable[[], Iterable[np.ndarray]]) -> Path:
    return cached_folder(cache / digest(ROWS, KEYS, *key), lambda folder: write_rows(folder, rows()))


def cached_with_broken(folder: Path, build: Callable[[Path], object]) -> Path:
    """A cache entry that reports again, whenever it is used, the broken items that its build has passed over."""

    def build_and_note(partial: Path) -> None:
        with noting_broken() as broken:
            build(partial)
        (partial / _BROKEN).write_text(json.dumps([*broken.items()], default=str))

    with gathering_broken():
        for item, problem in json.loads((cached_folder(folder, build_and_note) / _BROKEN).read_bytes()):
            report_broken(tuple(item) if isinstance(item, list) else item, problem)
    return folder


def attempt(examine: Callable[[Any], Any], path: object) -> Any:
    """What `examine` gives or, if the file is broken, the error."""
    try:
        return examine(path)
    except InputError as error:
        return error.with_traceback(None)
    except PermissionError:
        return InputError(f"{path} may not be read. Change its permissions, or remove it.")


def survey_to_cache(
    root: Path, names: Sequence[str], examine: Callable[[Path], Any], dtype: Any, cache: Path, *key: object
) -> tuple[list[Path], np.ndarray]:
    """Cache entries with `examine` of each sound file as `dtype`, and whether each file is sound.

    The others go to `report_broken`. `key` is whatever else the results depend on.
    """
    tried = partial(attempt, examine)

    def rows(part: Sequence[str], broken: list[int]) -> Iterator[np.ndarray]:
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS))
        try:
            for first in range(0, len(part), _AHEAD):
                paths = [root / name for name in part[first : first + _AHEAD]]
                for number, row in enumerate(pool.map(tried, paths), first):
                    if isinstance(row, InputError):
                        broken.append(number)
                    else:
                        yield np.array(row, dtype)
                    bar.update()
        finally:
            pool.shutdown(cancel_futures=True)

    def build(part: Sequence[str], folder: Path) -> None:
        write_rows(folder, rows(part, broken := list[int]()))
        if broken:
            (folder / _BROKEN).write_text(json.dumps(broken))

    def retried(part: Sequence[str], folder: Path) -> dict[int, Any]:
        """A file can get better and keep its stamp: it may have lacked a permission, or its disk."""
        broken = json.loads((folder / _BROKEN).read_text()) if (folder / _BROKEN).exists() else []
        return {number: tried(root / part[number]) for number in broken}

    def is_current(part: Sequence[str], folder: Path) -> bool:
        return all(isinstance(outcome, InputError) for outcome in retried(part, folder).values())

    entries, is_sound = list[Path](), np.ones(len(names), bool)
    with gathering_broken(), progress_bar("Checking the files", len(names), "files") as bar:
        for start in range(0, len(names), _CHUNK):
            part = names[start : start + _CHUNK]
            folder = cache / digest(ROWS, stamp(root, part), *key)
            cached_folder(folder, partial(build, part), partial(is_current, part))
            for number, error in (broken := retried(part, folder)).items():
                is_sound[start + number] = False
                report_broken(root / part[number], str(error))
            entries += [folder] * (len(broken) < len(part))
            bar.update(start + len(part) - bar.n)
    return entries, is_sound


def survey(
    root: Path, names: Sequence[str], examine: Callable[[Path], Any], dtype: Any, cache: Path, *key: object
) -> np.ndarray:
    """Like `survey_to_cache`, but gives the results as one array, with zeros for the broken files."""
    entries, is_sound = survey_to_cache(root, names, examine, dtype, cache, *key)
    facts = np.zeros(len(names), dtype)
    facts[is_sound] = np.concatenate([facts[:0], *(np.fromfile(entry / ROWS, dtype) for entry in entries)])
    return facts
