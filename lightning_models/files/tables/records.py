"""Tables whose cells have types: JSON lines, Parquet, and rows in memory."""

import itertools
import json
import math
import os
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lightning_models.core.extras import require
from lightning_models.errors import InputError
from lightning_models.files.broken import report_broken
from lightning_models.files.kinds import kind_of, text_kind
from lightning_models.files.tables.base import HEAD_ROWS, Layout, Row, Table, TableOptions, is_filled
from lightning_models.files.text import opened, read_lines

_Record = Mapping[Any, Any]
"""By name or, for a row that is a sequence, by place."""
_Address = tuple[Any, ...]
_BATCH, _DEEPEST = 256, 2
_MEDIA_KEYS = {"bytes", "path", "array", "sampling_rate"}  # Hugging Face keeps a recording or an image in such a dict.


def _is_group(value: Any) -> bool:
    return isinstance(value, Mapping) and not value.keys() <= _MEDIA_KEYS


def _addresses(record: _Record, above: _Address = ()) -> Iterator[_Address]:
    for key, value in record.items():
        is_opened = _is_group(value) and len(above) < _DEEPEST
        yield from _addresses(value, (*above, key)) if is_opened else [(*above, key)]


def _cell(record: _Record, address: _Address) -> Any:
    value: Any = record
    for key in address:
        value = value.get(key) if isinstance(value, dict | Mapping) else None
    if isinstance(value, str):
        return value
    is_missing = value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"
    return "" if is_missing else os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_record(row: Any) -> _Record:
    if isinstance(row, dict | Mapping):
        return row
    if hasattr(row, "_asdict"):
        return dict(row._asdict())
    is_samples = isinstance(row, list) and bool(row) and isinstance(row[0], float)
    has_cells = isinstance(row, tuple | list) or (isinstance(row, np.ndarray) and row.dtype.kind in "OU")
    return dict(enumerate(row)) if has_cells and not is_samples else {0: row}


class Records(Table):
    """A column inside another is named with a dot, as in `translation.en`."""

    @abstractmethod
    def _records(self, wanted: Collection[Any] | None = None) -> Iterator[_Record]:
        """They may lack the columns that are not `wanted`."""

    @cached_property
    def _head(self) -> list[_Record]:
        return list(itertools.islice(self._records(), HEAD_ROWS))

    @cached_property
    def _columns(self) -> list[_Address]:
        found = dict.fromkeys(address for record in self._head for address in _addresses(record))
        groups = {address[:depth] for address in found for depth in range(1, len(address))}
        return [address for address in found if address not in groups]  # A group may be null in some rows.

    @cached_property
    def keys(self) -> list[str] | None:  # type: ignore[override]
        is_named = any(isinstance(address[0], str) for address in self._columns)
        return [".".join(map(str, address)) for address in self._columns] if is_named else None

    @cached_property
    def heads(self) -> Mapping[str, Sequence[Row]]:
        rows = ((n, [_cell(record, address) for address in self._columns]) for n, record in enumerate(self._head, 1))
        return {"": [row for row in rows if any(map(is_filled, row[1]))]}

    def rows(self, layout: Layout, roles: Sequence[str]) -> Iterator[Row]:
        addresses, start = [self._columns[layout.columns[role]] for role in roles], max(layout.headings, default=0)
        records = enumerate(self._records({address[0] for address in addresses}), 1)
        for number, record in itertools.islice(records, start, None):
            if self.keys is None and layout.allowed and len(record) > max(layout.allowed) + 1:
                self.report(number, f"expected {' and '.join(roles)}, but found {len(record)} values.")
                yield number, ()
            else:
                cells = [_cell(record, address) for address in addresses]
                yield number, cells if any(map(is_filled, cells)) else ()


class _Shards(Records):
    def __init__(self, files: Sequence[Path], options: TableOptions) -> None:
        self.files, self.options = files, options
        self.name = str(files[0]) + f" with the {len(files) - 1} files after it" * (len(files) > 1)


