"""The ids of both languages, and the tokenizer that leads from text to them."""

import hashlib
import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import regex
from sentencepiece import SentencePieceProcessor

from lightning_models.core.reporting import first_few
from lightning_models.errors import InputError
from lightning_models.files.characters import UNSPACED, as_it_looks
from lightning_models.transformer.text.languages import closest_languages, language_of
from lightning_models.transformer.text.tokenizers import CONTINUES, WORD_START, Moses, Side, bpe_splitter, json_splitter

BOS, PAD, EOS, UNK = range(4)
SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
SIDES: tuple[Side, Side] = ("source", "target")
_Made = TypeVar("_Made")
_LOOKALIKES = dict.fromkeys("‘’‚ʼ´", "'") | dict.fromkeys("“”„", '"') | dict.fromkeys("‐‑‒–—−", "-")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_UNSPACED, _LEAST_UNSPACED = regex.compile(f"[{UNSPACED}]"), 50
_MODELS = ("sentencepiece", "target_sentencepiece")
_OPTIONAL = ("target_sentencepiece", "tokenizer_json", "control_symbols", "language_symbols", "cleans_text")


def _made_once(make: Callable[["Vocabulary"], _Made]) -> Callable[["Vocabulary"], _Made]:
    def get(vocabulary: "Vocabulary") -> _Made:
        if make.__name__ not in vocabulary._made:
            vocabulary._made[make.__name__] = make(vocabulary)
        made: _Made = vocabulary._made[make.__name__]
        return made

    return get


