"""Lists of recordings."""

import functools
import os
from pathlib import Path

from lightning_models.errors import InputError
from lightning_models.reporting import say
from lightning_models.storage.listing import find_files, find_named, without_suffix
from lightning_models.storage.lists import as_path_text, entries_of, is_header

_SEPARATORS = "|\t;,"  # Tried in this order, since a name may hold the later ones.


def read_list(path: Path, suffixes: tuple[str, ...]) -> tuple[Path, list[str]]:
    """Each line is a path from the list's folder, or the name of a clip in `wavs/` there. A transcript may follow."""
    path = Path(os.path.normpath(path))
    wavs, files = find_named(path.parent, ["wavs"]), []

    @functools.cache
    def clips() -> dict[str, Path]:
        return {without_suffix(name): wavs / name for name in find_files(wavs, suffixes)} if wavs else {}

    def as_file(text: str) -> Path:
        return Path(os.path.normpath(path.parent / os.path.expanduser(text)))  # noqa: PTH111 (Path's can raise.)

    def locate(text: str) -> Path | None:
        is_file = os.path.isfile(file := as_file(text))  # noqa: PTH113
        return file if is_file else clips().get(text) or clips().get(without_suffix(text))

    for place, (number, line) in enumerate(entries_of(path)):
        texts = [as_path_text(line.partition(separator)[0]) for separator in _SEPARATORS]
        if (file := next(filter(None, map(locate, texts)), None)) is None:
            if place == 0 and is_header(line):
                continue
            raise InputError(
                f"{path}, line {number}: there is no file {as_file(texts[0])}. A line is a path from the list's folder "
                "or a name in wavs/, and then perhaps | and a transcript. Correct the line, or remove it."
            )
        files.append(file)
    unique = list(dict.fromkeys(files))
    if len(unique) < len(files):
        say(f"Skipping {len(files) - len(unique):,} lines of {path} that repeat an earlier one.")
    roots = [root for root in (wavs, path.parent) if root and all(file.is_relative_to(root) for file in unique)]
    root = roots[0] if roots else Path(os.path.commonpath([file.parent for file in unique]))
    return root, [file.relative_to(root).as_posix() for file in unique]
