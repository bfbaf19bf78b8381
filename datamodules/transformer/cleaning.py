"""Judging each pair of a training corpus: what is surely useless, and what counts as the same sentence."""

import enum
import functools
import hashlib
import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import ftfy
import numpy as np
import regex
from numpy.typing import NDArray

from lightning_models.transformer.parallel.pairs import Languages
from lightning_models.transformer.text.languages import language_of, script_of

Keys = NDArray[np.uint64]
LONGEST_RATIO, _RATIO_SLACK = 2.5, 10  # The slack is in characters, and spares `FAQ` and its long translation.
_LEAST_COPIED_WORDS, _LEAST_LETTERS = 3, 6
_MAIN_SHARE, _USUAL_SHARE = 0.75, 1 / 3
_SCRIPTS = (
    *("", "Latn", "Cyrl", "Grek", "Arab", "Hebr", "Hani", "Hang", "Thai", "Deva", "Beng", "Guru", "Gujr", "Orya"),
    *("Taml", "Telu", "Knda", "Mlym", "Sinh", "Mymr", "Khmr", "Laoo", "Tibt", "Geor", "Armn", "Ethi", "Thaa"),
)
_LATIN, _WITH_HAN = 1, ("Hira", "Kana", "Hans", "Hant", "Jpan")
_ASCII_MARKS = bytes(code for code in range(128) if not chr(code).isalnum())
_OTHER_MARKS = regex.compile(r"[^\x00-\x7f\p{L}\p{M}\p{N}]+")
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,3}|(?<!\S)\p{L}[\p{L}\p{M}]*")


class Reason(enum.IntEnum):
    """Why a pair is not trained on. The first that applies counts."""

    KEPT = 0
    EMPTY = enum.auto()
    MOJIBAKE = enum.auto()
    WRONG_SCRIPT = enum.auto()
    COPY_OF_SOURCE = enum.auto()
    LENGTH_RATIO = enum.auto()
    DUPLICATE = enum.auto()
    HELD_OUT = enum.auto()
    IN_VALIDATION_SET = enum.auto()
    IN_TEST_SET = enum.auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


DIRT = (Reason.DUPLICATE, Reason.COPY_OF_SOURCE, Reason.LENGTH_RATIO, Reason.WRONG_SCRIPT, Reason.MOJIBAKE)


def _key(text: str) -> bytes:
    bare = text if text.isascii() else _OTHER_MARKS.sub("", unicodedata.normalize("NFKC", text))
    letters = bare.casefold().encode().translate(None, _ASCII_MARKS)
    return hashlib.blake2b(letters or text.strip().encode(), digest_size=8).digest()


def sentence_keys(sentences: Iterable[str]) -> Keys:
    """Equal for sentences with the same letters and digits, whatever their case, punctuation, spacing or subwords."""
    return np.frombuffer(b"".join(map(_key, sentences)), "<u8")


def _misread(codec: str, codes: Iterable[int]) -> str:
    return re.escape(bytes(codes).decode(codec, "ignore"))


# What UTF-8's first two bytes look like in common code pages. It spares ftfy, which is slow, the other sentences.
_LEADS = dict.fromkeys(("latin-1", "cp1252"), bytes(range(0xC2, 0xF1)))
_LEADS |= dict.fromkeys(("cp1250", "cp1251", "mac-roman"), b"\xc2\xc3\xc4\xc5\xd0\xd1\xe2")
_SECONDS = {codec: _misread(codec, range(0x80, 0xC0)) for codec in _LEADS}
_TWO_BYTES = "|".join(f"(?<=[{_misread(codec, leads)}][{_SECONDS[codec]}])" for codec, leads in _LEADS.items())
_SUSPECT = re.compile(f"[{''.join(_SECONDS.values())}](?:{_TWO_BYTES})")


def is_mojibake(text: str) -> bool:
    if text.isascii():
        return False
    return "\ufffd" in text or (_SUSPECT.search(text) is not None and ftfy.fix_encoding(text) != text)


@functools.cache
def _script_table() -> NDArray[np.uint8]:
    """Each character's place in `_SCRIPTS`, if it is a letter. Those past the basic plane count for none."""
    plane, table = "".join(map(chr, range(1 << 16))), np.zeros(1 << 16, np.uint8)
    for script in (*_SCRIPTS[1:], *_WITH_HAN[:2]):
        for run in regex.finditer(rf"(?V1)[\p{{Script={script}}}&&[\p{{L}}\p{{M}}]]+", plane):
            table[run.start() : run.end()] = _script_number(script)
    return table


