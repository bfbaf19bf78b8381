"""Decoding images that come one after another, as in an archive or a table, into one cache entry."""

import io
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lightning_models.core.reporting import progress_bar
from lightning_models.datamodules.readers.images.decoding import Facts, Square, as_image, examine, read_image
from lightning_models.datamodules.readers.survey import attempt, write_rows
from lightning_models.errors import InputError
from lightning_models.files.broken import report_broken

_Key = TypeVar("_Key")
_AT_ONCE = 16


def _decoded(square: Square, origin: object, content: Any) -> tuple[np.ndarray, Facts]:
    is_file = isinstance(content, bytes | bytearray | memoryview)
    source = io.BytesIO(content) if is_file else content if isinstance(content, Path) else as_image(content, origin)
    return read_image(origin, *square, source), examine(origin, source)


def write_images(
    folder: Path, images: Iterable[tuple[_Key, object, Any]], square: Square, name: str
) -> list[tuple[_Key, Facts]]:
    """Each image comes as a key, its origin for messages, and a path, bytes or pixels. Broken ones are reported."""
    written = []

    def rows() -> Iterator[np.ndarray]:
        stream = iter(images)
        with ThreadPoolExecutor() as pool, progress_bar(f"Reading {name}", None, "images") as bar:
            while some := list(itertools.islice(stream, _AT_ONCE)):
                outcomes = pool.map(lambda one: attempt(partial(_decoded, square, content=one[2]), one[1]), some)
                for (key, origin, _), outcome in zip(some, outcomes, strict=True):
                    if isinstance(outcome, InputError):
                        report_broken(str(origin), str(outcome))
                    else:
                        written.append((key, outcome[1]))
                        yield outcome[0]
                bar.update(len(some))

    write_rows(folder, rows())
    return written
