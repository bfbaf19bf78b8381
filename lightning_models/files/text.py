"""Reading lines of text as people save it."""

import bisect
import gzip
import re
import zipfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import webencodings

from lightning_models.errors import InputError
from lightning_models.files.broken import report_broken, skips_broken
from lightning_models.files.kinds import binary_kind, kind_of

MAX_LINE_LENGTH = 100_000
"""The most characters in a line."""
File = Path | zipfile.Path
_CHUNK = 1 << 16
_RETURNS_AND_FEED = re.compile(r"(?<!\r)\r+\n")  # Converting line ends twice leaves two returns.
_LINE_END = re.compile(r"[\r\n]")
_UNDECODED = re.compile(r"[\x00\udc80-\udcff]")  # UTF-16 without its mark has NULs.


class _Readable(Protocol):
    def read1(self, size: int, /) -> bytes: ...


def check_encoding(encoding: str) -> None:
    if webencodings.lookup(encoding) is None:
        raise InputError(f"There is no encoding {encoding!r}. Give a name such as windows-1252, shift_jis or gbk.")


def plain_name(path: File) -> str:
    """In lower case, and without `.gz`."""
    return path.name.lower().removesuffix(".gz")


@contextmanager
def opened(path: File) -> Iterator[Any]:
    """A file's bytes, unpacked if its name ends in `.gz`."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file at {path}. Check the path.")
    try:
        with path.open("rb") as stream:
            yield gzip.open(stream) if path.name.lower().endswith(".gz") else stream  # noqa: SIM115
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be unpacked ({error}). Copy or compress it again.") from None


def _decoded(stream: _Readable, origin: object, encoding: str | None) -> Iterator[str]:
    """A byte-order mark beats `encoding`. Bytes that do not decode become lone surrogates."""
    decoder, chunk = webencodings.IncrementalDecoder(encoding or "utf-8", "surrogateescape"), stream.read1(_CHUNK)
    if kind := binary_kind(chunk):
        kind = kind_of(origin) or kind if isinstance(origin, Path) and origin.is_file() else kind
        cure = "Unpack it" if re.search("archive|zip|xz|Zst", kind) else "Save its contents as plain text or CSV"
        raise InputError(f"{origin} is {kind}, and not text. {cure}, or give another file.")
    try:
        while chunk:
            # It would wait for a third byte that might complete a mark, and a pipe's first line may have fewer.
            yield decoder.decode(chunk, final=decoder.encoding is None and chunk.isascii() and len(chunk) < 3)
            chunk = stream.read1(_CHUNK)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        raise InputError(f"{origin} is cut short, or is not {decoder.encoding.name} text. Save it again.") from None


def _blocks(texts: Iterator[str], returns_end_lines: bool = True) -> Iterator[str]:
    """Runs of whole lines, each line ending in a feed or a bare return. One past the limit is cut soon after it."""
    held, is_cut = "", False
    for text in texts:
        text = held + text
        whole = text.rstrip("\r")  # A feed may yet follow.
        returns = text[len(whole) :][:MAX_LINE_LENGTH]
        whole = _RETURNS_AND_FEED.sub("\n", whole) if "\r" in whole else whole
        whole = whole if returns_end_lines else whole.replace("\r", " ")
        if is_cut:
            is_cut = (match := _LINE_END.search(whole)) is None
            whole = whole[match.end() :] if match else ""
        end = max(whole.rfind("\n"), whole.rfind("\r")) + 1
        if len(whole) - end > MAX_LINE_LENGTH:
            whole, end, is_cut = whole + "\n", len(whole) + 1, True
        held = whole[end:] + returns
        if end:
            yield whole[:end]
    if held and not is_cut:
        yield held.rstrip("\r") + "\n"


@dataclass(frozen=True)
class LineEnds:
    """What tells whether a file's bare carriage returns end lines or are strays, given a file that goes with it."""

    lines: int
    filled: int
    """The lines up to the last that is not blank."""
    returns: Sequence[int]
    """The numbers of the lines before that one which end in a bare return."""

    @classmethod
    def of(cls, path: File, encoding: str | None = None) -> "LineEnds":
        lines, filled, returns = 0, 0, array("q")
        with opened(path) as stream:
            for block in _blocks(_decoded(stream, path, encoding)):
                if text := block.rstrip():
                    filled = lines + text.count("\n") + text.count("\r") + 1
                if "\r" in block:
                    returns.extend(n for n, end in enumerate(_LINE_END.findall(block), lines + 1) if end == "\r")
                lines += block.count("\n") + block.count("\r")
        return cls(lines, filled, returns[: bisect.bisect_left(returns, filled)])

    def without_returns(self) -> "LineEnds":
        return LineEnds(self.lines - len(self.returns), self.filled - len(self.returns), ())

    def fits(self, other: "LineEnds") -> bool:
        return max(self.filled, other.filled) <= min(self.lines, other.lines)


def read_lines(
    path: File, encoding: str | None = None, *, are_items: bool = False, returns_end_lines: bool = True
) -> Iterator[str]:
    """See `decode_lines`."""
    with opened(path) as stream:
        yield from decode_lines(stream, path, encoding, are_items=are_items, returns_end_lines=returns_end_lines)


def decode_lines(
    stream: _Readable,
    origin: object,
    encoding: str | None = None,
    *,
    are_items: bool = False,
    returns_end_lines: bool = True,
) -> Iterator[str]:
    """Lines without their endings or a byte-order mark. If they `are_items`, a broken one is reported, and is blank.

    `encoding` is the user's setting. Where there is no such setting it is None, which means UTF-8.
    LF, CRLF and CR each end a line. Without `returns_end_lines`, a bare CR is read as a space.
    """
    done = 0
    for block in _blocks(_decoded(stream, origin, encoding), returns_end_lines):
        lines = block[:-1].replace("\r", "\n").split("\n")
        if "\ufeff" in block:  # A mark also starts a later line, where files were joined.
            lines = [line.removeprefix("\ufeff") for line in lines]
        if len(block) > MAX_LINE_LENGTH or _UNDECODED.search(block):
            yield from (_checked(line, origin, n, encoding, are_items) for n, line in enumerate(lines, done + 1))
        else:
            yield from lines
        done += len(lines)


def _checked(line: str, origin: object, number: int, encoding: str | None, is_item: bool) -> str:
    if is_long := len(line) > MAX_LINE_LENGTH:
        problem = f"over {MAX_LINE_LENGTH:,} characters long. Split the line."
    elif _UNDECODED.search(line):
        example = "utf-16le" if "\0" in line else "windows-1252"
        option = f", or name its encoding, as in --data.encoding {example}" if encoding else ""
        cause = ", as it holds a NUL" * ("\0" in line)
        problem = f"this is not {(encoding or 'utf-8').upper()} text{cause}. Save the file as UTF-8{option}."
    else:
        return line
    problem = f"{origin}, line {number}: {problem}"
    # Reading on is of no use in a file of another kind, and could take long in a line without end.
    if not is_item or (number == 1 and "\0" in line) or (is_long and not skips_broken()):
        raise InputError(problem)
    report_broken((str(origin), number), problem)
    return ""
