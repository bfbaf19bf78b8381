"""Gettext's PO files."""

import gettext
import re
from collections.abc import Iterator
from pathlib import Path

import polib
import webencodings

from lightning_models.errors import InputError
from lightning_models.files.text import opened, read_lines
from lightning_models.transformer.parallel.pairs import Languages, NumberedPair, on_one_line, runs_backwards
from lightning_models.transformer.text.languages import language_of

CATALOGUE_SUFFIXES = (".po",)
_HEADER_BYTES = 1 << 16


def _parsed(path: Path, encoding: str | None) -> polib.POFile:
    """The header names the file's encoding."""
    with opened(path) as stream:
        stated = re.search(rb'(?m)^"Content-Type:.*charset=([\w-]+)', stream.read(_HEADER_BYTES))
    if stated and (own := webencodings.lookup(stated[1].decode())) and encoding in (None, "utf-8"):
        encoding = own.name if encoding or own.name != "utf-8" else None
    lines = [" ".join(line.splitlines()) for line in read_lines(path, encoding)]  # polib would cut at U+2028 too.
    try:
        return polib.pofile("\n".join(lines) + "\n", encoding="utf-8")
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{path} is no valid PO file ({error}). Check it with msgfmt.") from None


def _plural_forms(header: str) -> tuple[int, int]:
    """Which forms translate the singular and the plural. In Arabic, say, the first is for zero."""
    try:
        form = gettext.c2py(header.partition("plural=")[2].partition(";")[0])
        return form(1), form(5)
    except (ValueError, ArithmeticError):
        return 0, 1


def read_catalogue(
    path: Path, languages: Languages, is_reversed: bool = False, encoding: str | None = None
) -> Iterator[NumberedPair]:
    """The translated messages, without those that are fuzzy or obsolete."""
    catalogue = _parsed(path, encoding)
    source, target = (catalogue.metadata.get(name, "") for name in ("X-Source-Language", "Language"))
    stated = source if language_of(source) else None, target if language_of(target) else None
    is_reversed = is_reversed if (backwards := runs_backwards(stated, languages, path)) is None else backwards
    forms = _plural_forms(catalogue.metadata.get("Plural-Forms", ""))
    for entry in catalogue.translated_entries():
        plurals = zip((entry.msgid, entry.msgid_plural), map(entry.msgstr_plural.get, forms), strict=True)
        for pair in plurals if entry.msgid_plural else [(entry.msgid, entry.msgstr)]:
            source, target = (on_one_line(side or "") for side in (pair[::-1] if is_reversed else pair))
            yield entry.linenum, source, target
