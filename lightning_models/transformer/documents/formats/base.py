"""A document as the file's own characters, with the runs of text among them that are to be translated."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import regex

from lightning_models.errors import InputError
from lightning_models.files.characters import UNSPACED
from lightning_models.files.text import MAX_LINE_LENGTH

LINE_END = regex.compile(r"\r\n?|\n")
_CUT = regex.compile(rf" (?=\p{{L}})|(?<=[{UNSPACED}\u3000-\u303f\uff01-\uff0f])(?=[{UNSPACED}])")
_FORMS = {"open": "<{}>", "close": "</{}>", "mark": "<{}/>", "break": "<br {}/>", "name": "{{{}}}"}


class Piece(NamedTuple):
    """A `name` has a part in its sentence's grammar, as inline code has. A `gap` is where the file wraps a line."""

    kind: Literal["text", "open", "close", "mark", "break", "name", "gap"]
    raw: str
    value: str = ""
    """A text's own characters, or an element's name."""


@dataclass
class Segment:
    """The model gets `text`, in which short codes stand for the inline markup. Protection keeps those."""

    raw: str
    text: str
    codes: dict[str, str]
    gaps: list[tuple[float, str]]
    """How far into the text each line ends, as a share, and what stands between it and the next."""
    escape: Callable[[str], str]
    guard: Callable[[str], str] = str
    """For the whole translation, as it will stand in the file."""

    @classmethod
    def of(cls, raw: str, pieces: Iterable[Piece], escape: Callable[[str], str] = str) -> "Segment":
        pieces = list(pieces)
        plain, stem = "".join(piece.value for piece in pieces if piece.kind == "text"), "g"
        while regex.search(rf"[<{{/ ]{stem}\d", plain):
            stem += "g"
        text, codes, gaps, opened = "", dict[str, str](), list[tuple[int, str]](), list[tuple[str, int]]()
        for number, piece in enumerate(pieces):
            if piece.kind == "text":
                text += piece.value
            elif piece.kind == "gap":
                gaps.append((len(text), piece.raw))
                text += " "
            else:
                opened += [(piece.value, number)] * (piece.kind == "open")
                own = [entry for entry in opened if entry[0] == piece.value] if piece.kind == "close" else []
                if own:
                    number = opened.pop(opened.index(own[-1]))[1]
                codes[code := _FORMS[piece.kind].format(f"{stem}{number}")] = piece.raw
                text += code
        if len(text) > MAX_LINE_LENGTH:
            raise InputError(f"has a paragraph of over {MAX_LINE_LENGTH:,} characters. Split it.")
        return cls(
            raw, " ".join(LINE_END.split(text)).strip(), codes, [(x / len(text), gap) for x, gap in gaps], escape
        )

    def written(self, translation: str) -> str:
        """On as many lines as the source, in the same proportions, as far as its words allow."""
        pattern = "|".join(map(regex.escape, self.codes)) or "(?!)"
        inside = {
            place for code in regex.finditer(pattern, translation) for place in range(code.start() + 1, code.end())
        }
        cuts, lines, done = [cut for cut in _CUT.finditer(translation) if cut.start() not in inside], [], 0
        for number, (share, gap) in enumerate(self.gaps):
            spare = cuts[: max(len(cuts) - (len(self.gaps) - number - 1), 1)]
            if cut := min(spare, key=lambda cut: abs(cut.start() - share * len(translation)), default=None):
                lines.append((translation[done : cut.start()], gap))
                cuts, done = cuts[cuts.index(cut) + 1 :], cut.end()
            elif gap.strip(" \t\r\n>"):  # It is the next cue's timing, and each cue needs some text.
                lines.append((translation[done:] or "…", gap))
                done = len(translation)
        lines.append((translation[done:] or "…" * bool(lines), ""))
        parts = ((regex.split(f"({pattern})", line), gap) for line, gap in lines)
        return self.guard(
            "".join("".join(self.codes.get(x) or self.escape(x) for x in some) + gap for some, gap in parts)
        )


@dataclass
class Entry:
    """It stays as it is unless one of its segments changes. Then its `parts` take its place."""

    raw: str
    parts: list[str | Segment]


Part = str | Segment | Entry


@dataclass
class Document:
    parts: list[Part]
    segments: list[Segment] = field(init=False)

    def __post_init__(self) -> None:
        self.segments = [segment for part in self.parts for segment in _segments(part)]

    @property
    def texts(self) -> list[str]:
        return [segment.text for segment in self.segments]

    @property
    def line_numbers(self) -> list[int]:
        """Where each segment starts, from 0."""
        raws = [part if isinstance(part, str) else part.raw for part in self.parts]
        ends = [match.end() for match in LINE_END.finditer("".join(raws))]
        starts = zip(self.parts, itertools.accumulate(map(len, raws), initial=0), strict=False)
        return [bisect.bisect_right(ends, start) for part, start in starts for _ in _segments(part)]

    def written(self, translations: Sequence[str]) -> str:
        """A segment whose translation is its text keeps its characters. So does one that has got none."""
        pairs = zip(self.segments, translations, strict=True)
        new = {id(one): one.written(text.strip()) for one, text in pairs if text.strip() not in ("", one.text)}

        def write(part: Part) -> str:
            if isinstance(part, Entry) and any(id(inner) in new for inner in part.parts):
                return "".join(map(write, part.parts))
            return part if isinstance(part, str) else new.get(id(part), part.raw)

        return "".join(map(write, self.parts))


def _segments(part: Part) -> Iterator[Segment]:
    return (one for one in (part.parts if isinstance(part, Entry) else [part]) if isinstance(one, Segment))
