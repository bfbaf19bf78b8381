"""A file that `predict` translates as a whole document, and writes in the same form."""

import codecs
import gzip
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import webencodings

from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write
from lightning_models.files.journal import Journal
from lightning_models.files.kinds import binary_kind
from lightning_models.files.outputs import Output
from lightning_models.files.text import opened
from lightning_models.transformer.documents.formats import MAX_DOCUMENT_LENGTH, Format, parse
from lightning_models.transformer.parallel.catalogues import CHARSET, stated_encoding

_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


class DocumentFile:
    """With no `path`, it is standard input."""

    def __init__(self, path: Path | None, format: Format, encoding: str | None) -> None:
        origin, self.format, self.files = path or "Standard input", format, [path] if path else []
        with opened(path) if path else nullcontext(sys.stdin.buffer) as stream:
            contents = stream.read(4 * MAX_DOCUMENT_LENGTH + 1)
        if kind := binary_kind(contents):
            raise InputError(f"{origin} is {kind}, and not {format}. Give another file.")
        encoding = (stated_encoding(contents, encoding) if format == "po" else encoding) or "utf-8"
        try:
            text, self._encoding = webencodings.decode(contents, encoding, "strict")
        except UnicodeDecodeError as error:
            line = contents.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{origin}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8, or name its "
                "encoding, as in --data.encoding windows-1252."
            ) from None
        if "\0" in text:
            raise InputError(f"{origin} holds a NUL. If it is UTF-16 without a mark, set --data.encoding utf-16le.")
        self.document = parse("\ufeff" * contents.startswith(_MARKS) + text, format, origin)

    def _encoded(self, text: str) -> bytes:
        """As the input was, if that can hold it. Else a mark or the catalogue's header says that it is UTF-8."""
        try:
            contents: bytes = webencodings.encode(text, self._encoding)
        except UnicodeEncodeError:
            return (
                re.sub(CHARSET, rb"\1UTF-8", text.encode(), count=1)
                if self.format == "po"
                else text.encode("utf-8-sig")
            )
        is_template = self.format == "po" and text != self.document.written(self.document.texts)
        return contents.replace(b"charset=CHARSET", b"charset=" + self._encoding.name.upper().encode(), is_template)

    @contextmanager
    def writing(self, output: Output, journal: Journal) -> Iterator[Callable[[list[Any]], None]]:
        """The journal has a line of JSON for each batch, and the document is written once all are there."""
        yield lambda results: journal.append(len(results), json.dumps(results).encode() + b"\n")
        with journal.path.open("rb") as batches:
            contents = self._encoded(self.document.written([text for batch in batches for text in json.loads(batch)]))
        with nullcontext(sys.stdout.buffer) if output.path is None else atomic_write(output.path) as stream:
            stream.write(gzip.compress(contents) if output.path and output.path.suffix == ".gz" else contents)
            stream.flush()
