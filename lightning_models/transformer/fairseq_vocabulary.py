"""The dictionaries and the tokenizer that lie beside a fairseq checkpoint."""

from pathlib import Path

from sentencepiece import SentencePieceProcessor

from lightning_models.errors import InputError
from lightning_models.reporting import warn
from lightning_models.storage.cache import file_digest
from lightning_models.storage.text import read_lines
from lightning_models.transformer.vocabulary import SPECIAL_SYMBOLS, Vocabulary

_MIN_SHARED_PIECES = 0.5  # Below this share of the dictionary, a sentencepiece model is some other model's.


def read_dictionary(path: Path) -> list[str]:
    """The symbols of a `symbol count` file, in the order of their ids."""
    symbols = list(SPECIAL_SYMBOLS)
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        symbol, _, count = line.rstrip().removesuffix(" #fairseq:overwrite").rpartition(" ")
        if not symbol or not count.isdigit():
            raise InputError(f"{path}, line {number}: expected a symbol, a space and a count. Restore the file.")
        symbols.append(symbol)
    return symbols


def _symbols(path: Path | None, rows: int, option: str) -> list[str] | None:
    if path is None:
        return None
    symbols = read_dictionary(path)
    if len(symbols) != rows:
        raise InputError(
            f"{path} gives {len(symbols):,} ids, the four special ones included, but the model has {rows:,}. "
            f"Use the dictionary that the model was trained with: put it there, or name it with {option}."
        )
    return symbols


def _joint_dictionary(folder: Path) -> Path | None:
    """Where all of a folder's dictionaries are the same, the languages need not be known."""
    paths = sorted(folder.glob("dict.*txt"))
    if len(paths) == 1 and paths[0].name != "dict.txt":  # One language's, and the other's is missing.
        return None
    return paths[0] if len({file_digest(path) for path in paths}) == 1 else None


def find_vocabulary(
    folder: Path, languages: list[str] | None, rows: tuple[int, int], given: dict[str, Path]
) -> Vocabulary:
    """Read the files named in `given`, and look in `folder` for the others. Without them the model works on ids."""

    def find(option: str, name: str) -> Path | None:
        return given.get(option) or (folder / name if (folder / name).is_file() else None)

    names = [f"dict.{language}.txt" for language in languages or ("<source>", "<target>")]
    source, target = (
        _symbols(find(option, name) or _joint_dictionary(folder), size, option)
        for option, name, size in zip(("source_dict", "target_dict"), names, rows, strict=True)
    )
    if source is None or target is None:
        hint = "" if languages else " Give source_lang and target_lang to say which is which."
        warn(f"{folder} lacks {' or '.join(names)}, so this model works on ids only, through `generate`.{hint}")
        numbered = [[*SPECIAL_SYMBOLS, *(f"<{index}>" for index in range(len(SPECIAL_SYMBOLS), size))] for size in rows]
        return Vocabulary(source or numbered[0], target or numbered[1])
    if (path := find("tokenizer", "sentencepiece.model")) is None:
        warn(f"{folder} has no sentencepiece.model, so this model works on ids only, through `generate`.")
        return Vocabulary(source, target)
    if (problem := _tokenizer_problem(path, source)) is None:
        return Vocabulary(source, target, path.read_bytes())
    if "tokenizer" in given:
        raise InputError(f"{path} {problem}. Give the sentencepiece model that the training text was split with.")
    warn(f"{path} {problem}, so this model works on ids only, through `generate`.")
    return Vocabulary(source, target)


def _tokenizer_problem(path: Path, symbols: list[str]) -> str | None:
    try:
        processor = SentencePieceProcessor(model_proto=path.read_bytes())
        pieces = {processor.id_to_piece(index) for index in range(len(processor))}
    except (RuntimeError, ValueError):
        return "is not a sentencepiece model"
    return None if len(pieces & set(symbols)) >= _MIN_SHARED_PIECES * len(symbols) else "does not fit the dictionary"
