"""A table whose rows each name a recording or an image, or hold one."""

import hashlib
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_models.core.reporting import say
from lightning_models.core.settings import local_path
from lightning_models.datamodules.readers.survey import stamp
from lightning_models.errors import InputError
from lightning_models.files import tables
from lightning_models.files.cache import digest
from lightning_models.files.listing import FileFinder, as_path_text, composed, find_files, find_named, without_suffix
from lightning_models.files.tables import Layout, Role, Table, TableOptions
from lightning_models.files.tables.base import is_filled

_NAMED, _FOUND, _HELD = 1, 2, 3
_USUAL_FOLDERS = ("wavs", "clips", "audio", "images")
_SUFFIXES = tuple(suffix for suffix in tables.TABLE_SUFFIXES if suffix != ".json")  # That may hold anything.
PATH_NAMES = ("path", "file", "file_name", "file_path", "name", "id")


@dataclass(frozen=True)
class Media:
    role: str
    names: tuple[str, ...]
    """Of its column, the likeliest first."""
    suffixes: tuple[str, ...]


class Item(NamedTuple):
    number: int
    content: Any
    """A `Path` that exists, or what the cell holds."""
    name: str | None
    """That of the file which a held content was read from."""
    others: dict[str, Any]
    """By role. Those that the table lacks are not there."""


def _unwrapped(cell: Any) -> tuple[Any, str | None]:
    """Hugging Face keeps a file as its bytes and its path, of which either may be missing."""
    if not isinstance(cell, Mapping):
        return cell, None
    path = cell.get("path") or None
    return cell if cell.get("array") is not None else cell.get("bytes") or path or "", path


def _is_held(content: Any) -> bool:
    return not isinstance(content, str | numbers.Number)


