"""Languages as people name them."""

import functools
import re
from collections.abc import Collection
from typing import NamedTuple

import babel
from babel.core import get_global

from lightning_models.files.characters import as_it_looks

_NO_LANGUAGES = ("mul", "und", "zxx", "src", "tok", "new")  # The last three are more often the endings of files.
_OPUS_CODES = {"pob": "pt_BR", "zhs": "zh_Hans", "zht": "zh_Hant"}
_SCRIPT_NAMES = {"Latin": "Latn", "Cyrillic": "Cyrl", "Kore": "Hang"}  # Models call Korean's mixed script Hangul.


class _Variety(NamedTuple):
    language: str
    script: str | None
    """As named, or as the region implies."""
    region: str | None


def _usual_script(language: str, region: str | None = None) -> str | None:
    likely = get_global("likely_subtags")
    full = likely.get(f"{language}_{region}") or likely.get(language)
    script = str(full).split("_")[1] if full else None
    return _SCRIPT_NAMES.get(script or "", script)


@functools.lru_cache(4096)
def _variety(code: str) -> _Variety | None:
    first, *given = re.split("[-_@]", code.strip().lower())
    short, *implied = str(_OPUS_CODES.get(first) or get_global("language_aliases").get(first, first)).split("_")
    english = babel.Locale("en")
    if first in _NO_LANGUAGES or short not in english.languages:
        return None
    parts = [_SCRIPT_NAMES.get(part.title(), part.title()) for part in (*given, *implied)]
    script = next((part for part in parts if part in english.scripts), None)
    region = next((part.upper() for part in parts if part not in english.scripts), None)
    script = script or (_usual_script(short, region) if region in english.territories else None)
    return _Variety({"nb": "no", "fil": "tl"}.get(short, short), script, region)


def language_of(code: str) -> str | None:
    """The shortest code of the language in `de`, `de-AT` or `deu_Latn`. None if it names no single language."""
    variety = _variety(code)
    return variety.language if variety else None


def is_language(name: str) -> bool:
    """Whether it is a language's code of two letters, perhaps with a region, or its name in English."""
    is_code = re.fullmatch(r"[a-z]{2}([-_][a-z]{2,4})?", name.lower()) and language_of(name) and not name.istitle()
    return bool(is_code) or name.title() in babel.Locale("en").languages.values()


def script_of(code: str) -> str | None:
    """The code in ISO 15924 of the script that the language is usually written in."""
    variety = _variety(code)
    return variety and (variety.script or _usual_script(variety.language))


def language_distance(code: str, known: str) -> tuple[bool, bool, int] | None:
    """Whether `known` has another script than `code` asks for, whether another region, and how much else differs.

    None for another language.
    """
    asked, own = _variety(code), _variety(known)
    if code == known or asked is None or own is None or asked.language != own.language:
        return (False, False, -1) if code == known else None
    return (
        asked.script not in (None, own.script or _usual_script(own.language) or asked.script),
        asked.region is not None and own.region not in (None, asked.region),
        2 * (asked.region != own.region) + (asked.script != own.script),
    )


def closest_languages(code: str, known: Collection[str], exact: bool = True) -> list[str]:
    """The nearest to `code`. If `exact`, none of another script or region: `sr-Latn` does not find `srp_Cyrl`."""
    distances = {one: distance for one in known if (distance := language_distance(code, one))}
    least = min(distances.values(), default=None)
    return [one for one, distance in distances.items() if distance == least and not (exact and any(distance[:2]))]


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
