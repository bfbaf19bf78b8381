"""Pairs in a table."""

import numbers
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from lightning_models.errors import InputError
from lightning_models.files.tables import Layout, Role, Row, Table, describe, find_columns, named, say_headings
from lightning_models.files.tables.base import is_filled
from lightning_models.files.text import MAX_LINE_LENGTH
from lightning_models.transformer.parallel.pairs import Languages, NumberedPair, on_one_line
from lightning_models.transformer.text.languages import is_language, language_distance, names_language

ROLES = ("source", "target")
_NAMES = {
    "source": named("source", "src", "source_text", "source_sentence", "src_text", "term", "msgid", "input"),
    "target": named(
        *("target", "tgt", "trg", "target_text", "target_sentence", "tgt_text", "translation", "msgstr", "output")
    ),
}
_FILLER = r"(?:text|sentence|segment|translation|source|target|src|tgt|trg)"
_AROUND_LANGUAGE = re.compile(rf"{_FILLER}[\W_]+(.+?)\)?|(.+?)[\W_]+{_FILLER}\)?", re.IGNORECASE)


def _rank(role: str, language: str, languages: Languages, name: str) -> tuple[Any, ...] | None:
    """A language beats a word such as `source`, which may head a column of origins. `text_en` names one too."""
    around = _AROUND_LANGUAGE.fullmatch(name)
    for place, text in enumerate([name, *filter(None, around.groups() if around else ())]):
        if names_language(text, language, languages):
            return 0, place, language_distance(language, text) or (False, False, 0)
    return None if (rank := _NAMES[role](name)) is None else (1, rank)


def _is_two_wide(row: Row) -> bool:
    return sum(map(is_filled, row[1])) == 2


def _two_columns(table: Table, languages: Languages) -> Layout:
    """A table without a header must have nothing but the source and the target."""
    heads = {
        x: rows for x, rows in table.heads.items() if x != " " and 2 * sum(len(c) > 1 for _, c in rows) >= len(rows)
    }
    separator = "\t" if "\t" in heads else max(heads, key=lambda x: sum(map(_is_two_wide, heads[x])), default=None)
    rows = [] if separator is None else heads[separator]
    wide = sum(sum(map(is_filled, cells)) > 2 for _, cells in rows)
    first = [str(cell).strip() for cell in next(filter(_is_two_wide, rows), (0, ()))[1] if is_filled(cell)]
    if table.files and first and first[0] != first[1] and all(map(is_language, first)):
        raise InputError(
            f"{table.name} is headed {first[0]} and {first[1]}, and not {languages[0]} and {languages[1]}. "
            "Set --data.source_lang and --data.target_lang or, if that is a pair, put a header above it."
        )
    if separator is None or table.keys is not None or 2 * wide > len(rows):
        cure = (
            f"Head them {languages[0]} and {languages[1]}, set --data.source_lang and --data.target_lang, or name them "
            "by header or number, as in --data.columns '{source: 1, target: 2}'."
        )
        cure += " To join two lists, use zip(sources, targets)." * (not table.files)
        raise InputError(
            f"{table.name} does not show which cells are the source and the target. {describe(table)} {cure}"
        )
    counts = Counter(column for _, cells in rows for column, cell in enumerate(cells) if is_filled(cell))
    columns = sorted(column for column, _ in counts.most_common(2)) if len(counts) > 1 else [0, 1]
    return Layout(separator, dict(zip(ROLES, columns, strict=True)), allowed=frozenset(columns))


def _text(cell: Any) -> str | None:
    text = cell if isinstance(cell, str) else str(cell) if isinstance(cell, numbers.Number) else None
    return None if text is None or len(text) > MAX_LINE_LENGTH else on_one_line(text)


class PairTable:
    """With `is_reversed`, the source is the second column, unless a header tells the languages."""

    def __init__(self, table: Table, languages: Languages, is_reversed: bool = False) -> None:
        sides = zip(ROLES, languages[::-1] if is_reversed else languages, strict=True)
        layout = find_columns(table, {x: Role(partial(_rank, x, language, languages)) for x, language in sides})
        self.table, self.layout = table, layout if len(layout.columns) == 2 else _two_columns(table, languages)
        self._roles: Sequence[str] = ROLES[::-1] if is_reversed else ROLES
        say_headings(table, self.layout)

    def __iter__(self) -> Iterator[NumberedPair]:
        """A row that is blank or broken gives two empty strings."""
        table, is_spaced = self.table, self.layout.separator not in ("\t", "")  # People type a space after a comma.
        for number, cells in table.rows(self.layout, self._roles) if any(table.heads.values()) else ():
            source, target = map(_text, cells or ("", ""))
            if source is None or target is None:
                table.report(number, f"the source and the target must be text of up to {MAX_LINE_LENGTH:,} characters.")
                source = target = ""
            yield (number, source.strip(), target.strip()) if is_spaced else (number, source, target)
