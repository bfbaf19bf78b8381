"""Derived data, keyed by its inputs and built once however many processes ask for it."""

import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from lightning_models.core.settings import local_path
from lightning_models.files.atomic import atomic_folder

_MANIFEST = ".manifest.json"


def default_cache_dir() -> Path:
    """The user's cache folder or, where the home folder cannot be written, one that lasts for this process."""
    if stated := os.environ.get("LIGHTNING_MODELS_CACHE"):
        return local_path(stated)
    folder = user_cache_path("lightning-models")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    return Path(_temporary_cache().name)


@functools.cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="lightning-models-")


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def digest(*inputs: object) -> str:
    """A short key for values that JSON can hold."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]


def _stamps(folder: Path, names: Iterable[str]) -> dict[str, list[int]]:
    return {name: [(status := (folder / name).stat()).st_size, status.st_mtime_ns] for name in names}


def _write_manifest(folder: Path) -> None:
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    (folder / _MANIFEST).write_text(json.dumps(_stamps(folder, names)))


def is_intact(folder: Path) -> bool:
    """Whether a cache entry's files have the sizes and dates that they were written with."""
    try:
        written = json.loads((folder / _MANIFEST).read_bytes())
        return bool(_stamps(folder, written) == written)
    except (OSError, ValueError, TypeError):
        return False


def built_once(folder: Path, build: Callable[[Path], object], is_ready: Callable[[Path], bool] = Path.is_dir) -> Path:
    """Return `folder`, first having `build` fill a temporary one that takes its place, unless it `is_ready`.

    Other ranks wait on a file lock and not in a collective, so a long build cannot time them out.
    """
    if is_ready(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not is_ready(folder):
            if folder.is_dir():
                shutil.rmtree(folder)
            with atomic_folder(folder) as partial:
                build(partial)
    return folder


def cached_folder(
    folder: Path, build: Callable[[Path], object], is_current: Callable[[Path], bool] = Path.is_dir
) -> Path:
    """A cache entry, which is built if it is missing, damaged or no longer current."""

    def build_with_manifest(partial: Path) -> None:
        build(partial)
        _write_manifest(partial)

    return built_once(folder, build_with_manifest, lambda entry: is_intact(entry) and is_current(entry))
