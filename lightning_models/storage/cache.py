"""Derived data, keyed by its inputs and built once however many processes ask for it."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from lightning_models.storage.atomic import atomic_folder


def default_cache_dir() -> Path:
    return Path(os.environ.get("LIGHTNING_MODELS_CACHE") or user_cache_path("lightning-models"))


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def digest(*inputs: object) -> str:
    """A short key for values that JSON can hold."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]


def cached_folder(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return `folder`, first having `build` fill a temporary one if it is missing.

    Other ranks wait on a file lock and not in a collective, so a long build cannot time them out.
    """
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not folder.is_dir():
            with atomic_folder(folder) as partial:
                build(partial)
    return folder
