"""Reading lines of UTF-8 text as people save it."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from lightning_models.errors import InputError

MAX_LINE_LENGTH = 100_000
"""The most characters in a line."""
_MAX_LINE_BYTES = 4 * MAX_LINE_LENGTH + 8


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file, unpacked if its name ends in `.gz`; see `decode_lines`."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield from decode_lines(stream, str(path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from None


class _Readable(Protocol):
    def readline(self, limit: int, /) -> bytes: ...


def decode_lines(stream: _Readable, name: str) -> Iterator[str]:
    """Lines without their endings or a byte-order mark. Only a line feed ends a line."""
    number = 0
    while raw := stream.readline(_MAX_LINE_BYTES):
        number += 1
        problem = "this is not UTF-8 text, as it holds a NUL byte" if b"\0" in raw else None  # As UTF-16 does.
        try:
            # A mark can also start a later line, where files were joined.
            line = raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").decode()
        except UnicodeDecodeError:
            line, problem = "", "this is not UTF-8 text"
        if not problem and number == 1 and "\r" in line and not raw.endswith(b"\n"):
            raise InputError(f"{name}, line 1: lines end in carriage returns alone. Save it with LF or CRLF endings.")
        if len(raw) == _MAX_LINE_BYTES or len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{name}, line {number}: over {MAX_LINE_LENGTH:,} characters long. Split the line.")
        if problem:
            raise InputError(f"{name}, line {number}: {problem}. Save the file with the encoding UTF-8.")
        yield line
