"""Reading lines of UTF-8 text as people save it."""

import bisect
import codecs
import gzip
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from lightning_models.errors import InputError
from lightning_models.files.broken import report_broken, skips_broken

MAX_LINE_LENGTH = 100_000
"""The most characters in a line."""
_MAX_LINE_BYTES = 4 * MAX_LINE_LENGTH + 8


class _Readable(Protocol):
    def readline(self, limit: int, /) -> bytes: ...


@contextmanager
def _opened(path: Path) -> Iterator[_Readable]:
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from None


def read_lines(path: Path, *, are_items: bool = False, returns_end_lines: bool = True) -> Iterator[str]:
    """The lines of a file, unpacked if its name ends in `.gz`; see `decode_lines`."""
    with _opened(path) as stream:
        yield from decode_lines(stream, str(path), are_items=are_items, returns_end_lines=returns_end_lines)


def _raw_lines(stream: _Readable, returns_end_lines: bool = True) -> Iterator[bytes]:
    """With their endings. A line past the limit comes in pieces."""
    held = b""
    for piece in iter(partial(stream.readline, _MAX_LINE_BYTES), b""):
        if not returns_end_lines or not (held or b"\r" in piece):
            yield piece
        elif piece.endswith(b"\n"):  # Converting line ends twice leaves two returns before it.
            yield from ((held + piece).rstrip(b"\r\n") + b"\n").splitlines(keepends=True)
            held = b""
        else:
            *whole, held = (held + piece).splitlines(keepends=True)
            if len(held) >= _MAX_LINE_BYTES:
                whole, held = [*whole, held], b""
            yield from whole
    yield from [held] * bool(held)


@dataclass(frozen=True)
class LineEnds:
    """What tells whether a file's bare carriage returns end lines or are strays, given a file that goes with it."""

    lines: int
    filled: int
    """The lines up to the last that is not blank."""
    returns: Sequence[int]
    """The numbers of the lines before that one which end in a bare return."""

    @classmethod
    def of(cls, path: Path) -> "LineEnds":
        number, filled, returns = 0, 0, array("q")
        with _opened(path) as stream:
            for number, raw in enumerate(_raw_lines(stream), 1):
                filled = filled if raw.isspace() else number
                if raw.endswith(b"\r"):
                    returns.append(number)
        return cls(number, filled, returns[: bisect.bisect_left(returns, filled)])

    def without_returns(self) -> "LineEnds":
        return LineEnds(self.lines - len(self.returns), self.filled - len(self.returns), ())

    def fits(self, other: "LineEnds") -> bool:
        return max(self.filled, other.filled) <= min(self.lines, other.lines)


def decode_lines(
    stream: _Readable, name: str, *, are_items: bool = False, returns_end_lines: bool = True
) -> Iterator[str]:
    """Lines without their endings or a byte-order mark. If they `are_items`, a broken one is reported, and is blank.

    LF, CRLF and CR each end a line. Without `returns_end_lines`, a bare CR is read as a space.
    """
    raws = _raw_lines(stream, returns_end_lines)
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
            yield line.replace("\r", " ")
            continue
        # Reading on is of no use in a file of another kind, and could take long in a line without end.
        if not are_items or (number == 1 and b"\0" in raw) or (is_long and not skips_broken()):
            raise InputError(f"{name}, line {number}: {problem}")
        report_broken((name, number), f"{name}, line {number}: {problem}")
        while raw and not raw.endswith((b"\n", b"\r") if returns_end_lines else b"\n"):
            raw = next(raws, b"")
        yield ""
