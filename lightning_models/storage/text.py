"""Reading lines of UTF-8 text as people save it."""

import codecs
import gzip
import itertools
import zlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from lightning_models.broken import report_broken, skips_broken
from lightning_models.errors import InputError
from lightning_models.reporting import warn

MAX_LINE_LENGTH = 100_000
"""The most characters in a line."""
_MAX_LINE_BYTES = 4 * MAX_LINE_LENGTH + 8
_warn_once = cache(warn)  # A corpus is read several times.


def read_lines(path: Path, *, are_items: bool = False) -> Iterator[str]:
    """The lines of a file, unpacked if its name ends in `.gz`; see `decode_lines`."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield from decode_lines(stream, str(path), are_items=are_items)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from None


class _Readable(Protocol):
    def readline(self, limit: int, /) -> bytes: ...


def _raw_lines(stream: _Readable) -> Iterator[bytes]:
    """A line feed ends a line. Corpora have stray carriage returns, so those end lines only where nothing else does."""
    pieces = iter(partial(stream.readline, _MAX_LINE_BYTES), b"")
    head = list(itertools.islice(pieces, 1))
    if head and b"\r" in head[0].strip(b"\r\n"):
        while head[0].endswith(b"\n") and (len(head) == 1 or head[-1].isspace()) and (more := next(pieces, None)):
            head.append(more)
        if all(piece.isspace() for piece in head[1:]):
            held = b""
            for piece in itertools.chain(head, pieces):
                *whole, held = (held + piece).splitlines(keepends=True)
                if len(held) >= _MAX_LINE_BYTES:
                    whole, held = [*whole, held], b""
                yield from whole
            head = [held] * bool(held)
    yield from itertools.chain(head, pieces)


def decode_lines(stream: _Readable, name: str, *, are_items: bool = False) -> Iterator[str]:
    """Lines without their endings or a byte-order mark. If they `are_items`, a broken one is reported, and is blank."""
    raws, watches_returns = _raw_lines(stream), are_items
    for number, raw in enumerate(raws, 1):
        problem = "this is not UTF-8 text, as it holds a NUL byte" if b"\0" in raw else None  # As UTF-16 does.
        try:
            # A mark can also start a later line, where files were joined.
            line = raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").decode()
        except UnicodeDecodeError:
            line, problem = "", "this is not UTF-8 text"
        if is_long := len(raw) >= _MAX_LINE_BYTES or len(line) > MAX_LINE_LENGTH:
            problem = f"over {MAX_LINE_LENGTH:,} characters long. Split the line."
        elif problem:
            problem += ". Save the file with the encoding UTF-8."
        else:
            if watches_returns and "\r" in line.strip():
                watches_returns = False
                _warn_once(
                    f"{name}, line {number}: a carriage return stands inside it, and is not taken as a line's end, "
                    "since the file has line feeds too. If it should be, save the file with one kind of line end."
                )
            yield line
            continue
        # Reading on is of no use in a file of another kind, and could take long in a line without end.
        if not are_items or (number == 1 and b"\0" in raw) or (is_long and not skips_broken()):
            raise InputError(f"{name}, line {number}: {problem}")
        report_broken((name, number), f"{name}, line {number}: {problem}")
        while raw and not raw.endswith((b"\n", b"\r")):
            raw = next(raws, b"")
        yield ""
