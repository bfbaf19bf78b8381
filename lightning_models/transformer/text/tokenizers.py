"""The steps from raw text to symbols, other than sentencepiece: Moses, BPE codes, and a `tokenizer.json`."""

import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from sentencepiece import SentencePieceProcessor

from lightning_models.core.extras import require
from lightning_models.errors import InputError
from lightning_models.files.text import read_lines

Side = Literal["source", "target"]
CONTINUES = "@@"
"""BPE's mark at the end of a subword that is not its word's last."""
WORD_START = "▁"
"""Sentencepiece's mark."""
_WORD_END = "</w>"
_CURRENT_VERSION, _FIRST_VERSION = "#version: 0.2", "#version: 0.1"


@dataclass(frozen=True)
class Moses:
    """How raw text was cut into words."""

    source_lang: str
    target_lang: str
    split_hyphens: bool
    escape: bool
    lowercase: bool
    normalize_punctuation: bool = False

    @classmethod
    def behind(cls, symbols: Sequence[str], languages: Sequence[str]) -> "Moses":
        """The settings that would have left these symbols, the special ones aside."""
        text = " ".join(symbols)
        has_quotes = '"' in text or "'" in text
        return cls(languages[0], languages[1], "@-@" in symbols, escape=not has_quotes, lowercase=text.islower())

    @cached_property
    def _tokenizers(self) -> dict[Side, Any]:
        kind = require("sacremoses", "moses").MosesTokenizer
        return {"source": kind(self.source_lang), "target": kind(self.target_lang)}

    @cached_property
    def _detokenizers(self) -> dict[Side, Any]:
        kind = require("sacremoses", "moses").MosesDetokenizer
        return {"source": kind(self.source_lang), "target": kind(self.target_lang)}

    @cached_property
    def _normalizers(self) -> dict[Side, Any]:
        kind = require("sacremoses", "moses").MosesPunctNormalizer
        options = {"pre_replace_unicode_punct": True, "post_remove_control_chars": True}
        return {"source": kind(self.source_lang, **options), "target": kind(self.target_lang, **options)}

    def tokenize(self, sentence: str, side: Side) -> str:
        if self.normalize_punctuation:  # FSMT's pipeline, which also lower-cases first.
            sentence = self._normalizers[side].normalize(sentence.lower() if self.lowercase else sentence)
        words: str = self._tokenizers[side].tokenize(sentence, self.split_hyphens, return_str=True, escape=self.escape)
        return words.lower() if self.lowercase else words

    def detokenize(self, words: str, side: Side) -> str:
        sentence: str = self._detokenizers[side].detokenize(words.split(), unescape=self.escape)
        return sentence


def read_sentencepiece(path: Path) -> tuple[bytes, list[str]]:
    """The model, and its pieces."""
    model = path.read_bytes()
    try:
        processor = SentencePieceProcessor(model_proto=model)
        if pieces := [processor.id_to_piece(index) for index in range(len(processor))]:
            return model, pieces
    except (RuntimeError, ValueError):
        pass
    raise InputError(f"{path} is not a sentencepiece model. Give the one that split the training text.")


def read_bpe_codes(path: Path) -> str:
    """The merges of subword-nmt or fastBPE, in subword-nmt's form."""
    version, merges = None, list[list[str]]()
    for number, line in enumerate(read_lines(path), 1):
        fields = [field for field in re.split("[ \t]", line) if field]  # Other spaces can be symbols.
        if not merges and " ".join(fields) in (_CURRENT_VERSION, _FIRST_VERSION):
            version = " ".join(fields)
        elif len(fields) == 2 or (len(fields) == 3 and fields[2].isdigit()):  # fastBPE adds a count.
            merges.append(fields[:2])
        elif fields:
            raise InputError(f"{path}, line {number}: expected two subwords, and perhaps a count. Restore the file.")
    if not merges:
        raise InputError(f"{path} holds no BPE codes. Restore the file.")
    # In the first version the word's end is a symbol of its own. fastBPE follows the second, and does not say so.
    version = version or (_FIRST_VERSION if any(right == _WORD_END for _, right in merges) else _CURRENT_VERSION)
    return "\n".join([version, *map(" ".join, merges)])


def with_continuation_mark(piece: str) -> str:
    """A piece whose word ends in `</w>`, as a dictionary's symbol."""
    return piece.removesuffix(_WORD_END) if piece.endswith(_WORD_END) else piece + CONTINUES


def bpe_symbols(codes: str) -> set[str]:
    """The dictionary symbols that the merges make."""
    return {with_continuation_mark(line.replace(" ", "")) for line in codes.split("\n")[1:]}


def bpe_splitter(codes: str) -> Any:
    return require("subword_nmt.apply_bpe", "moses").BPE(io.StringIO(codes))


def json_splitter(description: str) -> Callable[[str], list[str]]:
    """From the text of a `tokenizer.json`. A `</s>` in a user's text is text."""
    splitter = require("tokenizers", "hub", "A tokenizer.json").Tokenizer.from_str(description)
    if hasattr(splitter, "compile"):  # From version 1 on.
        options = {"add_special_tokens": False, "encode_special_tokens": True, "padding": None, "truncation": None}
        return partial(splitter.compile().tokenize, **options)
    splitter.no_padding()
    splitter.no_truncation()
    splitter.encode_special_tokens = True
    return lambda sentence: splitter.encode(sentence, add_special_tokens=False).tokens