def _update(checksum: Any, value: Any) -> None:
    if isinstance(value, Mapping | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            _update(checksum, part)
    elif isinstance(value, Path):
        checksum.update(stamp(value.parent, [value.name]).encode())
    elif isinstance(value, bytes | bytearray | memoryview):
        checksum.update(hashlib.sha256(value).digest())
    elif hasattr(value, "getpalette"):  # An image of Pillow's.
        _update(checksum, (value.mode, value.size, value.tobytes(), value.getpalette(), repr(value.info)))
    elif hasattr(value, "detach"):  # NumPy has no bfloat16.
        _update(checksum, (value.float() if value.is_floating_point() else value).detach().cpu().numpy())
    elif isinstance(value, np.ndarray) and value.dtype != object:
        _update(checksum, (value.dtype.str, value.shape, value.tobytes()))
    else:
        checksum.update(repr(value.tolist() if isinstance(value, np.ndarray) else value).encode() + b"\0")


class FileTable:
    """A path starts at the table's folder. A bare name, with any ending or none, is sought in `wavs` and its kin."""

    def __init__(self, table: Table, media: Media, others: Mapping[str, Role] | None = None) -> None:
        self.table, self.media, self._others, self._find = table, media, others or {}, FileFinder()
        self.folder = Path(os.path.normpath(table.folder.absolute()))
        own = [table.files[0].name.lower().partition(".")[0]] if table.files else []
        found = (find_named(self.folder, [name]) for name in (*_USUAL_FOLDERS, *own) if own)
        self.usual_folders = [folder for folder in found if folder is not None and folder.is_dir()]

    @cached_property
    def _by_name(self) -> dict[str, Path]:
        suffixes, folders = self.media.suffixes, self.usual_folders[::-1]
        names = ((folder, name) for folder in folders for name in find_files(folder, suffixes, is_quiet=True))
        found = {composed(name): folder / name for folder, name in names}
        return {without_suffix(name): path for name, path in found.items()} | found

    def _as_file(self, text: str) -> str:
        return os.path.normpath(self.folder / local_path(text))

    def _locate(self, text: str) -> Path | None:
        if file := self._find(self._as_file(text := as_path_text(text))):
            return Path(file)
        is_name = text.lower().endswith(self.media.suffixes)
        return self._by_name.get(composed(text)) or (
            self._by_name.get(composed(without_suffix(text))) if is_name else None
        )

    def _leading(self, text: str) -> Path | None:
        """A list that was typed or joined may part its further columns otherwise on some lines."""
        starts = (text.partition(separator)[0] for separator in "|\t;," if separator in text)
        return self._locate(text) or next(filter(None, map(self._locate, starts)), None)

    def _grade(self, cell: Any) -> int:
        if not isinstance(content := _unwrapped(cell)[0], str):
            return _HELD * _is_held(content)
        is_name = as_path_text(content).lower().endswith(self.media.suffixes)
        if (file := self._locate(content)) is None:
            return _NAMED * (is_name or self._leading(content) is not None)
        return _FOUND if is_name or file.name.lower().endswith(self.media.suffixes) or not file.suffix else _NAMED

    @cached_property
    def layout(self) -> Layout:
        """Without a header, a tuple's further cells fill the other roles in order, and so does a list's only one."""
        roles = {self.media.role: Role(tables.named(*self.media.names), self._grade), **self._others}
        layout = tables.find_columns(self.table, roles)
        filled = {n for _, cells in self._head(layout) for n, cell in enumerate(cells) if is_filled(cell)}
        spare, open_roles = sorted(filled - {*layout.columns.values()}), [x for x in roles if x not in layout.columns]
        if layout.header or self.media.role in open_roles or (self.table.files and len(spare) > 1):
            return layout
        return replace(layout, columns={**layout.columns, **dict(zip(open_roles, spare, strict=False))})

    def _head(self, layout: Layout) -> list[tables.Row]:
        return [row for row in self.table.heads[layout.separator] if row[0] not in layout.headings]

    @cached_property
    def _best_grade(self) -> int:
        column = self.layout.columns.get(self.media.role)
        rows = [] if column is None else self._head(self.layout)
        return max((self._grade(cell) for _, cells in rows for cell in cells[column:][:1]), default=0)

    @property
    def has_files(self) -> bool:
        """Whether it is such a table at all."""
        return self._best_grade >= _FOUND

    @property
    def holds_contents(self) -> bool:
        if self.table.files or self._best_grade in (0, _HELD):
            return self._best_grade == _HELD
        rows = self.table.rows(self.layout, [self.media.role])
        return any(_is_held(_unwrapped(cells[0])[0]) for _, cells in rows if cells)

    def lacks(self, role: str) -> InputError:
        return InputError(
            f"{self.table.name} does not show which column has the {role}. {tables.describe(self.table)} Head it "
            f"`{role}`, or name it by header or number, as in --data.columns '{{{role}: 2}}'."
        )

    def digest(self) -> str:
        """Changes with the table, for a cache of what it holds."""
        if self.table.files:
            return digest([stamp(x.parent, [x.name]) for x in self.table.files], dict(self.layout.columns))
        checksum = hashlib.sha256()
        for item in self:
            _update(checksum, item)
        return checksum.hexdigest()

    def __iter__(self) -> Iterator[Item]:
        """Missing files are reported. A class's number gives way to its name, if the table has that."""
        table, layout, role = self.table, self.layout, self.media.role
        if role not in layout.columns:
            if not any(table.heads.values()):
                return
            raise InputError(
                f"{table.name} names no file of {', '.join(self.media.suffixes)} that is in {self.folder}. "
                f"{tables.describe(table)} Give paths from that folder."
            )
        tables.say_headings(table, layout)
        others = [name for name in self._others if name in layout.columns]
        names = {name: table.class_names(layout.columns[name]) for name in others}
        for number, cells in table.rows(layout, [role, *others]):
            if not cells:
                continue
            content, name = _unwrapped(cells[0])
            if not _is_held(content) and (content := self._leading(text := str(content))) is None:
                problem = (
                    f"there is no file {self._as_file(as_path_text(text))}" if text.strip() else "it names no file"
                )
                table.report(number, f"{problem}. Correct the {table.unit}, or remove it.")
                continue
            yield Item(
                number, content, name, {x: _label(cell, names[x]) for x, cell in zip(others, cells[1:], strict=True)}
            )

    def distinct(self, rows: Sequence[tuple[int, Path, str]], label: str) -> dict[Path, str]:
        """Each file's `label`, given the rows' numbers, files and labels."""
        found: dict[Path, str] = {}
        for number, file, own in rows:
            if found.setdefault(file, own) != own:
                raise InputError(
                    f"{self.table.place(number)}: {file} has the {label} {own!r} here, and {found[file]!r} above. "
                    "Keep one."
                )
        if len(found) < len(rows):
            say(f"Skipping {len(rows) - len(found):,} rows of {self.table.name} that repeat an earlier one.")
        return found

    def from_root(self, files: Sequence[Path]) -> tuple[Path, list[str]]:
        """A folder above all `files`, and their names from it."""
        roots = [x for x in (*self.usual_folders, self.folder) if all(file.is_relative_to(x) for file in files)]
        root = (
            roots[0]
            if roots and self.table.files
            else Path(os.path.commonpath([x.parent for x in files] or [self.folder]))
        )
        return root, [file.relative_to(root).as_posix() for file in files]


def _label(cell: Any, names: Sequence[str] | None) -> str:
    """Empty for what is no name or number. pandas turns whole numbers into floats where one is missing."""
    value = cell.item() if getattr(cell, "ndim", None) == 0 else cell
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if names is not None and isinstance(value, int):
        return composed(names[value]) if 0 <= value < len(names) else ""
    return composed(str(value).strip()) if isinstance(value, str | numbers.Number) else ""


def find_table(folder: Path, names: Sequence[str], media: Media, options: TableOptions) -> list[Path]:
    """The files of the table in `folder` that has one of these `names`, if it lists or holds such `media`."""
    files = tables.find_tables(folder, names, _SUFFIXES)
    return files if files and FileTable(tables.open_table(files, options, has_comments=True), media).has_files else []
