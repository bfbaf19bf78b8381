"""Learning a sentencepiece vocabulary."""

import io
from collections import Counter
from collections.abc import Iterable

from sentencepiece import SentencePieceTrainer

from lightning_models.errors import InputError
from lightning_models.transformer.text.vocabulary import BOS, EOS, PAD, SPECIAL_SYMBOLS, UNK, Vocabulary, normalize

_BYTE_PIECES = 256
_BYTE_FALLBACK_FROM = 512  # In a smaller vocabulary, the bytes would crowd out the subwords.
_MAX_SHARE_OF_CHARACTERS = 0.9
_CHUNK = 1000  # Sentencepiece skips long lines, and its BPE trainer aborts on a very long word.


def learn_vocabulary(sentences: Iterable[str], size: int = 32_000) -> Vocabulary:
    """A vocabulary of at most `size` subwords, for both languages, from raw text in both."""
    text = [] if isinstance(sentences, str) else list(sentences)
    if not all(isinstance(sentence, str) for sentence in text) or not any(map(str.strip, text)):
        raise InputError("learn_vocabulary takes a list of sentences as strings: the sources and the targets.")
    composed = [normalize(sentence, "target", cleans_text=True) for sentence in text]
    return Vocabulary.from_sentencepiece(learn_subwords(composed, size), cleans_text=True)


def learn_subwords(sentences: list[str], size: int) -> bytes:
    """A BPE model with at most `size` pieces, under which the characters of `sentences` survive unchanged.

    From 512 pieces up, any other character survives too, spelt in bytes.
    """
    counts: Counter[str] = Counter()
    for sentence in sentences:
        counts.update(sentence)
    counts.pop(" ", None)
    byte_fallback = size >= _BYTE_FALLBACK_FROM
    room = size - len(SPECIAL_SYMBOLS) - 1 - _BYTE_PIECES * byte_fallback  # One piece marks a word's start.
    if byte_fallback:
        rare = [character for character, _ in counts.most_common()[int(room * _MAX_SHARE_OF_CHARACTERS) :]]
        blanks = str.maketrans(dict.fromkeys(rare, " "))
        sentences = [sentence.translate(blanks) for sentence in sentences] if rare else sentences
    elif len(counts) > room:
        raise InputError(
            f"The text has {len(counts):,} different characters, which do not fit in {size} pieces. "
            f"Set --data.vocab_size to at least {min(size - room + len(counts), _BYTE_FALLBACK_FROM)}."
        )
    # The trainer would cut the likes of "<unk>" out of the text, and never see their characters.
    sentences = [sentence.replace("<", "< ") for sentence in sentences]
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=(text[i : i + _CHUNK] for text in sentences for i in range(0, len(text), _CHUNK)),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=byte_fallback,
        normalization_rule_name="identity",  # The default, NFKC, would rewrite full-width punctuation and much else.
        bos_id=BOS,
        pad_id=PAD,
        eos_id=EOS,
        unk_id=UNK,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()
