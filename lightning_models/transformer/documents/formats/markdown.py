"""Markdown: CommonMark, with tables, strikethrough, footnotes, formulas and front matter."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import regex
from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

from lightning_models.transformer.documents.formats.base import LINE_END, Part, Piece, Segment
from lightning_models.transformer.documents.formats.html import Scope, joined_names, parse_html

_RULES = {"backticks": "backtick", "link": "link", "image": "image", "autolink": "autolink", "escape": "escape"}
_LEADS = regex.compile(r"\[[ xX]\]\s+|\[![A-Z]+\]\s*")  # A task's box, and GitHub's alerts.
_TRAILS = regex.compile(r"\s*\{#[\w-]+\}$")  # A heading's anchor.
_STARTS_BLOCK = regex.compile(r"^(?:\d{1,9}(?=[.)](?: |$))|(?=[-+*](?: |$)|#{1,6}(?: |$)|>))")


def _keeping_source(rule: Callable[[StateInline, bool], bool]) -> Callable[[StateInline, bool], bool]:
    """The parser gives a link or an image in normal form. Its last token is to have the file's own characters."""

    def keeping(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        if (is_match := rule(state, silent)) and len(state.tokens) > count:
            last, raw = state.tokens[-1], state.src[start : state.pos]
            if rule is rules_inline.link:
                end = state.md.helpers.parseLinkLabel(state, start) - start
                raw = f"][{raw[1:end]}]" if raw[end:] in ("]", "][]") else raw[end:]  # Its text was its label too.
            last.meta["raw"] = raw
        return is_match

    return keeping


@functools.cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable("text_join").use(front_matter_plugin)
    parser.use(footnote_plugin, inline=False, move_to_end=False)
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, allow_blank_lines=False)
    for name, function in _RULES.items():
        parser.inline.ruler.at(name, _keeping_source(getattr(rules_inline, function)))
    return parser


def _pieces(tokens: list[Token], gaps: list[str], scope: Scope, escapes: dict[str, str]) -> Iterator[Piece]:
    """`gaps` are what stands between the lines. `escapes` is given the characters that the source has escaped."""
    left, is_autolink = iter(gaps), False
    for token in tokens:
        kind, _, side = token.type.rpartition("_")
        raw = token.meta.get("raw") or token.markup or token.content
        known: dict[str, Any] = {
            "math_inline": f"${token.content}$",
            "footnote_ref": f"[^{token.meta.get('label')}]",
            "link_open": "[",
            "softbreak": "\n",
            "hardbreak": raw.rstrip(" \t") or "  \n",
        }
        raw = regex.sub("\n", lambda _: next(left, "\n"), known.get(token.type, raw))
        is_autolink = (token.markup == "autolink" and side == "open") or (is_autolink and token.type == "text")
        if is_autolink:
            continue
        if token.type == "html_inline":
            yield from (Piece("mark", x) if isinstance(x, str) else x for x in scope.pieces(raw))
        elif scope.is_locked or token.markup == "autolink" or token.type in ("code_inline", "math_inline"):
            yield Piece("name", raw)
        elif token.type in ("text", "text_special"):
            escapes |= {token.content: raw} if token.type == "text_special" and token.content.isascii() else {}
            yield Piece("text", raw, token.content)
        else:
            kinds: dict[str, Any] = {"softbreak": "gap", "hardbreak": "break", "open": "open", "close": "close"}
            yield Piece(kinds.get(token.type) or kinds.get(side, "mark"), raw, kind)


def _segment(raw: str, content: str, gaps: list[str], env: Any, scope: Scope, is_cell: bool) -> Part:
    escapes = {"|": r"\|"} if is_cell else {}
    (inline,) = _parser().parseInline(content, env)
    pieces = joined_names([*_pieces(inline.children or [], gaps, scope, escapes)])
    if not any(piece.kind == "text" and any(map(str.isalpha, piece.value)) for piece in pieces):
        return raw
    pieces = [piece._replace(raw=piece.raw.replace("|", r"\|")) if is_cell else piece for piece in pieces]
    table = str.maketrans({character: raw for character, raw in escapes.items() if len(character) == 1})
    segment = Segment.of(raw, pieces, lambda text: text.translate(table))
    segment.guard = lambda text: _STARTS_BLOCK.sub(lambda start: start[0] + "\\", text)
    return segment


def _places(text: str, lines: list[str], starts: list[int], done: int) -> list[tuple[int, int]] | None:
    """Where each of a block's `lines` stands. Each ends its line of the file, but a heading's or a cell's need not."""
    places = []
    for line, first, end in zip(lines, starts, starts[1:], strict=False):
        place = text.rfind(line, first, end) if len(lines) > 1 else text.find(line, max(first, done), end)
        if place < 0:
            return None
        places.append((place, place + len(line)))
    return places


def parse_markdown(text: str) -> list[Part]:
    starts = [0, *(match.end() for match in LINE_END.finditer(text)), len(text)]
    parts, done, cursor, scope = list[Part](), 0, 0, Scope()
    tokens = _parser().parse(text, env := dict[str, Any]())
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type not in ("inline", "html_block") or not token.map or not token.content:
            continue
        own = starts[token.map[0] : token.map[1] + 1]
        if token.type == "html_block":
            parts += [text[done : own[0]], *parse_html(text[own[0] : own[-1]], scope)]
            done = cursor = own[-1]
            continue
        is_cell = before is not None and before.tag in ("td", "th")
        content = token.content.replace("|", r"\|") if is_cell else token.content
        if (places := _places(text, [line.strip(" \t") for line in content.split("\n")], own, cursor)) is None:
            continue
        gaps = [text[end:start].lstrip(" \t") for (_, end), (start, _) in itertools.pairwise(places)]
        start, cursor = places[0][0], places[-1][1]
        lead, trail = _LEADS.match(text, start, cursor), _TRAILS.search(text, start, cursor)
        inner = _TRAILS.sub("", _LEADS.sub("", token.content, 1) if lead else token.content)
        gaps = gaps[len(gaps) - inner.count("\n") :]
        first, last = lead.end() if lead else start, trail.start() if trail else cursor
        first = max(first, places[len(places) - 1 - len(gaps)][0])
        if first < last:
            parts += [text[done:first], _segment(text[first:last], inner, gaps, env, scope, is_cell)]
            done = last
    return [*parts, text[done:]]
