"""Lists of files as people write them."""

import re
from collections.abc import Iterator
from pathlib import Path

from lightning_models.storage.text import read_lines

_FIELD = re.compile(r'"([^"]*)"|(\S+)')


def entries_of(path: Path) -> Iterator[tuple[int, str]]:
    """The number and the stripped text of each line that is neither blank nor a comment."""
    for number, line in enumerate(read_lines(path), 1):
        if (text := line.strip()) and not text.startswith("# ") and text != "#":
            yield number, text


def split_fields(text: str) -> list[str]:
    """Fields are parted by spaces, and one that has spaces stands in double quotes or between tabs."""
    if '"' in text:
        return [quoted or bare for quoted, bare in _FIELD.findall(text)]
    between_tabs = [field.strip() for field in text.split("\t") if field.strip()] if "\t" in text else []
    return between_tabs if len(between_tabs) > 2 else text.split()


def as_path_text(text: str) -> str:
    """A path as people paste it: perhaps in quotes, with backslashes, or from `./`."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return text.replace("\\", "/").removeprefix("./")
