"""Finding a split's files."""

from collections.abc import Sequence
from pathlib import Path

from lightning_models.datamodules.transformer.corpora import Corpus, TabSeparated, TwoFiles
from lightning_models.errors import InputError
from lightning_models.reporting import first_few

Languages = tuple[str, str]


def visible_files(folder: Path) -> list[Path]:
    files = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in files if not path.name.startswith(".") and not path.is_dir())


def _plain_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _find_file(folder: Path, name: str) -> Path | None:
    """The file `name` in any letter case. A plain file is preferred to its gzip."""
    matches = [path for path in visible_files(folder) if _plain_name(path) == name.lower()]
    return min(matches, key=lambda path: (len(path.name), path.name != name), default=None)


def find_split(folder: Path, names: Sequence[str], languages: Languages) -> Corpus | None:
    """The first of `names` that `folder` has, as `<name>.<language>` twice or as `<name>.tsv`."""
    for name in names:
        source, target, table = (_find_file(folder, f"{name}.{ending}") for ending in (*languages, "tsv"))
        if source and target:
            return TwoFiles(source, target)
        if table:
            return TabSeparated(table, languages)
        if target or (source and name != "test"):  # Test sets often come without their references.
            raise InputError(
                f"{source or target} has no partner {name}.{languages[1] if source else languages[0]}. "
                f"Add it, or set --data.source_lang and --data.target_lang. {describe_folder(folder)}"
            )
    return None


def only_table(folder: Path, languages: Languages, other_splits: Sequence[str]) -> Corpus | None:
    """The folder's tab-separated file, if it has just one besides those of `other_splits`."""
    taken = {f"{name.lower()}.tsv" for name in other_splits}
    tables = [p for p in visible_files(folder) if _plain_name(p).endswith(".tsv") and _plain_name(p) not in taken]
    return TabSeparated(tables[0], languages) if len(tables) == 1 else None


def open_path(path: Path, languages: Languages) -> Corpus:
    """A tab-separated file, or two files given by their common start or by either of them."""
    stem, _, ending = _plain_name(path).rpartition(".")
    is_one_side = path.is_file() and ending in (languages[0].lower(), languages[1].lower())
    if path.is_file() and not is_one_side:
        return TabSeparated(path, languages)
    if corpus := find_split(path.parent, [stem if is_one_side else path.name], languages):
        return corpus
    raise InputError(
        f"There is no file {path}, and no pair {path.name}.{languages[0]} and {path.name}.{languages[1]}. "
        f"Check the path and the languages. {describe_folder(path.parent)}"
    )


def describe_folder(folder: Path) -> str:
    names = [path.name for path in visible_files(folder)]
    return f"{folder} holds: {first_few(names, 12)}." if names else f"{folder} holds no files."
