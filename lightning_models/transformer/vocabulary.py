"""The ids of both languages, and the tokenizer that leads from text to them."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from sentencepiece import SentencePieceProcessor

from lightning_models.errors import InputError

BOS, PAD, EOS, UNK = range(4)
SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
Side = Literal["source", "target"]


@dataclass(frozen=True)
class Vocabulary:
    """Each side's symbols in the order of their ids, and a sentencepiece model for both, if there is one.

    The ids are those of the symbol lists. In fairseq's models they differ from sentencepiece's own.
    """

    source_symbols: list[str]
    target_symbols: list[str]
    sentencepiece: bytes | None = None

    @classmethod
    def from_sentencepiece(cls, model: bytes) -> "Vocabulary":
        processor = SentencePieceProcessor(model_proto=model)
        pieces = [processor.id_to_piece(index) for index in range(len(processor))]
        symbols = [*SPECIAL_SYMBOLS, *(piece for piece in pieces if piece not in SPECIAL_SYMBOLS)]
        return cls(symbols, symbols, model)

    def to_plain(self) -> dict[str, Any]:
        # Latin-1 holds any bytes, and unlike `bytes` a string loads with `weights_only=True` in every torch.
        model = self.sentencepiece and self.sentencepiece.decode("latin-1")
        return {"source_symbols": self.source_symbols, "target_symbols": self.target_symbols, "sentencepiece": model}

    @classmethod
    def from_plain(cls, stored: dict[str, Any]) -> "Vocabulary":
        model = stored["sentencepiece"]
        return cls(stored["source_symbols"], stored["target_symbols"], model and model.encode("latin-1"))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.to_plain()).encode()).hexdigest()

    @cached_property
    def _processor(self) -> Any:
        if self.sentencepiece is None:
            raise InputError(
                "This model has no tokenizer, so it works on ids only, through `generate`. "
                "Import it again with its sentencepiece.model beside the checkpoint."
            )
        return SentencePieceProcessor(model_proto=self.sentencepiece)

    @cached_property
    def _ids(self) -> dict[Side, dict[str, int]]:
        sides: dict[Side, list[str]] = {"source": self.source_symbols, "target": self.target_symbols}
        return {
            side: {symbol: index for index, symbol in enumerate(symbols) if index >= len(SPECIAL_SYMBOLS)}
            for side, symbols in sides.items()
        }

    def encode(self, sentences: Sequence[str], side: Side) -> list[list[int]]:
        """Each sentence's ids, ending in `</s>`."""
        sentences = [normalize(sentence, side) for sentence in sentences]
        find = self._ids[side].get
        return [
            [*(find(piece, UNK) for piece in pieces), EOS] for pieces in self._processor.encode(sentences, out_type=str)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """The target text of `ids`, always on one line."""
        text: str = self._processor.decode_pieces([self.target_symbols[index] for index in ids if index > EOS])
        return text.replace("\r", " ").replace("\n", " ").strip()


def normalize(sentence: str, side: Side) -> str:
    """Accents are composed in sources, so that either spelling translates alike. Targets keep their own characters."""
    return (unicodedata.normalize("NFC", sentence) if side == "source" else sentence).strip()
