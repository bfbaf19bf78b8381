"""One way to read any table: `open_table` gives its rows, and `find_columns` says which cells matter."""

from lightning_models.files.tables.base import NO_OPTIONS, Layout, Row, Table, TableOptions
from lightning_models.files.tables.columns import Role, describe, find_columns, named, say_headings
from lightning_models.files.tables.opening import TABLE_SUFFIXES, find_tables, is_table, open_table, without_shard
from lightning_models.files.tables.records import RowsInMemory

__all__ = [
    "NO_OPTIONS",
    "TABLE_SUFFIXES",
    "Layout",
    "Role",
    "Row",
    "RowsInMemory",
    "Table",
    "TableOptions",
    "describe",
    "find_columns",
    "find_tables",
    "is_table",
    "named",
    "open_table",
    "say_headings",
    "without_shard",
]
