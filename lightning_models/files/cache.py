"""Derived data, keyed by its inputs and built once however many processes ask for it."""

import functools
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from lightning_models.core.settings import local_path
from lightning_models.files.atomic import atomic_folder

_MANIFEST = ".manifest.json"
_SAMPLES, _SAMPLE_BYTES, _SMALL_BYTES = 32, 4096, 8 << 20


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


def _checksum(path: Path, whole: bool) -> int:
    """Of all of a file, or of samples from its start to its end."""
    size, checksum = path.stat().st_size, 0
    with path.open("rb", buffering=0) as stream:
        if whole or size <= _SMALL_BYTES:
            while block := stream.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
            return checksum
        for number in range(_SAMPLES):
            stream.seek(number * (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
            checksum = zlib.crc32(stream.read(_SAMPLE_BYTES), checksum)
    return checksum


def _write_manifest(folder: Path) -> None:
    files = {path: path.stat() for path in folder.rglob("*") if path.is_file()}
    facts = {
        path.relative_to(folder).as_posix(): [x.st_size, x.st_mtime_ns, _checksum(path, False), _checksum(path, True)]
        for path, x in files.items()
    }
    (folder / _MANIFEST).write_text(json.dumps(facts))


def is_intact(folder: Path) -> bool:
    """Whether a cache entry is as it was written. A large file is only sampled, unless it has been touched since."""
    try:
        for name, (size, written, sampled, whole) in json.loads((folder / _MANIFEST).read_bytes()).items():
            is_touched = (status := (folder / name).stat()).st_mtime_ns != written
            if status.st_size != size or _checksum(folder / name, is_touched) != (whole if is_touched else sampled):
                return False
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    return True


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
