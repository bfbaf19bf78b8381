"""Finding a split's files."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_models.core.reporting import first_few
from lightning_models.datamodules.transformer.binary import BinaryCorpus
from lightning_models.datamodules.transformer.corpora import Corpus, OneFile, Place, TwoFiles
from lightning_models.datamodules.transformer.indexed import IndexedFile
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_NAMES, subfolders
from lightning_models.files.tables import find_tables, without_shard
from lightning_models.files.text import plain_name
from lightning_models.transformer.parallel.opening import PARALLEL_SUFFIXES
from lightning_models.transformer.parallel.pairs import Languages

AnyCorpus = Corpus | BinaryCorpus
_NAMES_LANGUAGES = re.compile(r"\.([^.]+)-([^.]+)\.(?:\1|\2)(?:\.idx)?$")


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in (folder.iterdir() if folder.is_dir() else ()) if not path.name.startswith("."))


def visible_files(folder: Path) -> list[Path]:
    return [path for path in _visible(folder) if not path.is_dir()]


def has_dictionaries(folder: Path) -> bool:
    return any(folder.glob("dict.*txt"))


def _find_file(folder: Path, name: str) -> Path | None:
    """The file `name` in any letter case. A plain file is preferred to its gzip."""
    matches = [path for path in visible_files(folder) if plain_name(path) == name.lower()]
    return min(matches, key=lambda path: (len(path.name), path.name != name), default=None)


def _is_fairseqs(folder: Path, name: str) -> bool:
    """OPUS names its raw text as fairseq does its subwords, but after the corpus and not after a split."""
    starts = tuple(itertools.chain(*SPLIT_NAMES.values()))
    return name.lower().startswith(starts) or name.endswith(".idx") or has_dictionaries(folder)


def languages_in(folder: Path) -> Languages | None:
    """The pair in fairseq's file names, if they agree."""
    matches = (_NAMES_LANGUAGES.search(path.name) for path in visible_files(folder) if _is_fairseqs(folder, path.name))
    pairs = {(match[1], match[2]) for match in matches if match}
    return pairs.pop() if len(pairs) == 1 else None


def _paired_stems(name: str, languages: Languages) -> list[str]:
    """fairseq's names, under which one direction's files serve the other too."""
    return [f"{name}.{one}-{other}" for one, other in (languages, languages[::-1])]


def _binary_shard(folder: Path, name: str, languages: Languages) -> tuple[IndexedFile, IndexedFile] | None:
    for stem in _paired_stems(name, languages):
        names = [f"{stem}.{language}.{ending}" for language in languages for ending in ("idx", "bin")]
        paths = [path for file in names if (path := _find_file(folder, file))]
        if len(paths) == len(names):
            return IndexedFile(*paths[:2]), IndexedFile(*paths[2:])
        missing = [file for file in names if not _find_file(folder, file)]
        if paths and (name, missing) != ("test", names[2:]):
            raise InputError(f"{paths[0]} has no partner {missing[0]}. Add it, or run the preprocessing again.")
    return None


def _find_binary(folder: Path, name: str, languages: Languages, sharded: bool) -> BinaryCorpus | None:
    shards = []
    for suffix in itertools.chain([""], itertools.count(1) if sharded else ()):
        if (shard := _binary_shard(folder, f"{name}{suffix}", languages)) is None:
            break
        shards.append(shard)
    return BinaryCorpus(shards, Place(folder, name)) if shards else None


def _find_binary_below(folder: Path, name: str, languages: Languages, sharded: bool) -> BinaryCorpus | None:
    """Dictionaries may lie above the ids that they serve."""
    places = subfolders(folder) if has_dictionaries(folder) else []
    found = [corpus for place in places if (corpus := _find_binary(place, name, languages, sharded))]
    for other in found[1:]:
        if not np.array_equal(other.sources.lengths, found[0].sources.lengths):
            folders = f"{found[0].place.folder} and {other.place.folder}"
            raise InputError(f"{folders} have different splits named {name}. Give one of them as --data.data_dir.")
    return found[0] if found else None


