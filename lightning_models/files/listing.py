"""Finding files under a folder."""

import itertools
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from lightning_models.core.reporting import first_few, say
from lightning_models.errors import InputError

SPLIT_NAMES = {"train": ["train"], "val": ["val", "valid", "validation", "dev"], "test": ["test"]}
SPLIT_KINDS = {"train": "training", "val": "validation", "test": "test"}
RUN_MARK = ".lightning-models-run"
"""An empty file beside the samples of a run."""
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")
_RUN_FILES = ("config.yaml", "hparams.yaml", "metrics.csv", "summary.json", ".lock", RUN_MARK)
_RUN_FOLDERS = ("checkpoints", "samples", "predictions", "tensorboard")
_ENOUGH_ENTRIES = 64


def without_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def composed(name: str) -> str:
    """macOS spells an accent in a file's name as a character of its own, and most programs do not."""
    return unicodedata.normalize("NFC", name)


def as_path_text(text: str) -> str:
    """A path as people paste it: perhaps in quotes, with backslashes, or from `./`."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    return text.replace("\\", "/").removeprefix("./")


class FileFinder:
    """Finds files however their accents are composed. It lists a folder at most once."""

    def __init__(self) -> None:
        self._spellings: dict[str, dict[str, str]] = {}

    def __call__(self, path: str) -> str | None:
        found = path if os.path.isfile(path) or path.isascii() else self._respelt(path)  # noqa: PTH113
        return found if os.path.isfile(found) else None  # noqa: PTH113 (Path takes five times as long, and can raise.)

    def _respelt(self, path: str) -> str:
        folder, name = os.path.split(path)
        if path.isascii() or not name or os.path.exists(path):  # noqa: PTH110
            return path
        if (folder := self._respelt(folder)) not in self._spellings:
            names = os.listdir(folder) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208
            self._spellings[folder] = {composed(one): one for one in names}
        return os.path.join(folder, self._spellings[folder].get(composed(name), name))  # noqa: PTH118


def _is_run(has: Callable[[str], bool]) -> bool:
    """Whether a folder that `has` some entries is one that `fit`, `validate` or `test` has written.

    Data sets have `samples` too, beside a `config.yaml`. So without checkpoints or events, it takes
    our mark.
    """
    if has("checkpoints") or has("tensorboard"):
        return any(map(has, _RUN_FILES))
    return (has("samples") or has("predictions")) and has(RUN_MARK)


def written_by_runs(names: Iterable[str]) -> tuple[str, ...]:
    """Among the paths of an archive's files, the folders that runs have written, each with its last slash."""
    entries = defaultdict[str, set[str]](set)
    for parts in (name.split("/") for name in names):
        for depth, part in enumerate(parts):
            if part in (*_RUN_FILES, *_RUN_FOLDERS):
                entries["/".join([*parts[:depth], ""])].add(part)
    runs = (folder for folder, own in entries.items() if _is_run(own.__contains__))
    return tuple(f"{folder}{name}/" for folder in runs for name in _RUN_FOLDERS)


def _holds_runs(folder: str, depth: int = 3) -> bool:
    """Whether it is a run folder, or has some and no other folders."""
    if _is_run(lambda name: os.access(f"{folder}/{name}", os.F_OK)):
        return True
    with os.scandir(folder) as scan:
        inner = [x.path for x in itertools.islice(scan, _ENOUGH_ENTRIES) if is_visible(x.name) and x.is_dir()]
    return bool(depth and inner) and all(_holds_runs(path, depth - 1) for path in inner)


def _entries(folder: str | Path) -> tuple[list[os.DirEntry[str]], bool]:
    """The visible ones, without what a run in this folder has written, and whether there is such a run."""
    with os.scandir(folder) as scan:
        entries = {entry.name: entry for entry in scan}
    is_run = _is_run(entries.__contains__)
    return [x for name, x in entries.items() if is_visible(name) and not (is_run and name in _RUN_FOLDERS)], is_run


def subfolders(folder: Path) -> list[Path]:
    """Those that may hold data."""
    paths = (entry.path for entry in _entries(folder)[0] if entry.is_dir())
    return sorted(Path(path) for path in paths if not (os.access(path, os.R_OK) and _holds_runs(path)))


def _walk(folder: str, prefix: str, above: tuple[str, ...], skipped: Collection[str]) -> Iterator[str]:
    entries, is_run = _entries(folder)
    if is_run and prefix:
        return
    for entry in entries:
        if not entry.is_dir():
            yield prefix + entry.name
            continue
        real = os.path.realpath(entry.path) if entry.is_symlink() else f"{above[-1]}/{entry.name}"
        if real not in above and real not in skipped:  # A link may lead back up.
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real), skipped)


def find_files(
    folder: Path, suffixes: tuple[str, ...], *, skip: Collection[Path] = (), is_quiet: bool = False
) -> list[str]:
    """The relative names of the files at any depth that end in `suffixes`, in an order that their endings do not sway.

    Hidden files, run folders and the folders `skip` are passed over. Other files are counted and reported.
    """
    names, others = [], Counter[str]()
    for name in _walk(str(folder), "", (os.path.realpath(folder),), {os.path.realpath(path) for path in skip}):
        if name.lower().endswith(suffixes):
            names.append(name)
        else:
            others[name[len(without_suffix(name)) :] or "no ending"] += 1
    if others and not is_quiet:
        kinds = "file of another kind" if others.total() == 1 else "files of other kinds"
        say(f"Passing over {others.total():,} {kinds} in {folder} ({first_few(sorted(others), 5)}).")
    return sorted(names, key=lambda name: (without_suffix(name), name))


def find_named(folder: Path, names: Collection[str]) -> Path | None:
    """The entry of `folder` that has one of the lower-case `names`, in any case."""
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names) if folder.is_dir() else []
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}. Remove one, or give its path.")
    return found[0] if found else None