def _script_number(script: str | None) -> int:
    script = "Hani" if script in _WITH_HAN else script
    return _SCRIPTS.index(script) if script in _SCRIPTS else 0


def _main_scripts(sentences: Sequence[str]) -> NDArray[np.uint8]:
    """0 for one that is short or mixed. Latin names stand in all languages, so Latin must have it all."""
    codes = np.frombuffer("".join(sentences).encode("utf-32-le"), np.uint32)
    rows = np.repeat(np.arange(len(sentences)) * len(_SCRIPTS), [*map(len, sentences)])
    places = rows + _script_table().take(codes, mode="clip")
    counts = np.bincount(places, minlength=len(sentences) * len(_SCRIPTS)).reshape(len(sentences), -1)
    counts[:, 0] = 0
    main, most, letters = counts.argmax(1), counts.max(1), counts.sum(1)
    is_clear = (most >= np.where(main == _LATIN, letters, _MAIN_SHARE * letters)) & (most >= _LEAST_LETTERS)
    return np.where(is_clear, main, 0).astype(np.uint8)


def _in_wrong_script(scripts: NDArray[np.uint8], language: str) -> NDArray[np.bool_]:
    """Any script that much of the side has is right, since Serbian has two and the language may be a mere default."""
    counts = np.bincount(scripts, minlength=len(_SCRIPTS))
    is_right = counts >= _USUAL_SHARE * counts[1:].sum()
    is_right[[0, _script_number(script_of(language))]] = True
    return np.isin(scripts, np.flatnonzero(~is_right))


class Measurements:
    """A few dozen bytes of each pair, gathered a chunk at a time."""

    def __init__(self, cleans: bool) -> None:
        self._cleans = cleans
        self._found: dict[str, array[Any]] = {}

    def _add(self, name: str, values: Any, code: str) -> None:
        self._found.setdefault(name, array(code)).frombytes(np.asarray(values, code).tobytes())

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.asarray(self._found[name])

    def add(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        """They are stripped, and their accents composed."""
        keys = sentence_keys(sources), sentence_keys(targets)
        for side, texts, own_keys in zip(("source", "target"), (sources, targets), keys, strict=True):
            self._add(f"{side} keys", own_keys, "Q")
            self._add(f"{side} lengths", [*map(len, texts)], "i")
            if self._cleans:
                self._add(f"{side} scripts", _main_scripts(texts), "B")
                self._add(f"{side} mojibake", [*map(is_mojibake, texts)], "B")
        if self._cleans:
            is_copy = keys[0] == keys[1]  # A name or an `OK` is its own translation.
            is_copy[is_copy] = [len(_WORD.findall(sources[n])) >= _LEAST_COPIED_WORDS for n in is_copy.nonzero()[0]]
            self._add("copies", is_copy, "B")
            self._add("hashes", [*map(hash, zip(sources, targets, strict=True))], "q")

    def reasons(self, languages: Languages) -> NDArray[np.uint8]:
        source, target = self["source lengths"], self["target lengths"]
        reasons = np.where((source > 0) & (target > 0), Reason.KEPT, Reason.EMPTY).astype(np.uint8)

        def mark(reason: Reason, applies: NDArray[Any]) -> None:
            reasons[applies.astype(bool) & (reasons == Reason.KEPT)] = reason

        if not self._cleans or reasons.all():
            return reasons
        is_usable = reasons == Reason.KEPT
        mark(Reason.MOJIBAKE, self["source mojibake"] | self["target mojibake"])
        for side, language in zip(("source", "target"), languages, strict=True):
            mark(Reason.WRONG_SCRIPT, _in_wrong_script(self[f"{side} scripts"], language))
        # Within one language, or where most pairs are copies, copying is part of the task.
        is_monolingual = (language_of(languages[0]) or 0) == language_of(languages[1])
        if not is_monolingual and 2 * self["copies"].sum() <= is_usable.sum():
            mark(Reason.COPY_OF_SOURCE, self["copies"])
        usual = float(np.median(target[is_usable] / source[is_usable]))  # Chinese takes a third of the characters.
        ratios = (target * max(1 / usual, 1) + _RATIO_SLACK) / (source * max(usual, 1) + _RATIO_SLACK)
        mark(Reason.LENGTH_RATIO, (ratios > LONGEST_RATIO) | (ratios < 1 / LONGEST_RATIO))
        is_repeat = np.ones(len(reasons), bool)
        is_repeat[np.unique(self["hashes"], return_index=True)[1]] = False
        mark(Reason.DUPLICATE, is_repeat)
        return reasons