class JsonLines(_Shards):
    unit = "line"

    def _records(self, wanted: Collection[Any] | None = None) -> Iterator[_Record]:
        for path in self.files:
            with opened(path) as stream:
                if kind := text_kind(stream.read(500).decode("utf-8-sig", "replace")):
                    raise InputError(f"{path} is {kind}, and not JSON lines. Write one object on each line.")
            for number, line in enumerate(read_lines(path, self.options.encoding, are_items=True), 1):
                try:
                    value = json.loads(line) if line.strip() else {}
                    if "\\ud" in line or "\\uD" in line:  # Half of an escaped emoji is no text.
                        json.dumps(value, ensure_ascii=False).encode()
                    yield _as_record(value)
                except (ValueError, RecursionError) as error:
                    report_broken((str(path), number), f"{path}, line {number}: this is not JSON ({error}). Mend it.")
                    yield {}


class Parquet(_Shards):
    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        arrow, parquet = (require(module, "parquet", path) for module in ("pyarrow", "pyarrow.parquet"))
        with ExitStack() as stack:
            # The ending `.gz` may also tell how the columns are packed.
            if path.is_file() and kind_of(path) == "a Parquet file":
                stream: Any = stack.enter_context(path.open("rb"))
            else:
                stream = stack.enter_context(tempfile.TemporaryFile())  # The index is at the end.
                shutil.copyfileobj(stack.enter_context(opened(path)), stream)
            try:
                yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
                kind = kind_of(path)
                problem = f"{kind}, and not Parquet" if kind not in (None, "a Parquet file") else "damaged or cut short"
                raise InputError(f"{path} is {problem}. Download or write it again.") from error

    def _records(self, wanted: Collection[Any] | None = None) -> Iterator[_Record]:
        for path in self.files:
            with self._opened(path) as file:
                if missing := {*(wanted or ())} - {*file.schema_arrow.names}:
                    raise InputError(f"{path} lacks the column {min(missing)}, which {self.files[0].name} has. Add it.")
                for batch in file.iter_batches(_BATCH, columns=wanted and list(wanted), use_threads=False):
                    yield from batch.to_pylist()

    def class_names(self, column: int) -> Sequence[str] | None:
        with self._opened(self.files[0]) as file, suppress(LookupError, TypeError, ValueError):
            features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            return [str(name) for name in features[self._columns[column][0]]["names"]]
        return None


class RowsInMemory(Records):
    """A DataFrame, a Hugging Face `Dataset`, a dict of columns, or any sequence of rows."""

    def __init__(self, data: Any, name: str, options: TableOptions) -> None:
        is_columns = isinstance(data, Mapping) and not any(hasattr(one, "features") for one in data.values())
        if is_columns and len({len(one) if isinstance(one, Sized) else None for one in data.values()} - {None}) == 1:
            data = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
        if isinstance(data, str | bytes | os.PathLike | Mapping) or not isinstance(data, Iterable | Sized):
            raise InputError(
                f"{name} takes a DataFrame, one split's Dataset, columns of one length or a sequence of rows, and not "
                f"this {type(data).__name__}. A file is given as {name.partition('_')[0]}_path."
            )
        self._data: Any = data
        self.name, self.options = name, options

    def _records(self, wanted: Collection[Any] | None = None) -> Iterator[_Record]:
        data = self._data
        if hasattr(data, "itertuples"):  # pandas
            names = list(data.columns)
            return (dict(zip(names, row, strict=True)) for row in data.itertuples(index=False, name=None))
        if hasattr(data, "iter_rows"):  # Polars
            return map(_as_record, data.iter_rows(named=True))
        # As Arrow, a Dataset gives its files' bytes, and needs no decoder. A transform of the user's must run, though.
        if hasattr(data, "with_format") and getattr(data, "format", {}).get("type") != "custom":
            return (row for batch in data.with_format("arrow").iter(_BATCH) for row in batch.to_pylist())
        if hasattr(data, "to_batches"):  # Arrow
            return (row for batch in data.to_batches(_BATCH) for row in batch.to_pylist())
        return map(_as_record, data if isinstance(data, Iterable) else map(data.__getitem__, range(len(data))))

    def class_names(self, column: int) -> Sequence[str] | None:
        features = getattr(self._data, "features", None)
        feature = features.get(self._columns[column][0]) if isinstance(features, Mapping) else None
        return getattr(feature, "names", None)

    def place(self, number: int) -> str:
        return f"{self.name}[{number - 1}]"
