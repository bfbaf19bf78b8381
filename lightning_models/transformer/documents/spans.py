"""The parts of a text that are not to be translated: numbers, links, placeholders, markup and emoji."""

from typing import Literal, NamedTuple

import regex

from lightning_models.files.characters import SPACED_LETTER, UNSPACED

Kind = Literal["number", "name", "mark"]
_PICTURE = r"[\p{Extended_Pictographic}\p{Regional_Indicator}\p{So}\p{Co}\u2190-\u21ff•‣◦⁃]|[#*0-9]\ufe0f?\u20e3"
_IN_LINK = rf"[^\s<>\"“”«»()\[\]{UNSPACED}\u3000-\u303f\uff00-\uff65\p{{Extended_Pictographic}}]"
_REST_OF_LINK = rf"(?:{_IN_LINK}|\({_IN_LINK}*+\)){{0,4000}}(?<![.,;:!?'’*])"
_FIRST = rf"(?<!{SPACED_LETTER}|[_.@/\\-])"  # So that no pattern starts again within a word.
_ENDINGS = (
    "com|org|net|edu|gov|info|io|ai|dev|app|co|eu|de|uk|fr|ch|nl|ru|cn|jp"
    "|txt|pdf|docx?|xlsx?|pptx?|csv|json|xml|ya?ml|html?|md|py|js|png|jpe?g|gif|svg|mp[34]|zip|exe"
)
_MARKS = [
    r"<!--.{0,2000}?-->",
    r"""</?[A-Za-z][\w:.-]*+(?:\s(?:[^<>"']|"[^"]{0,4000}+"|'[^']{0,4000}+'){0,4000}+)?/?>|</?\d+/?>""",
    r"\[/?(?:[biu]|url|code|quote|color|size)(?:=[^\]\s]{1,2000}+)?\]|\{\\[^{}]{1,200}+\}",
    r"!?\[(?=[^\[\]]{1,500}+\]\([^\s()]{1,4000}+\))|\]\([^\s()]{1,4000}+\)",
    r"\*{2,3}|~~|(?<!\S)__(?=\w++ )|(?<!\S)\*(?=\w)|(?<=\w)\*(?!\w)|\\[nt](?![a-z])|&nbsp;",
    r"^(?:[-*+>–—]|#{1,6}|\d{1,3}[.)])(?= \W{0,3}\p{Lu})|^(?:[-*+>]|#{1,6})(?= )|(?<!\S)\|(?!\S)",
    r"(?<!\S)(?:[:;]-?[()DP]|<3|:[a-z_]{2,40}+:)(?![^\s.,!?])",
    rf"(?:(?!°)(?={_PICTURE})\X)++",
]
_NAMES = [
    r"`[^`]{1,500}+`|<(?:https?://|[\w.+-]++@)[^\s<>]{1,4000}+>",
    rf"(?<![A-Za-z])(?:[a-z][a-z+]{{1,15}}://|www\.|mailto:){_REST_OF_LINK}",
    rf"{_FIRST}(?:{SPACED_LETTER}|[_.+-]){{1,64}}+@(?:{SPACED_LETTER}|-)++(?:\.(?:{SPACED_LETTER}|-)++)++",
    rf"{_FIRST}(?:[A-Za-z0-9_-]++\.){{1,8}}(?:{_ENDINGS})(?![A-Za-z0-9])(?:/{_REST_OF_LINK})?",
    rf"{_FIRST}(?:[A-Z]:\\|\\\\|(?:~|\.\.?)?/(?=[\w.]))(?<![0-9]/){_REST_OF_LINK}",
    r"[$%#]?\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,200}+\}){0,200}+\}){0,200}+\}",
    r"\[\[[^\[\]]{1,200}+\]\]|\$[A-Za-z_]\w++|%[A-Z_]++%",
    r"(?<![0-9])%(?:\([\w.]++\)|\d++\$)?[-+0#]?\d*+(?:\.\d++)?l{0,2}[sdifu@](?![A-Za-z])|%\d(?!\d)|&#?\w{2,8};",
    rf"{_FIRST}[#@]\p{{L}}(?:{SPACED_LETTER}|_)*+",
    rf"{_FIRST}(?:[A-Za-z0-9]*+_[A-Za-z0-9_]++|--[a-z][a-z-]++)",
    # Codes and versions, such as A380, ISO-9001, 4K and v2.1.
    rf"{_FIRST}(?:[A-Za-z]++|[A-Z]++-|\d++[A-Z](?![a-z])|\d++[a-z]++(?=\d))(?:(?<=\d[A-Z])|(?=\d))"
    r"[A-Za-z0-9]*+(?:[.-](?=[A-Z]*+\d)[A-Za-z0-9]++)*+",
]
_NUMBER = (
    r"(?<!\d)(?!\d{1,3}(?:st|nd|rd|th|e|er|ème|º|ª)\b)"  # An ordinal is a word.
    r"(?:(?<![\w)])[-+−±#])?\p{Sc}?(?:\(\d{2,5}\) ?)?[\d¼-¾⅐-⅞]++(?:[.,:/'’–-]\d++| \d{3,}+(?!\d))*+"
    r"(?:[%‰\p{Sc}]|°[CF]?(?!\p{L}))?"
)
_SPAN = regex.compile(f"(?P<mark>{'|'.join(_MARKS)})|(?P<name>{'|'.join(_NAMES)})|(?P<number>{_NUMBER})")
_PLAIN = regex.compile(r"[A-Za-z](?:[A-Za-z ,'\"?!()]|[.;:](?= |$)|(?<=\w)-)*+")
_LETTER = regex.compile(r"\p{L}")
_COUNTS = regex.compile(r"count|num|total|amount|\bn\b|^%.*[diuf]$", regex.IGNORECASE)


class Span(NamedTuple):
    """A `number` or a `name` has a part in its sentence's grammar. A `mark` has none."""

    start: int
    end: int
    kind: Kind
    text: str
    """What stands for it in the translation."""


def find_spans(text: str) -> list[Span]:
    if _PLAIN.fullmatch(text):
        return []
    spans = []
    for match in _SPAN.finditer(text):
        found = match[0]
        is_number = match["number"] or (found[0] in "{$%" and _COUNTS.search(found))
        spans.append(Span(*match.span(), "mark" if match["mark"] else "number" if is_number else "name", found))
    return spans


def has_words(text: str, spans: list[Span]) -> bool:
    """Whether anything is left to translate."""
    starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(text)]
    return any(_LETTER.search(text, start, end) for start, end in zip(starts, ends, strict=True))


def whole(part: str) -> "regex.Pattern[str]":
    """Matches `part` where it is not inside a longer word or number."""
    return regex.compile(f"(?<!{_apart(part[0])}){regex.escape(part)}(?!{_apart(part[-1])})")


def count_whole(part: str, text: str) -> int:
    return len(whole(part).findall(text)) if part in text else 0


def _apart(edge: str) -> str:
    """What may not touch a part that has this character at its edge."""
    if edge.isdecimal():
        return r"\d|(?<=\d)[.,](?=\d)"
    return SPACED_LETTER if regex.match(SPACED_LETTER, edge) else "(?!)"
