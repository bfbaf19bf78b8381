"""Text as a reader sees it."""

import unicodedata

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
"""The scripts that put no spaces between words, for a character class of `regex`."""
SPACED_LETTER = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"
"""A letter or digit that makes one word with the next."""
_INVISIBLE = regex.compile(
    r"[\u00ad\u061c\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff\x00-\x08\x0e-\x1b\x7f]"
    # In some scripts a zero-width space parts words, and in others, as in emoji, the joiners change the shapes.
    r"|(?<![\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])\u200b"
    r"|(?<=^|[\s\p{Latin}\p{Greek}\p{Cyrillic}\p{P}0-9])[\u200c\u200d]+"
)


def without_invisibles(text: str) -> str:
    """With accents composed, and without soft hyphens, direction marks and the like."""
    return text if text.isascii() and text.isprintable() else unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def as_it_looks(text: str) -> str:
    """Also with one plain space for each run of spaces of any kind, and none at the ends."""
    return " ".join(without_invisibles(text).split())


def encodable(text: str) -> str:
    """With a question mark for each byte of a file's name that is not UTF-8, as loggers need it."""
    return text.encode(errors="replace").decode()
