"""The dictionaries and the tokenizer that lie beside a fairseq checkpoint or in its data folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning_models.core.reporting import say, warn
from lightning_models.core.settings import with_changes
from lightning_models.errors import InputError
from lightning_models.files.cache import file_digest
from lightning_models.files.text import read_lines
from lightning_models.transformer.text.tokenizers import (
    CONTINUES,
    Moses,
    bpe_symbols,
    read_bpe_codes,
    read_sentencepiece,
)
from lightning_models.transformer.text.vocabulary import SPECIAL_SYMBOLS, Vocabulary, has_whole_words, marks_word_starts

_SENTENCEPIECE_NAMES = ("sentencepiece.model", "sentencepiece.bpe.model", "spm.model")
_CODES_NAMES = ("bpe.codes", "bpecodes", "code", "codes")
_MIN_SHARED_PIECES = 0.5  # Below this share of the dictionary, a tokenizer is some other model's.
_OVERWRITE, _PADDING = "#fairseq:overwrite", "madeupword"


def read_dictionary(path: Path) -> list[str]:
    """The symbols of a `symbol count` file, in the order of their ids."""
    symbols = list(SPECIAL_SYMBOLS)
    seen = set(symbols)
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        entry = line.replace("\t", " ").rstrip()
        symbol, _, count = entry.removesuffix(_OVERWRITE).rstrip().rpartition(" ")
        if not (symbol := symbol.strip(" ")) or not count.removeprefix("-").isdigit():
            raise InputError(f"{path}, line {number}: expected a symbol, a space and a count. Restore the file.")
        if symbol in seen and not entry.endswith(_OVERWRITE):
            raise InputError(
                f"{path}, line {number}: {symbol[:100]!r} has an id already. Restore the file or, if that is meant, "
                f"end the line with ` {_OVERWRITE}`."
            )
        symbols.append(symbol)
        seen.add(symbol)
    return symbols


def _joint_dictionary(folder: Path) -> Path | None:
    """Where all of a folder's dictionaries are the same, the languages need not be known."""
    paths = sorted(folder.glob("dict.*txt"))
    if len(paths) == 1 and paths[0].name != "dict.txt":  # One language's, and the other's is missing.
        return None
    return paths[0] if len({file_digest(path) for path in paths}) == 1 else None


def find_dictionary(folders: Sequence[Path], language: str | None) -> Path | None:
    for folder in folders:
        own = folder / f"dict.{language}.txt"
        if path := own if own.is_file() else _joint_dictionary(folder):
            return path
    return None


def placeholder_symbols(count: int) -> list[str]:
    """For a model whose dictionary is missing."""
    return [*SPECIAL_SYMBOLS, *(f"<{index}>" for index in range(len(SPECIAL_SYMBOLS), count))]


def with_tokenizer(
    vocabulary: Vocabulary,
    folders: Sequence[Path],
    languages: Sequence[str] | None,
    given: Path | None = None,
    moses: bool | Mapping[str, Any] | None = None,
) -> Vocabulary:
    """Add the `given` tokenizer, or the first in `folders` that fits. Unless told, Moses serves all BPE."""
    symbols = [symbol for symbol in vocabulary.source_symbols[len(SPECIAL_SYMBOLS) :] if _PADDING not in symbol]
    is_sentencepiece = marks_word_starts(vocabulary.target_symbols)
    is_words = has_whole_words(vocabulary.source_symbols) and has_whole_words(vocabulary.target_symbols)
    if moses or (moses is None and (_shows_moses(symbols) if is_words else not is_sentencepiece)):
        both = [*symbols, *vocabulary.target_symbols[len(SPECIAL_SYMBOLS) :]]
        changes = moses if isinstance(moses, Mapping) else {}
        found = with_changes(Moses.behind(both, languages or ("en", "de")), changes)
        say(f"Text goes through Moses, with {', '.join(f'{name}={value}' for name, value in asdict(found).items())}.")
        vocabulary = replace(vocabulary, moses=found)
    names = _SENTENCEPIECE_NAMES if is_sentencepiece else _CODES_NAMES
    usual = [folder / name for folder in folders for name in names if (folder / name).is_file()]
    problem = f"{folders[0]} has no {' or '.join(names)}"
    for path in [given] if given else usual:
        try:
            if is_sentencepiece:
                return replace(vocabulary, sentencepiece=_read_sentencepiece(path, symbols))
            return replace(vocabulary, bpe_codes=_read_codes(path, symbols))
        except InputError as error:
            if given:
                raise
            problem = str(error).rpartition(". ")[0]
    if is_words:
        say("The dictionaries hold whole words, so text is cut at its spaces.")
        return vocabulary
    warn(f"{problem}, so this model takes only ids, or text that is split into subwords already.")
    return vocabulary


def _shows_moses(words: Sequence[str]) -> bool:
    """It escapes quotation marks, and parts commas and full stops from their words."""
    is_parted = {".", ","} <= {*words} and not any(word[:-1].isalpha() and word.endswith(",") for word in words[:1000])
    return is_parted or not {"&quot;", "&apos;s", "@-@"}.isdisjoint(words)


def _check_shared(path: Path, symbols: Sequence[str], known: set[str]) -> None:
    if len(known.intersection(symbols)) < _MIN_SHARED_PIECES * min(len(symbols), len(known)):
        raise InputError(f"{path} does not fit the dictionary. Give the file that the training text was split with.")


def _read_sentencepiece(path: Path, symbols: Sequence[str]) -> bytes:
    model, pieces = read_sentencepiece(path)
    _check_shared(path, symbols, {*pieces})
    return model


def _read_codes(path: Path, symbols: Sequence[str]) -> str:
    codes = read_bpe_codes(path)
    _check_shared(path, [symbol for symbol in symbols if len(symbol.removesuffix(CONTINUES)) > 1], bpe_symbols(codes))
    return codes
