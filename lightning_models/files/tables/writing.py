"""Tables for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

WRITTEN_SUFFIXES = (".csv", ".tsv")
_FORMULA = re.compile(r"\s*[-=+@－＝＋＠]")


def path_cell(name: str) -> str:
    """The same path in a form that is no formula, so that it needs no apostrophe and still leads to its file."""
    return f"./{name}" if _FORMULA.match(name) else name


def table_text(rows: Iterable[Sequence[str | float | None]], suffix: str) -> str:
    """Rows of a `.csv` or a `.tsv`. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = io.StringIO()
    # All text is quoted in a CSV, since some spreadsheets cut at semicolons, which would start a cell inside it.
    writer = csv.writer(text, "excel-tab") if suffix == ".tsv" else csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([f"'{x}" if isinstance(x, str) and _FORMULA.match(x) else x for x in row] for row in rows)
    return text.getvalue()
