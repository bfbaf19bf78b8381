"""The input and the output of `predict`."""

import io
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_models.core.reporting import warn
from lightning_models.core.settings import local_path
from lightning_models.datamodules.loader import NumberedBatches
from lightning_models.datamodules.transformer.corpora import looks_split
from lightning_models.errors import InputError
from lightning_models.files.broken import BrokenItems
from lightning_models.files.journal import Journal
from lightning_models.files.outputs import Output
from lightning_models.files.remote import AnyPath
from lightning_models.files.tables.writing import WRITTEN_SUFFIXES, table_text
from lightning_models.files.text import decode_lines
from lightning_models.transformer.batch import Lines

Item = str | list[int] | tuple[str, str]
"""A line as text or as ids, or a pair to score."""
OutputFormat = Literal["text", "jsonl"]
_LINES, _HEAD_LINES, _CHUNK_BYTES = 1000, 100, 1 << 18
_NO_LINES = Lines([], [])


def _as_lines(items: list[Any], first: int, like: Lines) -> Lines:
    lines = replace(like, numbers=list(range(first, first + len(items))))
    if like.wanted == "score":
        return replace(lines, sources=[pair[0] for pair in items], references=[pair[1] for pair in items])
    return replace(lines, sources=items) if isinstance(items[0], str) else replace(lines, source_ids=items)


class PredictionBatches(NumberedBatches):
    """Runs of a file's lines. They are spooled to disk, so that all are checked first and memory stays flat."""

    def __init__(self, items: Iterable[Item], like: Lines = _NO_LINES, numbers: Sequence[int] = ()) -> None:
        """The batches have the direction of `like`, and want the same. `numbers` are the items' lines in a document."""
        self._numbers = numbers
        self._spool, self._like = tempfile.TemporaryFile(), like  # noqa: SIM115
        self._offsets = []
        items = iter(items)
        while chunk := list(itertools.islice(items, _LINES)):
            self._offsets.append(self._spool.tell())
            self._spool.write(json.dumps(chunk).encode() + b"\n")

    def __len__(self) -> int:
        return len(self._offsets)

    def load(self, entry: int, random: np.random.Generator) -> Lines:
        self._spool.seek(self._offsets[entry])
        lines = _as_lines(json.loads(self._spool.readline()), entry * _LINES, self._like)
        return replace(lines, numbers=[self._numbers[n] for n in lines.numbers]) if self._numbers else lines


class _Arrivals:
    """A stream that is read a line at a time, and can tell whether the next has come yet."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream, self._buffer = stream, bytearray()

    @property
    def has_line(self) -> bool:
        return b"\n" in self._buffer

    def read1(self, limit: int) -> bytes:
        while not self.has_line and len(self._buffer) < limit and (more := self._stream.read1(_CHUNK_BYTES)):
            self._buffer += more
        line = bytes(self._buffer[: self._buffer.find(b"\n", 0, limit) + 1 or limit])
        del self._buffer[: len(line)]
        return line


class Stream(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[Any]]


def stream_at(source: AnyPath | None) -> Stream | None:
    """None for what is no pipe or terminal."""
    if source == "-":
        return Stream("Standard input", lambda: nullcontext(sys.stdin.buffer))
    path = local_path(source or "")
    is_pipe = (path.is_fifo() or path.is_char_device()) and path.suffix != ".gz"
    return Stream(f"The pipe {path}", partial(path.open, "rb")) if is_pipe else None


class StreamLoader:
    """Batches of the lines that have arrived so far, from a pipe or a terminal."""

    def __init__(
        self,
        stream: Stream,
        encoding: str | None,
        parse: Callable[[Iterator[str]], Iterable[Item]],
        like: Lines,
        broken: BrokenItems,
    ) -> None:
        self._encoding = encoding
        self._stream, self._parse, self._like, self._broken = stream, parse, like, broken

    def _items(self, arrivals: _Arrivals) -> Iterator[Item]:
        """A broken line is refused or listed as soon as it comes."""
        items = iter(self._parse(decode_lines(arrivals, self._stream.name, self._encoding, are_items=True)))
        while True:
            with self._broken.gathering():
                if (item := next(items, None)) is None:
                    return
            yield item

    def __iter__(self) -> Iterator[Lines]:
        # Lightning fetches one batch ahead. An empty one before each wait lets it deal with all that have come.
        yield self._like
        for batch in self._batches():
            yield from (batch, self._like)

    def _batches(self) -> Iterator[Lines]:
        items, done = list[Item](), 0
        with self._stream.open() as stream:
            arrivals = _Arrivals(stream)
            try:
                for item in self._items(arrivals):
                    items.append(item)
                    if len(items) == _LINES or not arrivals.has_line:
                        yield _as_lines(items, done, self._like)
                        items, done = [], done + len(items)
            except InputError:
                if items:  # The lines before a bad one are answered, however they happened to arrive.
                    yield _as_lines(items, done, self._like)
                raise
            if items:
                yield _as_lines(items, done, self._like)


def warning_if_split(lines: Iterator[str]) -> Iterator[str]:
    """The lines, passed on as they come."""
    head = []
    for line in itertools.islice(lines, _HEAD_LINES):
        head.append(line)
        yield line
    if looks_split(head):
        warn("The input is taken as raw text, but looks split into subwords. If so, set --data.pre_split_input true.")
    yield from lines


@contextmanager
def writing(output: Output, journal: Journal, form: OutputFormat | None) -> Iterator[Callable[[list[Any]], None]]:
    """A stream gets each batch at once. A file is its journal, under another name once it is whole."""
    suffix = output.path.suffix.lower() if output.path else ""
    chosen = form or (suffix if suffix in WRITTEN_SUFFIXES else "jsonl" if suffix == ".jsonl" else "text")
    numbers = itertools.count(journal.items)

    def text(results: list[Any]) -> bytes:
        return "".join(_formatted(result, next(numbers), chosen) for result in results).encode()

    if output.path is not None and not output.is_stream:
        yield lambda results: journal.append(len(results), text(results))
        journal.path.replace(output.path.resolve())
        return
    with nullcontext(sys.stdout.buffer) if output.path is None else output.path.open("wb") as stream:

        def write(results: list[Any]) -> None:
            stream.write(text(results))
            stream.flush()

        yield write


def _formatted(result: Any, number: int, form: str) -> str:
    """What `predict_step` gave for the line `number`, which counts from 0 as in Moses's n-best lists."""
    if isinstance(result, str):
        return f"{result}\n"
    is_score = result is None or isinstance(result, float)  # A blank row has none.
    score = round(result, 6) if isinstance(result, float) else None
    if form in WRITTEN_SUFFIXES:
        header = ["id", "score"] if is_score else ["id", "score", "text"]
        rows = [[number, score]] if is_score else [[number, round(x.score, 6), x.text] for x in result]
        return table_text(rows if number else [header, *rows], form)
    if is_score and form == "text":
        return "\n" if result is None else f"{result:.6f}\n"
    if is_score:
        return json.dumps({"id": number, "score": score}) + "\n"
    if form == "text":
        return "".join(f"{number} ||| {one.text} ||| F0= {one.score:.6f} ||| {one.score:.6f}\n" for one in result)
    translations = [{"text": one.text, "score": round(one.score, 6)} for one in result]
    return json.dumps({"id": number, "translations": translations}, ensure_ascii=False) + "\n"
