"""What lies round the splits of a fairseq or NVIDIA data folder: dictionaries, a tokenizer, and raw references."""

import re
from pathlib import Path

from lightning_models.datamodules.transformer.binary import BinaryCorpus
from lightning_models.datamodules.transformer.corpora import Place
from lightning_models.datamodules.transformer.layout import has_dictionaries, visible_files
from lightning_models.errors import InputError
from lightning_models.files.listing import subfolders
from lightning_models.transformer.convert.fairseq_vocabulary import find_dictionary, read_dictionary, with_tokenizer
from lightning_models.transformer.parallel.pairs import Languages
from lightning_models.transformer.text.vocabulary import SIDES, SPECIAL_SYMBOLS, Vocabulary


def _root(folder: Path) -> Path:
    """The dictionaries lie with the splits, or one folder up."""
    return folder.parent if not has_dictionaries(folder) and has_dictionaries(folder.parent) else folder


def read_vocabulary(place: Place | None, name: str, languages: Languages) -> Vocabulary:
    """For a new model of the corpus `name`, which is split into subwords already."""
    folders = [_root(place.folder), place.folder] if place else []
    source, target = (find_dictionary(folders[:1], language) for language in languages)
    if source is None or target is None:
        raise InputError(
            f"{name} is split into subwords already, so it needs dict.{languages[0]}.txt and dict.{languages[1]}.txt "
            "beside it. Add them or, if this is raw text, set --data.pre_split false."
        )
    return with_tokenizer(Vocabulary(read_dictionary(source), read_dictionary(target)), folders, languages)


def check_ids(corpus: BinaryCorpus, vocabulary: Vocabulary, languages: Languages) -> None:
    """Refuse ids that mean something else to this vocabulary, or nothing."""
    for side, language, shards in zip(SIDES, languages, (corpus.sources, corpus.targets), strict=True):
        path, known = find_dictionary([_root(corpus.place.folder)], language), vocabulary.symbols(side)
        tags = {*vocabulary.control_symbols} - {*SPECIAL_SYMBOLS}  # They come after the dictionary's symbols.
        known = [symbol for symbol in known if symbol not in tags]
        if path is not None and (symbols := read_dictionary(path)) != known:
            pairs = enumerate(zip(symbols, known, strict=False))
            first = next((index for index, (one, other) in pairs if one != other), min(len(symbols), len(known)))
            raise InputError(
                f"{path} differs from the model's {side} dictionary from id {first:,} on. Run the preprocessing with "
                "the model's dictionaries, import the model again with this folder as its data_dir or, when "
                "fine-tuning, set --model.new_vocabulary true."
            )
        for file in shards.parts:
            file.check_ids(len(known))


def find_references(place: Place, language: str, look_around: bool) -> list[Path]:
    """`<split>.raw.<language>` and its numbered fellows. The split `valid.bpe` takes those of `valid` too."""
    root, parts = _root(place.folder), place.split.split(".")
    folders = [root, *subfolders(root)] if look_around and has_dictionaries(root) else []
    nearby = [folder for folder in folders if not any(folder.glob("*.idx"))]  # There they would be another corpus's.
    for split in (".".join(parts[:count]) for count in range(len(parts), 0, -1)):
        number = r"([._-]?\d+)?"
        name = re.compile(rf"{re.escape(split)}\.raw{number}\.{re.escape(language)}{number}(\.gz)?", re.IGNORECASE)
        found = {
            folder: [path for path in visible_files(folder) if name.fullmatch(path.name)]
            for folder in (place.folder, *nearby)
        }
        candidates = [paths for paths in found.values() if paths]
        if found[place.folder] or len(candidates) == 1:
            names = {path.name for path in candidates[0]}
            return [path for path in candidates[0] if path.suffix != ".gz" or path.stem not in names]
        if candidates:
            raise InputError(
                f"Both {candidates[0][0]} and {candidates[1][0]} could be the references of {place.split}. "
                f"Copy the right ones into {place.folder}."
            )
    return []