@dataclass(frozen=True)
class Vocabulary:
    """Each side's symbols in the order of their ids and, if there is one, a sentencepiece model or BPE codes for both.

    The ids are those of the symbol lists. In imported models they differ from sentencepiece's own.
    With `moses`, text is cut into words before it is split, and joined up again afterwards.
    """

    source_symbols: list[str]
    target_symbols: list[str]
    sentencepiece: bytes | None = None
    bpe_codes: str | None = None
    moses: Moses | None = None
    target_sentencepiece: bytes | None = None
    """If the target has a model of its own."""
    tokenizer_json: str | None = None
    control_symbols: list[str] = field(default_factory=list)
    """Tags and the like, which no text is split into, and which stand for no text."""
    language_symbols: dict[Side, dict[str, str]] = field(default_factory=dict)
    """For each side that starts with a language's token: those tokens, by language. Marian's name the target."""
    cleans_text: bool = False
    """Whether sources lose the differences that nobody sees, and targets have their accents composed."""
    starts: dict[Side, list[int]] = field(default_factory=dict, compare=False)
    """The ids that `encode` puts first. They follow from the direction, and are not stored."""

    @classmethod
    def from_sentencepiece(cls, model: bytes, cleans_text: bool = False) -> "Vocabulary":
        processor = SentencePieceProcessor(model_proto=model)
        pieces = [processor.id_to_piece(index) for index in range(len(processor))]
        symbols = [*SPECIAL_SYMBOLS, *(piece for piece in pieces if piece not in SPECIAL_SYMBOLS)]
        return cls(symbols, symbols, model, cleans_text=cleans_text)

    def to_plain(self) -> dict[str, Any]:
        names = ["source_symbols", "target_symbols", "sentencepiece", "bpe_codes", "moses"]
        stored = {name: getattr(self, name) for name in (*names, *(x for x in _OPTIONAL if getattr(self, x)))}
        # Latin-1 holds any bytes, and unlike `bytes` a string loads with `weights_only=True` in every torch.
        stored |= {name: stored[name].decode("latin-1") for name in _MODELS if stored.get(name)}
        return stored | {"moses": self.moses and asdict(self.moses)}

    @classmethod
    def from_plain(cls, stored: dict[str, Any]) -> "Vocabulary":
        values = stored | {name: stored[name].encode("latin-1") for name in _MODELS if stored.get(name)}
        values["moses"] = stored["moses"] and Moses(**stored["moses"])
        return cls(**values)

    def with_tags(self, tags: Iterable[str]) -> "Vocabulary":
        """With a source id for each of these symbols that has none. A joint vocabulary stays joint."""
        if not (new := [tag for tag in dict.fromkeys(tags) if tag not in self.all_ids["source"]]):
            return self
        source = [*self.source_symbols, *new]
        target = source if self.source_symbols == self.target_symbols else self.target_symbols
        return replace(self, source_symbols=source, target_symbols=target, control_symbols=self.control_symbols + new)

    def starting(self, source: Sequence[str] = (), target: Sequence[str] = ()) -> "Vocabulary":
        """The same vocabulary, whose `encode` begins each side with these symbols."""
        starts = {
            side: [self.all_ids[side][x] for x in given] for side, given in zip(SIDES, (source, target), strict=True)
        }
        twin = replace(self, starts=starts)
        vars(twin)["_made"] = self._made
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_made"}

    @cached_property
    def _made(self) -> dict[str, Any]:
        """Tables and tokenizers that take a while to make, shared among the twins of `starting`."""
        return {}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.to_plain()).encode()).hexdigest()

    @property
    @_made_once
    def description(self) -> str:
        """It is the same wherever the ids are."""
        checksum = hashlib.sha256(repr((self.source_symbols, self.target_symbols)).encode()).hexdigest()
        return f"the vocabulary {checksum[:8]} of {len(self.source_symbols):,} tokens"

    def symbols(self, side: Side) -> list[str]:
        return self.source_symbols if side == "source" else self.target_symbols

    @property
    @_made_once
    def _splitters(self) -> dict[Side, Any]:
        if self.sentencepiece is not None:
            source = SentencePieceProcessor(model_proto=self.sentencepiece)
            own = self.target_sentencepiece
            return {"source": source, "target": SentencePieceProcessor(model_proto=own) if own else source}
        if self.tokenizer_json is not None:
            return dict.fromkeys(SIDES, json_splitter(self.tokenizer_json))
        if self.bpe_codes is None and has_whole_words(self.source_symbols) and has_whole_words(self.target_symbols):
            return dict.fromkeys(SIDES)
        if self.bpe_codes is None:
            raise InputError(
                "This model has no tokenizer, so it takes only ids, through `generate`, or text that is split into "
                "subwords already (pre_split). Import it again with its BPE codes or sentencepiece model beside it."
            )
        return dict.fromkeys(SIDES, bpe_splitter(self.bpe_codes))

    @property
    @_made_once
    def has_word_starts(self) -> bool:
        """Whether symbols mark where a word starts, and not where it goes on."""
        return self.sentencepiece is not None or marks_word_starts(self.target_symbols)

    @property
    @_made_once
    def all_ids(self) -> dict[Side, dict[str, int]]:
        return {side: {symbol: index for index, symbol in enumerate(self.symbols(side))} for side in SIDES}

    @property
    @_made_once
    def _textless(self) -> frozenset[str]:
        return frozenset([*SPECIAL_SYMBOLS[:UNK], *self.control_symbols])

    @property
    @_made_once
    def _text_ids(self) -> dict[Side, dict[str, int]]:
        hidden = self._textless
        return {side: {x: index for x, index in ids.items() if x not in hidden} for side, ids in self.all_ids.items()}

    @property
    @_made_once
    def _source_text(self) -> tuple[frozenset[str], frozenset[str]]:
        """The characters of all source symbols, and those of the longer ones."""
        longer = (symbol for symbol in self.source_symbols if len(symbol.removesuffix(CONTINUES)) > 1)
        text = "".join(self.source_symbols)
        return frozenset(html.unescape(text) if self.moses else text), frozenset("".join(longer))

    @property
    @_made_once
    def unreadable_ids(self) -> frozenset[int]:
        """Of the source: `<unk>`, and the bytes that spell a character which has no symbol."""
        return frozenset([UNK, *(index for index, symbol in enumerate(self.source_symbols) if _BYTE.fullmatch(symbol))])

    @property
    @_made_once
    def _reads_unspaced(self) -> bool:
        """Whether a source language is written without spaces."""
        return len(_UNSPACED.findall("".join(self._source_text[0]))) >= _LEAST_UNSPACED

    def can_read(self, word: str) -> bool:
        """Whether it has a source symbol for each character or, if its symbols are whole words, for the word."""
        (ids,), known = self.encode([word := self.in_known_characters(word)], "source"), self._source_text[0]
        if UNK in ids:  # A dictionary may also lack a rare piece of known characters, which the model has learnt.
            return self._splitters["source"] is not None and all(x in known or x.lower() in known for x in word)
        # A model of Chinese has learnt its rarer characters as bytes.
        return self.unreadable_ids.isdisjoint(ids) or (self._reads_unspaced and bool(_UNSPACED.match(word)))

    @property
    @_made_once
    def reads_capitals(self) -> bool:
        """Whether words in capitals were common in the text that it was learnt from."""
        words = [symbol.removesuffix(CONTINUES).lstrip(WORD_START) for symbol in self.source_symbols]
        return 100 * sum(len(word) > 2 and word.isalpha() and word.isupper() for word in words) > len(words)

    @property
    @_made_once
    def reads_words(self) -> bool:
        """A model for numbers or codes has hardly a source symbol of letters alone."""
        symbols = [x for n, x in enumerate(self.source_symbols[:2000]) if n > UNK and n not in self.unreadable_ids]
        bare = [symbol.removesuffix(CONTINUES).lstrip(WORD_START) for symbol in symbols if "madeupword" not in symbol]
        return 5 * sum(bool(regex.fullmatch(r"[\p{L}\p{M}]+", symbol)) for symbol in bare) > len(bare)

    def in_known_characters(self, sentence: str) -> str:
        """A curly quotation mark or a ligature that the model has hardly seen gives way to the plain one."""
        (known, common), ids, table = self._source_text, self.all_ids["source"], {}
        for old in () if sentence.isascii() else {*sentence} - common:
            new = _LOOKALIKES.get(old) or unicodedata.normalize("NFKC", old)
            is_rarer = old in _LOOKALIKES and ids.get(new, len(ids)) < ids.get(old, 0)  # Ids follow frequency.
            if is_rarer or (old not in known and (old in _LOOKALIKES or known.issuperset(new))):
                table[ord(old)] = new
        return sentence.translate(table) if table else sentence

    def _split(self, sentences: Sequence[str], side: Side) -> Iterable[list[str]]:
        splitter, sentences = self._splitters[side], [normalize(text, side, self.cleans_text) for text in sentences]
        if self.moses is not None:
            sentences = [self.moses.tokenize(sentence, side) for sentence in sentences]
        if self.sentencepiece is not None:
            return splitter.encode(sentences, out_type=str)  # type: ignore[no-any-return]
        if self.tokenizer_json is not None:
            return map(splitter, sentences)
        return map(splitter.segment_tokens, map(str.split, sentences)) if splitter else map(str.split, sentences)

    def encode(self, sentences: Sequence[str], side: Side, *, pre_split: bool = False) -> list[list[int]]:
        """Each sentence's ids: any language token or tag, its subwords, and `</s>`.

        Text that is `pre_split` is symbols with spaces between them.
        """
        find, starts = self._text_ids[side].get, [self.starts.get(side, [])] * len(sentences)
        if side == "source" and self.language_symbols.keys() == {"source"}:
            typed, tokens = [*map(self.typed_language, sentences)], self.language_symbols[side]
            starts = [[self.all_ids[side][tokens[code]]] if code else starts[0] for code, _ in typed]
            sentences = [text for _, text in typed]
        split = map(str.split, sentences) if pre_split else self._split(sentences, side)
        return [[*start, *(find(x, UNK) for x in pieces), EOS] for start, pieces in zip(starts, split, strict=True)]

    def typed_language(self, sentence: str) -> tuple[str | None, str]:
        """The target that a source for Marian begins with, as in `>>fra<< Hello`, and the rest."""
        if (match := re.match(r"\s*>> ?(\S+?) ?<<\s*", sentence)) is None:
            return None, sentence
        code, rest = match[1], sentence[match.end() :]
        is_code = not code.istitle() and language_of(code)  # `>>Ja<<` is a quotation, and not Japanese.
        if self.language_symbols.keys() != {"source"}:
            is_published = self.language_symbols or self.target_sentencepiece
            return (code, rest) if is_code and is_published else (None, sentence)
        tokens = self.language_symbols["source"]
        if len(found := closest_languages(code, tokens) if is_code or code in tokens else []) != 1:
            alike = [token for known, token in tokens.items() if language_of(known) == (is_code or "")]
            raise InputError(
                f"This model has no target token {match[0].strip()}. Start the line with one of "
                f"{first_few(alike or [*tokens.values()])} or, if that is a quotation, use quotation marks."
            )
        return found[0], rest

    def split_start(self, ids: list[int], side: Side) -> tuple[list[int], list[int]]:
        """The language token and tag that `ids` begin with, or else those that they should; and the rest."""
        symbols, count = self.symbols(side), 0
        while count < len(ids) and ids[count] > UNK and symbols[ids[count]] in self._textless:
            count += 1
        return ids[:count] or self.starts.get(side, []), ids[count:]

    def join(self, pieces: Sequence[str], side: Side = "target") -> str:
        """The raw text of symbols, always on one line."""
        if self.sentencepiece is not None:  # It leaves the mark in a piece that is not its own.
            text: str = self._splitters[side].decode_pieces(list(pieces)).replace(WORD_START, " ")
        elif self.has_word_starts:
            text = "".join(pieces).replace(WORD_START, " ")
        else:
            text = (" ".join(pieces) + " ").replace(f"{CONTINUES} ", "")
        text = self.moses.detokenize(text, side) if self.moses else text
        return text.replace("\r", " ").replace("\n", " ").strip()

    def decode(self, ids: Iterable[int], side: Side = "target") -> str:
        """The raw text of `ids`."""
        symbols, hidden = self.symbols(side), self._textless
        return self.join([symbols[index] for index in ids if symbols[index] not in hidden], side)


def marks_word_starts(symbols: Sequence[str]) -> bool:
    """Whether these are sentencepiece's symbols, and not words or BPE's."""
    starts = sum(symbol.startswith(WORD_START) for symbol in symbols)
    return starts > max(sum(symbol.endswith(CONTINUES) for symbol in symbols), len(symbols) // 1000)


def has_whole_words(symbols: Sequence[str]) -> bool:
    """Whether text is only cut at its spaces. Where the dictionary is missing, the symbols are ids in brackets."""
    is_split = marks_word_starts(symbols) or any(
        symbol.endswith(CONTINUES) and symbol != CONTINUES for symbol in symbols
    )
    return not is_split and f"<{len(symbols) - 1}>" != symbols[-1]


def normalize(sentence: str, side: Side, cleans_text: bool = False) -> str:
    """Accents are always composed in sources. Targets keep their spaces, which may be a matter of typography."""
    if cleans_text and side == "source":
        return as_it_looks(sentence)
    return (unicodedata.normalize("NFC", sentence) if cleans_text or side == "source" else sentence).strip()
