"""Reading pairs from one file, of any format that holds both languages."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from lightning_models.files.tables import TABLE_SUFFIXES, TableOptions, open_table
from lightning_models.files.text import plain_name
from lightning_models.transformer.parallel.catalogues import CATALOGUE_SUFFIXES, read_catalogue
from lightning_models.transformer.parallel.lines import read_zip
from lightning_models.transformer.parallel.memories import MEMORY_SUFFIXES, read_memory
from lightning_models.transformer.parallel.pairs import Languages, NumberedPair, Rereadable
from lightning_models.transformer.parallel.tables import PairTable

PARALLEL_SUFFIXES = (*TABLE_SUFFIXES, *MEMORY_SUFFIXES, *CATALOGUE_SUFFIXES, ".zip")


def open_pairs(
    files: Sequence[Path],
    languages: Languages,
    options: TableOptions,
    *,
    is_reversed: bool = False,
    has_comments: bool = False,
) -> Iterable[NumberedPair]:
    """They can be read any number of times. `is_reversed` swaps the sides of a file that names no language."""
    path, name = files[0], plain_name(files[0])
    if name.endswith(MEMORY_SUFFIXES):
        return Rereadable(partial(read_memory, path, languages, is_reversed))
    if name.endswith(CATALOGUE_SUFFIXES):
        return list(read_catalogue(path, languages, is_reversed, options.encoding))
    if name.endswith(".zip"):
        return Rereadable(partial(read_zip, path, languages, options.encoding))
    return PairTable(open_table(files, options, has_comments), languages, is_reversed)
