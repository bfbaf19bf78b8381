"""HTML. The standard library's parser tells where each tag stands, so all but the text stays as it was written."""

import html
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from html.parser import HTMLParser
from typing import Any

import regex

from lightning_models.transformer.documents.formats.base import Part, Piece, Segment

_CODE = {"code", "kbd", "samp", "var", "tt", "math", "svg"}
_NO_TEXT = _CODE | {"script", "style", "pre", "textarea", "xmp"}
_INLINE = _CODE | {
    *[
        "a",
        "abbr",
        "b",
        "bdi",
        "bdo",
        "big",
        "br",
        "cite",
        "data",
        "del",
        "dfn",
        "em",
        "font",
        "i",
        "img",
        "input",
        "ins",
        "label",
        "mark",
        "q",
        "s",
        "small",
    ]
}
_INLINE |= {*["span", "strike", "strong", "sub", "sup", "time", "u", "wbr"]}
_VOID = {
    *["area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr"]
}
_ENDED_BY = {
    "p": {
        *[
            "p",
            "div",
            "ul",
            "ol",
            "dl",
            "table",
            "pre",
            "blockquote",
            "h1",
            "h2",
            "h3",
            "h4",
            "h5",
            "h6",
            "hr",
            "section",
            "form",
        ]
    },
    "dt": {"dt", "dd"},
    "dd": {"dt", "dd"},
    "td": {"td", "th", "tr"},
    "th": {"td", "th", "tr"},
    **{name: {name} for name in ("li", "tr", "option")},
}
"""The elements whose end tag may be left out, and the start tags that then end them."""
_WRAP = regex.compile(r"([ \t]*[\r\n][ \t\r\n]*)")
_DEEPEST = 512  # As in browsers.
_Event = tuple[str, int, str, dict[str, Any]]
"""What is there, where it starts, its tag, and its attributes."""


