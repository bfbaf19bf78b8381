"""SubRip and WebVTT. The libraries for them write a file anew, with other numbers and spacing, so we only mark it."""

import html
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import regex

from lightning_models.errors import InputError
from lightning_models.transformer.documents.formats.base import Part, Piece, Segment

_TIME = r"(?:\d++:)?\d++:\d++(?:[.,:]\d++)?"
_END = r"(?:\r\n|\r(?!\n)|\n)"
_TIMING = rf"[ \t]*+{_TIME}[ \t]*+-->[ \t]*+{_TIME}[^\r\n]*+"
# A cue's text ends at a blank line or, where that was forgotten, at the next cue.
_CUE = regex.compile(
    rf"(?<![^\r\n]){_TIMING}((?:{_END}(?![ \t]*+(?:[\r\n]|\Z)|(?:\d++[ \t]*+{_END})?{_TIMING})[^\r\n]++)*+)"
)
_LINE = regex.compile(r"\S(?:[^\r\n]*\S)?")
_MARKUP = regex.compile(r"(<(/?)([A-Za-z]*)[^<>]*(?<![<\s])>|\{\\[^{}]*\})")
_GOES_ON = regex.compile(r"[\p{L}\d,]$")
_NEW_SPEAKER = regex.compile(r"(?:<[^<>]*>)*(?:[-–—♪]|>>|&gt;&gt;|\p{Lu}[\p{Lu} .]+:)|<v[ .]")
_MOST_CUES = 4  # In one segment. Automatic subtitles have no punctuation at all.


def _pieces(line: str, unescape: Callable[[str], str]) -> Iterator[Piece]:
    done = 0
    for tag in _MARKUP.finditer(line):
        yield Piece("text", line[done : tag.start()], unescape(line[done : tag.start()]))
        yield Piece("close" if tag[2] else "open" if tag[3] else "mark", tag[0], (tag[3] or "").lower())
        done = tag.end()
    yield Piece("text", line[done:], unescape(line[done:]))


def _parse(text: str, escape: Callable[[str], str], unescape: Callable[[str], str]) -> list[Part]:
    """A sentence may go on over lines and, where there is no markup to cut through, over cues."""
    if not (cues := [*_CUE.finditer(text)]) and text.strip() and not text.startswith("WEBVTT"):
        raise InputError("has no cue, which starts with times such as 00:00:01,000 --> 00:00:02,000. Check its format.")
    groups, count = list[list[tuple[int, int]]](), 0
    for cue in cues:
        lines = [line.span() for line in _LINE.finditer(text, *cue.span(1))]
        for number, (start, end) in enumerate(lines):
            above = text[groups[-1][0][0] : groups[-1][-1][1]] if groups else ""
            is_plain = not _MARKUP.search(cue[1]) and not _MARKUP.search(above)
            continues = is_plain and count < _MOST_CUES and _GOES_ON.search(above) and text[start].islower()
            if (number or continues) and not _NEW_SPEAKER.match(text, start):
                groups[-1].append((start, end))
                count += not number
            else:
                groups.append([(start, end)])
                count = 1
    parts, done = list[Part](), 0
    for lines in groups:
        pieces = [*_pieces(text[slice(*lines[0])], unescape)]
        for (_, end), line in itertools.pairwise(lines):
            pieces += [Piece("gap", text[end : line[0]]), *_pieces(text[slice(*line)], unescape)]
        parts += [text[done : lines[0][0]], Segment.of(text[lines[0][0] : lines[-1][1]], pieces, escape)]
        done = lines[-1][1]
    return [*parts, text[done:]]


def parse_srt(text: str) -> list[Part]:
    return _parse(text, lambda words: words.replace("-->", "->"), str)


def parse_vtt(text: str) -> list[Part]:
    return _parse(text, partial(html.escape, quote=False), html.unescape)
