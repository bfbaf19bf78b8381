"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lightning_models.files.remote import Location, local_copy, upload

PARTIAL_PATTERN = ".*.partial"


@contextmanager
def atomic_write(path: Location) -> Iterator[BinaryIO]:
    """Write beside `path`, and rename over it once the data is on the disk. For a URL, upload the finished file."""
    if not isinstance(path, Path):
        with tempfile.TemporaryFile() as staged:
            yield staged
            upload(staged, path)
        return
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Location) -> Iterator[Path]:
    """An empty folder that takes the new name `path` once it is filled. A store gets its files one by one."""
    if not isinstance(path, Path):
        with tempfile.TemporaryDirectory() as staged:
            yield Path(staged)
            for file in sorted(Path(staged).iterdir()):
                copy_file(file, path / file.name)
        return
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.iterdir()):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        partial.rename(path)
    except OSError as error:
        if error.errno and error.filename is None:
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def copy_file(source: Location, target: Location) -> None:
    with local_copy(source) as local, local.open("rb") as reading, atomic_write(target) as writing:
        shutil.copyfileobj(reading, writing)


def write_text(path: Location, text: str) -> None:
    with atomic_write(path) as stream:
        stream.write(text.encode(errors="surrogateescape"))