class _Events(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__(convert_charrefs=True)
        self._line_starts = [0, *(match.end() for match in regex.finditer("\n", text))]
        self.events: list[_Event] = []
        self.feed(text)
        self.close()

    def _note(self, kind: str, tag: str = "", attributes: Any = ()) -> None:
        line, column = self.getpos()
        if kind != "text" or not self.events or self.events[-1][0] != "text":
            self.events.append((kind, self._line_starts[line - 1] + column, tag, dict(attributes)))

    def handle_starttag(self, tag: str, attrs: Any) -> None:
        self._note("empty" if tag in _VOID else "start", tag, attrs)

    def handle_startendtag(self, tag: str, attrs: Any) -> None:
        self._note("empty", tag)

    def handle_endtag(self, tag: str) -> None:
        self._note("end", tag)

    def handle_data(self, data: str) -> None:
        self._note("text")

    def handle_comment(self, data: str) -> None:
        self._note("comment")

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """The parser knows SGML's keywords alone, and fails on others. To a browser all are comments."""
        return self.parse_bogus_comment(i)


class Scope:
    """The open elements, and whether the text in them is to be left alone. Markdown's HTML shares one."""

    def __init__(self) -> None:
        self._open: list[tuple[str, bool]] = []

    @property
    def is_locked(self) -> bool:
        return bool(self._open) and self._open[-1][1]

    def _start(self, tag: str, attributes: dict[str, Any]) -> None:
        while self._open and tag in _ENDED_BY.get(self._open[-1][0], ()):
            self._open.pop()
        stated = "no" if "notranslate" in (attributes.get("class") or "").split() else attributes.get("translate", "?")
        is_locked = {"no": True, "yes": False, "": False}.get((stated or "").lower(), self.is_locked or tag in _NO_TEXT)
        if tag not in _VOID and len(self._open) < _DEEPEST:
            self._open.append((tag, is_locked or tag in ("script", "style")))

    def _end(self, tag: str) -> None:
        if places := [number for number, (name, _) in enumerate(self._open) if name == tag]:
            del self._open[places[-1] :]

    def pieces(self, text: str) -> Iterator[Piece | str]:
        """A string is what no sentence runs across: a block's tag, or a locked block's contents."""
        events = _Events(text).events
        starts = [0, *(start for _, start, *_ in events[1:]), len(text)]
        if not events:
            yield text
        for (kind, _, tag, attributes), (start, end) in zip(events, itertools.pairwise(starts), strict=False):
            raw, was_locked = text[start:end], self.is_locked
            if kind == "start":
                self._start(tag, attributes)
            elif kind == "end":
                self._end(tag)
            if tag and tag not in _INLINE:
                yield raw
            elif was_locked or self.is_locked:
                yield self.locked(raw)
            elif kind == "text":
                parts = _WRAP.split(raw)
                yield from (
                    Piece("gap", x) if n % 2 else Piece("text", x, html.unescape(x)) for n, x in enumerate(parts) if x
                )
            else:
                kinds: dict[str, Any] = {"start": "open", "end": "close"}
                yield Piece(kinds.get(kind, "break" if tag == "br" else "mark"), raw, tag)

    def locked(self, raw: str) -> Piece | str:
        outermost = next(
            (tag for tag, _ in reversed([*itertools.takewhile(lambda x: x[1], reversed(self._open))])), "a"
        )
        return Piece("name", raw) if outermost in _INLINE else raw


def joined_names(pieces: Sequence[Piece]) -> list[Piece]:
    """A locked element's tags and text are one name."""
    runs = [(is_name, [*run]) for is_name, run in itertools.groupby(pieces, lambda piece: piece.kind == "name")]
    return [x for is_name, run in runs for x in ([Piece("name", "".join(x.raw for x in run))] if is_name else run)]


def _is_blank(piece: Piece) -> bool:
    return piece.kind == "gap" or (piece.kind == "text" and not piece.raw.strip(" \t"))


def _between_links(pieces: list[Piece]) -> list[list[Piece]]:
    """A menu's links have no words between them, and each is a text of its own."""
    runs, depth = [list[Piece]()], 0
    for piece in pieces:
        is_link = piece.value in ("a", "label")
        if not depth and piece.kind == "text" and any(map(str.isalpha, piece.value)):
            return [pieces]
        runs += [[]] * (is_link and piece.kind == "open" and not depth)
        depth += is_link * ((piece.kind == "open") - (piece.kind == "close" and depth > 0))
        runs[-1].append(piece)
        runs += [[]] * (is_link and piece.kind == "close" and not depth)
    return runs


def _parts(pieces: list[Piece]) -> Iterator[Part]:
    """The markup before the first word and after the last stays outside, if it has no partner among the words."""
    if not (filled := [n for n, x in enumerate(pieces) if x.kind in ("text", "name") and not _is_blank(x)]):
        yield "".join(piece.raw for piece in pieces)
        return
    first, end = filled[0], filled[-1] + 1
    depths = [*itertools.accumulate(((x.kind == "open") - (x.kind == "close") for x in pieces[first:end]), initial=0)]
    opens = [n for n in reversed(range(first)) if pieces[n].kind == "open"][: -min(depths)]
    closes = [n + 1 for n in range(end, len(pieces)) if pieces[n].kind == "close"][: depths[-1] - min(depths)]
    first, end = min([first, *opens]), max([end, *closes])
    before, raw, after = ("".join(x.raw for x in run) for run in (pieces[:first], pieces[first:end], pieces[end:]))
    core, start = raw.strip(" \t"), len(raw) - len(raw.lstrip(" \t"))
    has_words = any(piece.kind == "text" and any(map(str.isalpha, piece.value)) for piece in pieces)
    yield before + raw[:start]
    yield Segment.of(core, pieces[first:end], partial(html.escape, quote=False)) if has_words else core
    yield raw[start + len(core) :] + after


def parse_html(text: str, scope: Scope | None = None) -> list[Part]:
    parts: list[Part] = []
    for is_block, run in itertools.groupby((scope or Scope()).pieces(text), lambda piece: isinstance(piece, str)):
        own: list[Any] = [*run]
        parts += own if is_block else [part for some in _between_links(joined_names(own)) for part in _parts(some)]
    return parts
