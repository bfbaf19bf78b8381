"""Lists of recordings."""

import os
from pathlib import Path

from lightning_models.errors import InputError
from lightning_models.reporting import say
from lightning_models.storage.listing import find_files, find_named, without_suffix
from lightning_models.storage.lists import as_path_text, entries_of


def read_list(path: Path, suffixes: tuple[str, ...]) -> tuple[Path, list[str]]:
    """Each line is a path from the list's folder, or the name of a clip in `wavs/` there. `|` starts a transcript."""
    path = Path(os.path.normpath(path))
    wavs, clips = find_named(path.parent, ["wavs"]), None
    files = []
    for number, line in entries_of(path):
        text = as_path_text(line.partition("|")[0])
        file = Path(os.path.normpath(path.parent / os.path.expanduser(text)))  # noqa: PTH111 (Path's can raise.)
        if wavs is not None and not os.path.isfile(file):  # noqa: PTH113
            clips = clips or {without_suffix(name): name for name in find_files(wavs, suffixes)}
            if name := clips.get(text) or clips.get(without_suffix(text)):
                file = wavs / name
        if not os.path.isfile(file):  # noqa: PTH113
            raise InputError(
                f"{path}, line {number}: there is no file {file}. A line is a path from the list's folder or a name in "
                "wavs/, and then perhaps | and a transcript. Correct the line, or remove it."
            )
        files.append(file)
    unique = list(dict.fromkeys(files))
    if len(unique) < len(files):
        say(f"Skipping {len(files) - len(unique):,} lines of {path} that repeat an earlier one.")
    roots = [root for root in (wavs, path.parent) if root and all(file.is_relative_to(root) for file in unique)]
    root = roots[0] if roots else Path(os.path.commonpath([file.parent for file in unique]))
    return root, [file.relative_to(root).as_posix() for file in unique]
