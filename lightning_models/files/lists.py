"""Lists of files as people write them, and tables for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lightning_models.core.reporting import first_few, say
from lightning_models.files.text import read_lines

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
TABLE_SUFFIXES = (".csv", ".tsv")
MOST_HEADINGS = 10
"""The most lines of titles and column names above a list."""
_FIELD = re.compile(r'"([^"]*)"|(\S+)')
_FORMULA = re.compile(r"\s*[-=+@－＝＋＠]")
_COLUMN_NAME = re.compile(
    r"\W*(audio|wav|clip|file|path|name|id|key|utt|utterance|label|target|enroll?(ment)?|_)+\d?([|\s;,\"]|$)",
    re.IGNORECASE,
)


def entries_of(path: Path) -> Iterator[tuple[int, str]]:
    """The number and the stripped text of each line that is neither blank, a spreadsheet's empty row nor a comment."""
    for number, line in enumerate(read_lines(path), 1):
        if (text := line.strip()).strip("|;,\t ") and not text.startswith("# ") and text != "#":
            yield number, text


def is_header(text: str) -> bool:
    """Whether a first line that names no file starts with a column's name."""
    return _COLUMN_NAME.match(text) is not None


def cells_of(text: str, separator: str) -> list[str]:
    """Double quotes keep a cell together. A space as the `separator` stands for any run of white space."""
    if separator == " ":
        return [quoted or bare for quoted, bare in _FIELD.findall(text)] if '"' in text else text.split()
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def separators_in(text: str) -> list[str]:
    """In the order to try them, since a name may hold the later ones."""
    return [*(separator for separator in "\t;," if separator in text), " "]


def ways_to_split(text: str) -> Iterator[list[str]]:
    return (cells_of(text, separator) for separator in separators_in(text))


def say_headings(path: Path, numbers: Sequence[int]) -> None:
    if numbers:
        say(f"Passing over the heading of {path}, in line{'s' * (len(numbers) > 1)} {first_few(numbers)}.")


def as_path_text(text: str) -> str:
    """A path as people paste it: perhaps in quotes, with backslashes, or from `./`."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return text.replace("\\", "/").removeprefix("./")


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
