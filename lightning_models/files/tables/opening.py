"""Telling a table's format by its name, and finding a split's tables in a folder."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from lightning_models.errors import InputError
from lightning_models.files.listing import is_visible
from lightning_models.files.tables.base import NO_OPTIONS, Table, TableOptions
from lightning_models.files.tables.delimited import Delimited
from lightning_models.files.tables.records import JsonLines, Parquet
from lightning_models.files.text import plain_name

_JSON_SUFFIXES, _PARQUET_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
TABLE_SUFFIXES = (".tsv", ".csv", *_PARQUET_SUFFIXES, *_JSON_SUFFIXES)
"""In the order of preference, where a folder has one split in several formats."""
_SHARD = re.compile(r"[-_.]\d+(-of-\d+(-[0-9a-f]+)?)?$")


def is_table(path: Path) -> bool:
    return plain_name(path).endswith(TABLE_SUFFIXES) and not path.is_dir()


def open_table(files: Path | Sequence[Path], options: TableOptions = NO_OPTIONS, has_comments: bool = False) -> Table:
    """Several `files` are shards of Parquet or JSON lines. A file with another ending is delimited text."""
    files = [files] if isinstance(files, Path) else files
    if plain_name(files[0]).endswith(_PARQUET_SUFFIXES):
        return Parquet(files, options)
    if plain_name(files[0]).endswith(_JSON_SUFFIXES):
        return JsonLines(files, options)
    return Delimited.of_file(files[0], options, has_comments)


def without_shard(stem: str) -> str:
    """`train` for `train-00000-of-00002` and `train_000017`."""
    return _SHARD.sub("", stem)


def find_tables(folder: Path, names: Collection[str], suffixes: Sequence[str] = TABLE_SUFFIXES) -> list[Path]:
    """The file in `folder` that has one of these `names`, or its shards, which the Hub keeps in `data`."""
    places = [place for place in (folder, folder / "data") if place.is_dir()]
    listings = [sorted(x for x in place.iterdir() if _is_named(x, suffixes)) for place in places]
    for name, suffix in ((name.lower(), suffix) for name in names for suffix in suffixes):
        if whole := [path for files in listings[:1] for path in files if plain_name(path) == name + suffix]:
            return [min(whole, key=lambda path: len(path.name))]  # A plain file is preferred to its gzip.
        for files in listings if suffix in (*_PARQUET_SUFFIXES, *_JSON_SUFFIXES, ".tar") else ():
            own = (path for path in files if plain_name(path).endswith(suffix))
            if shards := [path for path in own if without_shard(plain_name(path).removesuffix(suffix)) == name]:
                if (count := re.search(r"-of-(\d+)", shards[0].name)) and int(count[1]) != len(shards):
                    raise InputError(
                        f"{shards[0]} is one of {int(count[1])} shards, but its folder has {len(shards)}. "
                        "Fetch them all, or give one file's path."
                    )
                return shards
    return []


def _is_named(path: Path, suffixes: Sequence[str]) -> bool:
    return is_visible(path.name) and plain_name(path).endswith(tuple(suffixes))
