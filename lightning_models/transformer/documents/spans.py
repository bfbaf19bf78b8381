"""The parts of a text that are not to be translated: numbers, links, placeholders, markup and emoji."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import regex

from lightning_models.files.characters import SPACED_LETTER, UNSPACED

Kind = Literal["number", "name", "mark"]
Range = tuple[int, int]
_PICTURE = r"[\p{Extended_Pictographic}\p{Regional_Indicator}\p{So}\p{Co}\u2190-\u21ff•‣◦⁃]|[#*0-9]\ufe0f?\u20e3"
_IN_LINK = rf"[^\s<>\"“”«»()\[\]{UNSPACED}\u3000-\u303f\uff00-\uff65\p{{Extended_Pictographic}}]"
_REST_OF_LINK = rf"(?:{_IN_LINK}|\({_IN_LINK}*+\)){{0,4000}}(?<![.,;:!?'’*])"
_FIRST = rf"(?<!{SPACED_LETTER}|[_.@/\\-])"  # So that no pattern starts again within a word.
_ENDINGS = (
    "com|org|net|edu|gov|info|io|ai|dev|app|co|eu|de|uk|fr|ch|nl|ru|cn|jp"
    "|txt|pdf|docx?|xlsx?|pptx?|csv|json|xml|ya?ml|html?|md|py|js|png|jpe?g|gif|svg|mp[34]|zip|exe"
    "|(?<=\\w\\w\\.)[cho]|[ch]pp|cc|rs|java|ts|css|sh|so|dll|conf|cfg|ini|toml|log|lock|tar|gz|xz|deb|rpm|po|wav"
)
_WIDTH = r"(?:\d++|\*(?:\d++\$)?)?"
_CONVERSION = (
    rf"[-+0#']{{0,4}}+{_WIDTH}(?:\.{_WIDTH})?(?:(?:hh|ll|[hlLqjzt])(?=[diouxXcsnfeEgG]))?(?:[A-Za-z@]|<PRI\w++>)"
)
_UNITS = (
    r"[kcmµnd]?m[²³]?|[kmµ]?g|[mcd]?[lL]|[KMGTP]i?B|kB|[kMG]?(?:Hz|bit|bps|Wh?|V)|m?Ah|[mµn]?s|min|h|km/h|m/s|mph|rpm"
    r"|fps|dpi|px|pt|dB|ft|lbs?|oz|k?cal|EUR|USD|GBP|CHF"
)
_MARKS = [
    r"<!--.{0,2000}?-->",
    r"""</?[A-Za-z][\w:.-]*+(?:\s(?:[^<>"']|"[^"]{0,4000}+"|'[^']{0,4000}+'){0,4000}+)?/?>|</?\d+/?>""",
    r"\[/?(?:[biu]|url|code|quote|color|size)(?:=[^\]\s]{1,2000}+)?\]|\{\\[^{}]{1,200}+\}",
    r"!?\[(?=[^\[\]]{1,500}+\]\([^\s()]{1,4000}+\))|\]\([^\s()]{1,4000}+\)",
    r"\*{2,3}|~~|(?<!\S)__(?=\w++ )|(?<!\S)\*(?=\w)|(?<=\w)\*(?!\w)|\\[nrt](?![a-z])|&nbsp;",
    r"^(?:[-*+>–—]|#{1,6}|\d{1,3}[.)])(?= \W{0,3}\p{Lu})|^(?:[-*+>]|#{1,6})(?= )|^-(?=\p{Lu}\p{Ll})",
    r"(?<!\S)(?:\||[<>=!]=|[-=]>|[<>=+])(?!\S)",
    r"(?<!\S)(?:[:;]-?[()DP]|<3|:[a-z_]{2,40}+:)(?![^\s.,!?])",
    rf"(?:(?!°)(?={_PICTURE})\X)++",
]
_SUFFIXES = r"(?:[.+~-](?=[A-Za-z]*+\d|(?:x|alpha|beta|dev|rc)\b)[A-Za-z0-9]++)*+"
_NAMES = [
    r"`[^`]{1,500}+(?<![\s\\])`|<(?:https?://|[\w.+-]++@)[^\s<>]{1,4000}+>",
    rf"(?<![A-Za-z])(?:[a-z][a-z+]{{1,15}}://|www\.|mailto:){_REST_OF_LINK}",
    rf"{_FIRST}(?:{SPACED_LETTER}|[_.+-]){{1,64}}+@(?:{SPACED_LETTER}|-)++(?:\.(?:{SPACED_LETTER}|-)++)++",
    rf"{_FIRST}\.?(?:[A-Za-z0-9_.*-]++[/\\]){{0,20}}(?:(?:[A-Za-z0-9_-]++|\*)\.){{1,8}}(?:{_ENDINGS})(?![A-Za-z0-9])"
    rf"(?:/{_REST_OF_LINK})?",
    rf"{_FIRST}(?:[A-Z]:\\|\\\\|(?:~|\.\.?)?/(?=[\w.]))(?<![0-9]/){_REST_OF_LINK}",
    r"[$%#]?\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,200}+\}){0,200}+\}){0,200}+\}",
    r"\[\[[^\[\]]{1,200}+\]\]|\$[A-Za-z_]\w++|%[A-Z_]++%",
    rf"(?<![0-9])%(?:(?:\([\w.]++\)|\d++\$)?{_CONVERSION}|\d(?!\d))|%%|&#?\w{{2,8}};",
    rf"{_FIRST}[#@]\p{{L}}(?:{SPACED_LETTER}|_)*+",
    rf"{_FIRST}(?:[A-Za-z0-9]*+_[A-Za-z0-9_]++|[a-z]++[A-Z][a-z]\w*+|[A-Za-z]\w*+(?:::\w++)++|[A-Za-z]\w*+(?=\(\)))(?:\(\))?",
    rf"{_FIRST}(?<![\w%)\]}}>])(?:--[A-Za-z][\w-]*+|-(?:[a-z][a-z0-9]*+|[A-Z]\w*+)(?![\p{{L}}'’]))(?:=[\w/-]++)?",
    # Codes and versions, such as A380, ISO-9001, 4K and v2.1.
    rf"{_FIRST}(?:[A-Za-z]++|[A-Z]++-|\d++[A-Z](?![a-z])|\d++[a-z]++(?=\d))"
    rf"(?:(?<=\d[A-Z])|(?=\d))[A-Za-z0-9]*+{_SUFFIXES}",
    rf"{_FIRST}(?:0x\p{{AHex}}++|\d++(?:\.\d++)*+"
    rf"(?=\.x\b|(?<=\.\d+)[-+~.]?(?:rc|alpha|beta|dev|pre|post)(?![a-z]))\w*+{_SUFFIXES})",
]
_NUMBER = (
    r"(?<!\d)(?:[≤≥≈~±<>§] ?)?(?:(?<![\w)])[-+−#]|\p{Sc} ?)?\p{Sc}?"
    # A telephone number has groups of any length.
    r"(?:(?:(?<=\+)\d++|0\d++|\(\d{2,5}\))(?:[ /-]\d++|[ ]?\(\d++\)|(?<=\))\d++)++"
    r"|[\d¼-¾⅐-⅞]++(?:[.,:/'’–-]\d++| \d{3,}+(?!\d))*+)"
    rf"(?: ?(?:%(?![\w%(.*#+-]*+[A-Za-z%])|[‰\p{{Sc}}](?! ?\d)|°[CF]?(?!\p{{L}}))"
    rf"|(?:(?<!0)|(?!s)) ?(?:{_UNITS})(?![\w'’-]))?"
)
_SYMBOL = r"(?![\x00-\x7f])[\p{Sm}§¶⁇]|\p{Sc}|(?<= )%(?!\S)"  # ⁇ is sentencepiece's <unk>.
_SPAN = regex.compile(
    f"(?P<mark>{'|'.join(_MARKS)})|(?P<name>{'|'.join(_NAMES)})|(?P<number>{_NUMBER})|(?P<mark>{_SYMBOL})"
)
# Most sentences match this, which is much quicker.
_PLAIN = regex.compile(r"[\"„“]?(?:\p{Lu}*+[\p{Ll}\p{Lo}\p{M}]*+(?:[ ,'’\"„“”?!，。]|[.;:](?= |$)|(?<=\p{L})-|$))*+")
_JOINT = regex.compile(r"[-./:@=_+x]{0,3}")
_POSITIONAL = regex.compile(rf"%%|(?<![0-9])(%{_CONVERSION})|(?<!\{{)(\{{(?:[:!][^{{}}]*+)?\}})")
_SPACED, _CASED = regex.compile(SPACED_LETTER), regex.compile(r"\p{LC}")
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
    spans: list[Span] = []
    for match in _SPAN.finditer(text):
        found = match[0]
        is_number = match["number"] or (found[0] in "{$%" and _COUNTS.search(found))
        span = Span(*match.span(), "mark" if match["mark"] else "number" if is_number else "name", found)
        if spans and "mark" not in (span.kind, spans[-1].kind) and _JOINT.fullmatch(text, spans[-1].end, span.start):
            last = spans.pop()  # As in %s:%d or %dx%d.
            span = Span(
                last.start, span.end, last.kind if last.kind == span.kind else "name", text[last.start : span.end]
            )
        spans.append(span)
    return spans


def has_words(text: str, spans: list[Span]) -> bool:
    """Whether anything is left to translate."""
    starts, ends = [0, *(span.end for span in spans)], [*(span.start for span in spans), len(text)]
    return any(_LETTER.search(text, start, end) for start, end in zip(starts, ends, strict=True))


def positional_placeholders(text: str) -> list[str]:
    """Those that take their values in order, as `%s` and `{}` do."""
    return [found for match in _POSITIONAL.finditer(text) if (found := match[1] or match[2])]


def _runs_on(edge: str, beyond: str, is_start: bool) -> bool:
    """Whether a part's first or last character makes one word or number with the characters `beyond` it."""
    if edge.isdecimal():  # An ending may follow a number, as in "1990er".
        is_glued = _CASED.match(beyond) and (is_start or beyond[0].isupper())
        return bool(is_glued) or beyond[:1].isdecimal() or (beyond[:1] in (".", ",") and beyond[1:].isdecimal())
    return bool(_SPACED.match(edge) and _SPACED.match(beyond))


def occurrences(part: str, text: str) -> Iterator[Range]:
    """Where `part` stands, and not inside a longer word or number. A lone hyphen between letters does not count."""
    start = text.find(part)
    while start >= 0:
        before, after = text[max(start - 2, 0) : start][::-1], text[(end := start + len(part)) : end + 2]
        is_placeholder = part[0] == "%"  # A letter may follow its own.
        is_inside = _runs_on(part[0], before, True) or (not is_placeholder and _runs_on(part[-1], after, False))
        if is_inside or (part[0] == "-" and not part[1:2].isdecimal() and before[:1].isalnum()):
            start = text.find(part, start + 1)
        else:
            yield start, end
            start = text.find(part, end)


def count_whole(part: str, text: str) -> int:
    return len([*occurrences(part, text)])
