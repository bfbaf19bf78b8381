"""Lists of files as people write them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from lightning_models.storage.text import read_lines

_FIELD = re.compile(r'"([^"]*)"|(\S+)')
_COLUMN_NAME = re.compile(
    r"\W*(audio|wav|clip|file|path|name|id|key|utt|utterance|label|target|enroll?(ment)?|_)+([|\s;,\"]|$)",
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


def ways_to_split(text: str) -> Iterator[list[str]]:
    """The line's fields between tabs, semicolons, commas or spaces. Double quotes keep a field together."""
    for separator in "\t;,":
        if separator in text:
            cells = next(csv.reader([text.replace("\r", " ")], delimiter=separator, skipinitialspace=True))
            yield [cell.strip() for cell in cells if cell.strip()]
    yield [quoted or bare for quoted, bare in _FIELD.findall(text)] if '"' in text else text.split()


def as_path_text(text: str) -> str:
    """A path as people paste it: perhaps in quotes, with backslashes, or from `./`."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return text.replace("\\", "/").removeprefix("./")
