"""Gettext's PO files."""

import gettext
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polib
import webencodings

from lightning_models.errors import InputError
from lightning_models.files.text import opened, read_lines
from lightning_models.transformer.parallel.pairs import Languages, NumberedPair, on_one_line, runs_backwards
from lightning_models.transformer.text.languages import language_of

CATALOGUE_SUFFIXES = (".po",)
CHARSET = re.compile(rb'(?m)(^"Content-Type:.*charset=)([\w-]+)')
_HEADER_BYTES = 1 << 16


def stated_encoding(head: bytes, given: str | None) -> str | None:
    """The header's, unless the user has named one."""
    own = (match := CHARSET.search(head[:_HEADER_BYTES])) and webencodings.lookup(match[2].decode())
    return own.name if own and own.name != "utf-8" and given in (None, "utf-8") else given


def parse_catalogue(lines: Sequence[str]) -> polib.POFile:
    """The error's message is to follow the file's name."""
    text = "".join(" ".join(line.splitlines()) + "\n" for line in lines)  # polib would cut at U+2028 too.
    try:
        return polib.pofile(text + "\n", encoding="utf-8")
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"is no valid PO file ({error}). Check it with msgfmt.") from None


def plural_forms(catalogue: polib.POFile) -> tuple[int, int]:
    """Which forms translate the singular and the plural. In Arabic, say, the first is for zero."""
    try:
        form = gettext.c2py(catalogue.metadata.get("Plural-Forms", "").partition("plural=")[2].partition(";")[0])
        return form(1), form(5)
    except (ValueError, ArithmeticError):
        return 0, 1


def read_catalogue(
    path: Path, languages: Languages, is_reversed: bool = False, encoding: str | None = None
) -> Iterator[NumberedPair]:
    """The translated messages, without those that are fuzzy or obsolete."""
    with opened(path) as stream:
        lines = list(read_lines(path, stated_encoding(stream.read(_HEADER_BYTES), encoding)))
    try:
        catalogue = parse_catalogue(lines)
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    source, target = (catalogue.metadata.get(name, "") for name in ("X-Source-Language", "Language"))
    stated = source if language_of(source) else None, target if language_of(target) else None
    is_reversed = is_reversed if (backwards := runs_backwards(stated, languages, path)) is None else backwards
    forms = plural_forms(catalogue)
    for entry in catalogue.translated_entries():
        plurals = zip((entry.msgid, entry.msgid_plural), map(entry.msgstr_plural.get, forms), strict=True)
        for pair in plurals if entry.msgid_plural else [(entry.msgid, entry.msgstr)]:
            source, target = (on_one_line(side or "") for side in (pair[::-1] if is_reversed else pair))
            yield entry.linenum, source, target