def _two_files(folder: Path, stem: str, languages: Languages, split: str) -> TwoFiles | None:
    source, target = (_find_file(folder, f"{stem}.{language}") for language in languages)
    return TwoFiles(source, target, Place(folder, split)) if source and target else None


def _find_text(folder: Path, name: str, languages: Languages) -> Corpus | None:
    if corpus := _two_files(folder, name, languages, name):
        return corpus
    for stem in _paired_stems(name, languages):
        if corpus := _two_files(folder, stem, languages, name):
            corpus.pre_split = _is_fairseqs(folder, name)
            return corpus
    if files := find_tables(folder, [name], PARALLEL_SUFFIXES):
        return OneFile(files, languages)
    source, target = (_find_file(folder, f"{name}.{language}") for language in languages)
    if target or (source and name != "test"):  # Test sets often come without their references.
        raise InputError(
            f"{source or target} has no partner {name}.{languages[1] if source else languages[0]}. "
            f"Add it, or set --data.source_lang and --data.target_lang. {describe_folder(folder)}"
        )
    return None


def find_split(folder: Path, names: Sequence[str], languages: Languages, sharded: bool = False) -> AnyCorpus | None:
    """The first of `names` that `folder` has in any form. If `sharded`, `train1`, `train2` and so on join `train`."""
    for name in names:
        corpus = (
            _find_binary(folder, name, languages, sharded)
            or _find_text(folder, name, languages)
            or _find_binary_below(folder, name, languages, sharded)
            or _two_files(folder, f"{name}.raw", languages, name)
        )
        if corpus is not None:
            return corpus
    return None


def only_corpus(folder: Path, languages: Languages, other_splits: Sequence[str]) -> Corpus | None:
    """The folder's corpus, if it has just one besides those of `other_splits`. JSON or XML may be mere settings."""
    names, taken = [*map(plain_name, visible_files(folder))], {name.lower() for name in other_splits}
    own = [name for name in names if without_shard(name.partition(".")[0]) not in taken]
    stems = {name.rpartition(".")[0] for name in own if name.endswith(f".{languages[0].lower()}")}
    found: list[Corpus] = [corpus for stem in stems if (corpus := _two_files(folder, stem, languages, stem))]
    files = {name for name in own if name.endswith(PARALLEL_SUFFIXES) and not name.endswith((".json", ".xml"))}
    files = {name for name in files if name.endswith(".tsv")} or (set() if found else files)
    found = [OneFile([path], languages) for name in files if (path := _find_file(folder, name))] or found
    return found[0] if len(found) == 1 else None


def open_path(path: Path, languages: Languages, sharded: bool = False) -> AnyCorpus:
    """A file of pairs, or a split given by the common start of its files' paths or by one of them."""
    name = plain_name(path)
    stem, _, ending = name.rpartition(".")
    corpus: AnyCorpus | None
    if not path.is_file():
        corpus = find_split(path.parent, [path.name], languages, sharded)
    elif match := _NAMES_LANGUAGES.search(re.sub(r"\.bin$", ".idx", name)):
        corpus = find_split(path.parent, [name[: match.start()]], languages, sharded)
    elif ending in (languages[0].lower(), languages[1].lower()):
        corpus = _find_text(path.parent, stem, languages)
    else:
        corpus = OneFile([path], languages)
    if corpus is None:
        raise InputError(
            f"There is no file {path}, and no pair {path.name}.{languages[0]} and {path.name}.{languages[1]}, as text "
            f"or in binary. Check the path and the languages. {describe_folder(path.parent)}"
        )
    return corpus


def describe_folder(folder: Path) -> str:
    names = [path.name + "/" * path.is_dir() for path in _visible(folder)]
    return f"{folder} holds: {first_few(names, 12)}." if names else f"{folder} holds no files."
