"""Files behind fsspec URLs. Nothing here renames or appends, since object stores cannot."""

import errno
import itertools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
from upath import UPath

from lightning_models.core.extras import how_to_install
from lightning_models.core.reporting import warn_on_this_rank
from lightning_models.core.settings import local_path, without_credentials
from lightning_models.errors import InputError

Location = Path | UPath
AnyPath = str | os.PathLike[str]
AnyLocation = AnyPath | UPath
RETRY_SECONDS = (0.5, 1, 2, 4, 8, 16, 32)


def is_url(place: object) -> bool:
    return "://" in str(place)


def locate(place: AnyLocation) -> Location:
    """A plain `Path` for what is on this machine, and a `UPath`, which has the same methods, for the rest."""
    if not is_url(place):
        path = os.fspath(place)  # type: ignore[arg-type]
        if re.match(r"[a-z][a-z\d]+:/", path):
            raise InputError(f"{path} looks like a URL that `Path` has cut a slash from. Give the URL as a string.")
        return local_path(path)
    protocol = str(place).partition("://")[0].rpartition("::")[2]
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        cure = how_to_install("s3") if protocol.startswith("s3") else "Check the URL."
        raise InputError(f"Cannot use {place} ({error}). {cure}") from None
    url = UPath(str(place))
    return Path(url.path) if protocol in ("file", "local") else url


def full_name(place: AnyLocation) -> str:
    """The name under which a place is recorded."""
    if is_url(place) and not str(place).startswith(("file:", "local:")):
        return without_credentials(str(place)).rstrip("/")
    return str(locate(place).resolve())


def require_local(place: object, option: str) -> None:
    if is_url(place):
        raise InputError(f"{option} must be on this machine, and {place} is a URL. Copy or mount it.")


@contextmanager
def reaching(path: Location) -> Iterator[None]:
    """Each store's client has error classes of its own. They become an `OSError` that names the place."""
    try:
        yield
    except Exception as error:
        if isinstance(path, Path):
            raise
        kinds: dict[type, int] = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}
        reason = without_credentials(f"{type(error).__name__}: {error}")
        raise OSError(kinds.get(type(error), errno.EIO), reason, full_name(path)) from error


def names_in(folder: Location) -> list[str]:
    """As it is now. Unlike `exists` and `glob`, this never takes a store that is down for an empty one."""
    try:
        with reaching(folder):
            if isinstance(folder, Path):
                return sorted(path.name for path in folder.iterdir())
            folder.fs.invalidate_cache()
            return sorted(name.rstrip("/").rpartition("/")[2] for name in folder.fs.ls(folder.path, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_stored(path: Location) -> bool:
    return path.exists() if isinstance(path, Path) else path.name in names_in(path.parent)


def numbered_name(path: Location) -> Location:
    """The first of `name.1.ending`, `name.2.ending` and so on that is free."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not is_stored(name))


@contextmanager
def local_copy(path: Location) -> Iterator[Path]:
    """The file itself, or a download of it that lasts for the block."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with reaching(path):
            path.fs.invalidate_cache()
            path.fs.get_file(path.path, copy := f"{folder}/download")
        yield Path(copy)


def make_folder(folder: UPath) -> None:
    if not folder.fs.async_impl:  # The object stores have no folders, and would make a misspelt bucket.
        folder.fs.makedirs(folder.path, exist_ok=True)


def _put(source: IO[bytes], path: UPath) -> None:
    store: Any = path.fs
    source.seek(0)
    make_folder(path.parent)
    # Outside a transaction, fsspec would store the part that it has sent when an error closes the file.
    with store.transaction, store.open(path.path, "wb") as target:
        shutil.copyfileobj(source, target, 1 << 22)
    store.invalidate_cache()
    if (size := store.size(path.path)) != source.tell():
        raise OSError(f"{size} of {source.tell()} bytes arrived")


def upload(source: IO[bytes], path: UPath) -> None:
    """Replace `path` in one step, trying for about a minute."""
    for wait in (*RETRY_SECONDS, None):
        try:
            with reaching(path):
                return _put(source, path)
        except OSError as error:
            if wait is None or isinstance(error, PermissionError | FileNotFoundError):
                raise
            warn_on_this_rank(f"Uploading {path} failed ({error.strerror}). Trying again in {wait:g} s.")
            time.sleep(wait)
    return None
