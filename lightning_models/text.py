"""Text as a reader sees it, and languages as people name them."""

import functools
import re
import unicodedata

import babel
import regex
from babel.core import get_global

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
_NO_LANGUAGES = ("mul", "und", "zxx", "src", "tok", "new")  # The last three are more often the endings of files.


def without_invisibles(text: str) -> str:
    """With accents composed, and without soft hyphens, direction marks and the like."""
    return text if text.isascii() and text.isprintable() else unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def as_it_looks(text: str) -> str:
    """Also with one plain space for each run of spaces of any kind, and none at the ends."""
    return " ".join(without_invisibles(text).split())


def encodable(text: str) -> str:
    """With a question mark for each byte of a file's name that is not UTF-8, as loggers need it."""
    return text.encode(errors="replace").decode()


@functools.cache
def language_of(code: str) -> str | None:
    """The shortest code of the language in `de`, `de-AT` or `deu_Latn`. None if it names no single language."""
    first = re.split("[-_]", code.strip().lower())[0]
    short = str(get_global("language_aliases").get(first, first)).partition("_")[0]
    if first in _NO_LANGUAGES or short not in babel.Locale("en").languages:
        return None
    return {"nb": "no", "fil": "tl"}.get(short, short)


def names_language(name: str, code: str, readers: tuple[str, ...] = ()) -> bool:
    """Whether `name` is a code of that language, or what English, it itself or the languages `readers` call it."""
    name, language = as_it_looks(name).casefold(), language_of(code)
    if name == code.casefold() or language is None:
        return name == code.casefold()
    if re.fullmatch(r"[a-z]{2,3}([-_][a-z0-9]{2,4}){0,2}", name) and language_of(name) == language:
        return True
    locales = [x for x in ("en", language, *map(language_of, readers)) if x and babel.localedata.exists(x)]
    plain = re.sub(r" ?\(.*\)$", "", name)  # As in "English (US)".
    return any(babel.Locale(locale).languages.get(language, "").casefold() == plain for locale in locales if plain)
