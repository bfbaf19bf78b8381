"""Images in a zip or a tar, which is read once from start to end and never unpacked."""

import io
import json
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from lightning_models.datamodules.readers.images.classes import LABEL_SUFFIX, LABELS_FILE, SHEET, classes_of
from lightning_models.datamodules.readers.images.decoding import FACTS, IMAGE_SUFFIXES, Square, image_size
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.readers.images.streams import write_images
from lightning_models.datamodules.readers.survey import cached_with_broken, stamp
from lightning_models.errors import InputError
from lightning_models.files.cache import digest
from lightning_models.files.listing import SPLIT_NAMES, is_visible, without_suffix, written_by_runs

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LARGEST_MEMBER = 1 << 30
_CONTENTS = "contents.json"
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, KeyError, OSError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")  # Not all programs mark their names as UTF-8.
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _members(path: Path) -> Iterator[tuple[str, Callable[[], IO[bytes] | None]]]:
    if path.suffix.lower() == ".zip":
        with _open_zip(path) as zipped:
            yield from ((one.filename, partial(zipped.open, one)) for one in zipped.infolist() if not one.is_dir())
    else:
        with tarfile.open(path) as tar:
            yield from ((one.name, partial(tar.extractfile, one)) for one in tar if not one.isdir())


def _is_labels(name: str) -> bool:
    return posixpath.basename(name) == LABELS_FILE or name.endswith(LABEL_SUFFIX)


def _files(path: Path, seen: list[str] | None = None) -> Iterator[tuple[str, bytes]]:
    """The visible images and label files, in the archive's order. `seen` gets the name of every file."""
    try:
        for stored, opened in _members(path):
            name = posixpath.normpath(stored.replace("\\", "/")).lstrip("/")
            if seen is not None:
                seen.append(name)
            is_wanted = name.lower().endswith(IMAGE_SUFFIXES) or _is_labels(name)
            if is_wanted and all(map(is_visible, name.split("/"))) and (stream := opened()) is not None:
                with stream:
                    if len(contents := stream.read(_LARGEST_MEMBER + 1)) > _LARGEST_MEMBER:
                        raise InputError(f"{path / name} has over {_LARGEST_MEMBER >> 30} GB. Remove it.")
                yield name, contents
    except InputError:
        raise
    except RuntimeError as error:  # A password, or a rare compression.
        raise InputError(f"{path} cannot be read ({error}). Unpack it, and give the folder.") from None
    except _DAMAGE as error:
        if getattr(error, "errno", None):  # The disk's trouble, and not the file's.
            raise
        raise InputError(f"{path} is damaged, cut short or no archive. Download or pack it again.") from None


def image_files(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The images' names and contents, without a prediction's sheet."""
    return (
        (name, io.BytesIO(x)) for name, x in _files(path) if not _is_labels(name) and posixpath.basename(name) != SHEET
    )


def first_side(path: Path) -> int | None:
    return next((min(image_size(path / name, stream)) for name, stream in image_files(path)), None)


def _decode(path: Path, square: Square, folder: Path) -> None:
    names, texts = list[str](), dict[str, str]()

    def images() -> Iterator[tuple[str, Path, bytes]]:
        for name, contents in _files(path, names):
            if _is_labels(name):
                texts[name] = contents.decode("latin-1")
            else:
                yield name, path / name, contents

    facts = write_images(folder, images(), square, path.name)
    (folder / _CONTENTS).write_text(json.dumps({"facts": facts, "texts": texts, "of_runs": written_by_runs(names)}))


def _tops(names: Sequence[str], prefix: str) -> dict[str, int]:
    """The folders under `prefix`, and the empty name for its own files, each with the depth of its deepest file."""
    depths: dict[str, int] = {}
    for rest in (name.removeprefix(prefix) for name in names if name.startswith(prefix)):
        top = rest.partition("/")[0] if "/" in rest else ""
        depths[top] = max(depths.get(top, 0), rest.count("/"))
    return depths


def _split_folders(names: Sequence[str], texts: Collection[str]) -> dict[str, str]:
    """The prefix of each split's files, by the rules for a folder. One folder round the whole is looked through."""
    kinds, root = {name: split for split, spellings in SPLIT_NAMES.items() for name in spellings}, ""
    while len(tops := _tops(names, root)) == 1 and root + LABELS_FILE not in texts:
        ((top, depth),) = tops.items()
        if not top or top.lower() in kinds or (root and depth < 2 and f"{root}{top}/{LABELS_FILE}" not in texts):
            break
        root += f"{top}/"
    is_among_classes = any(top.lower() not in kinds for top in tops if top)
    found = {top: kinds[top.lower()] for top, depth in tops.items() if top.lower() in kinds}
    return {"train": root} | {x: f"{root}{top}/" for top, x in found.items() if tops[top] > 1 or not is_among_classes}


def read_archive(
    path: Path, split: str, square: Square, cache: Path, known: Sequence[str] | None, *, or_all: bool = False
) -> ImageSet | None:
    """The images of a `split`, or None. With `or_all`, an archive without that split gives its training images."""
    entry = cached_with_broken(
        cache / digest(_CONTENTS, stamp(path.parent, [path.name]), *square), partial(_decode, path, square)
    )
    contents = json.loads((entry / _CONTENTS).read_text())
    of_runs = tuple(contents["of_runs"])
    rows = {name: row for row, (name, _) in enumerate(contents["facts"])}  # Of two of one name, the later counts.
    rows = {name: row for name, row in rows.items() if not name.startswith(of_runs)}
    if known is None:
        rows, folders = {name: row for name, row in rows.items() if posixpath.basename(name) != SHEET}, {"train": ""}
    else:
        folders = _split_folders(list(rows), contents["texts"])
    if (prefix := folders.get(split, folders["train"] if or_all else None)) is None:
        return None
    others = tuple(other for other in folders.values() if other != prefix and other.startswith(prefix))
    files = [name.removeprefix(prefix) for name in rows if name.startswith(prefix) and not name.startswith(others)]
    if not files:
        return None
    files.sort(key=lambda name: (without_suffix(name), name))
    texts = {
        x.removeprefix(prefix): text.encode("latin-1") for x, text in contents["texts"].items() if x.startswith(prefix)
    }
    chosen, classes = np.array([rows[prefix + name] for name in files]), classes_of(path / prefix, files, texts, known)
    facts = np.array([tuple(facts) for _, facts in contents["facts"]], FACTS)[chosen]
    return ImageSet(path / prefix, square.side, [entry], *classes, rows=chosen, facts=facts)
