"""The ids of both languages, and the tokenizer that leads from text to them."""

import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from sentencepiece import SentencePieceProcessor

from lightning_models.errors import InputError
from lightning_models.transformer.tokenizers import CONTINUES, WORD_START, Moses, Side, bpe_splitter

BOS, PAD, EOS, UNK = range(4)
SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
SIDES: tuple[Side, Side] = ("source", "target")


@dataclass(frozen=True)
class Vocabulary:
    """Each side's symbols in the order of their ids and, if there is one, a sentencepiece model or BPE codes for both.

    The ids are those of the symbol lists. In fairseq's models they differ from sentencepiece's own.
    With `moses`, text is cut into words before it is split, and joined up again afterwards.
    """

    source_symbols: list[str]
    target_symbols: list[str]
    sentencepiece: bytes | None = None
    bpe_codes: str | None = None
    moses: Moses | None = None

    @classmethod
    def from_sentencepiece(cls, model: bytes) -> "Vocabulary":
        processor = SentencePieceProcessor(model_proto=model)
        pieces = [processor.id_to_piece(index) for index in range(len(processor))]
        symbols = [*SPECIAL_SYMBOLS, *(piece for piece in pieces if piece not in SPECIAL_SYMBOLS)]
        return cls(symbols, symbols, model)

    def to_plain(self) -> dict[str, Any]:
        return {
            "source_symbols": self.source_symbols,
            "target_symbols": self.target_symbols,
            # Latin-1 holds any bytes, and unlike `bytes` a string loads with `weights_only=True` in every torch.
            "sentencepiece": self.sentencepiece and self.sentencepiece.decode("latin-1"),
            "bpe_codes": self.bpe_codes,
            "moses": self.moses and asdict(self.moses),
        }

    @classmethod
    def from_plain(cls, stored: dict[str, Any]) -> "Vocabulary":
        model, moses = stored["sentencepiece"], stored["moses"]
        return cls(
            source_symbols=stored["source_symbols"],
            target_symbols=stored["target_symbols"],
            sentencepiece=model and model.encode("latin-1"),
            bpe_codes=stored["bpe_codes"],
            moses=moses and Moses(**moses),
        )

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.to_plain()).encode()).hexdigest()

    def symbols(self, side: Side) -> list[str]:
        return self.source_symbols if side == "source" else self.target_symbols

    @cached_property
    def _splitter(self) -> Any:
        if self.sentencepiece is not None:
            return SentencePieceProcessor(model_proto=self.sentencepiece)
        if self.bpe_codes is None:
            raise InputError(
                "This model has no tokenizer, so it takes only ids, through `generate`, or text that is split into "
                "subwords already (pre_split). Import it again with its BPE codes or sentencepiece model beside it."
            )
        return bpe_splitter(self.bpe_codes)

    @cached_property
    def _marks_word_starts(self) -> bool:
        return marks_word_starts(self.target_symbols)

    @cached_property
    def _ids(self) -> dict[Side, dict[str, int]]:
        return {
            side: {symbol: index for index, symbol in enumerate(self.symbols(side)) if index > UNK} for side in SIDES
        }

    def _split(self, sentences: Sequence[str], side: Side) -> Iterable[list[str]]:
        splitter, sentences = self._splitter, [normalize(sentence, side) for sentence in sentences]
        if self.moses is not None:
            sentences = [self.moses.tokenize(sentence, side) for sentence in sentences]
        if self.sentencepiece is None:
            return (splitter.segment_tokens(sentence.split()) for sentence in sentences)
        return splitter.encode(sentences, out_type=str)  # type: ignore[no-any-return]

    def encode(self, sentences: Sequence[str], side: Side, *, pre_split: bool = False) -> list[list[int]]:
        """Each sentence's ids, ending in `</s>`. Text that is `pre_split` is symbols with spaces between them."""
        find = self._ids[side].get
        split = map(str.split, sentences) if pre_split else self._split(sentences, side)
        return [[*(find(piece, UNK) for piece in pieces), EOS] for pieces in split]

    def join(self, pieces: Sequence[str], side: Side = "target") -> str:
        """The raw text of symbols, always on one line."""
        if self.sentencepiece is not None:
            text: str = self._splitter.decode_pieces(list(pieces))
        elif self._marks_word_starts:
            text = "".join(pieces).replace(WORD_START, " ")
        else:
            text = (" ".join(pieces) + " ").replace(f"{CONTINUES} ", "")
        text = self.moses.detokenize(text, side) if self.moses else text
        return text.replace("\r", " ").replace("\n", " ").strip()

    def decode(self, ids: Iterable[int], side: Side = "target") -> str:
        """The raw text of `ids`."""
        symbols = self.symbols(side)
        return self.join([symbols[index] for index in ids if index > EOS], side)


def marks_word_starts(symbols: Sequence[str]) -> bool:
    """Whether these are sentencepiece's symbols, and not words or BPE's."""
    starts = sum(symbol.startswith(WORD_START) for symbol in symbols)
    return starts > max(sum(symbol.endswith(CONTINUES) for symbol in symbols), len(symbols) // 1000)


def normalize(sentence: str, side: Side) -> str:
    """Accents are composed in sources, so that either spelling translates alike. Targets keep their own characters."""
    return (unicodedata.normalize("NFC", sentence) if side == "source" else sentence).strip()
