"""Translation memories: TMX, and XLIFF 1 and 2. Both are streamed."""

import functools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from lightning_models.core.reporting import first_few
from lightning_models.errors import InputError
from lightning_models.files.kinds import kind_of
from lightning_models.files.text import opened
from lightning_models.transformer.parallel.pairs import Languages, NumberedPair, on_one_line, runs_backwards
from lightning_models.transformer.text.languages import closest_languages

MEMORY_SUFFIXES = (".tmx", ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff", ".xml")
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES = ("bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec")
"""They stand for the original document's markup. The others, such as `hi`, `g`, `pc` and `mrk`, enclose text."""
_UNTRANSLATED = ("new", "needs-translation")  # XLIFF 1's states for a target that is a mere copy.


def _tag(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _pieces(element: Any) -> Iterator[str]:
    yield element.text or ""
    for child in element:
        if _tag(child) not in _CODES:
            yield from _pieces(child)
        elif _tag(child) in ("ph", "x"):
            yield "\0"  # It may be all that parts two words, as a line break does.
        yield child.tail or ""


def _text(element: Any) -> str:
    first, *rest = ("" if element is None else "".join(_pieces(element))).split("\0")
    for piece in rest:
        first += " " + piece if first[-1:].strip() and piece[:1].isalnum() else piece
    return on_one_line(first)


def _elements(path: Path, tags: Collection[str]) -> Iterator[Any]:
    """Each once it is whole, and then it is dropped. No DTD or entity is fetched."""
    try:
        with opened(path) as stream:
            options = {"resolve_entities": "internal", "remove_comments": True, "remove_pis": True}
            for _, element in etree.iterparse(stream, tag=[f"{{*}}{tag}" for tag in tags], **options):
                yield element
                element.clear()
                for done in (element, *element.iterancestors()):
                    while done.getprevious() is not None:
                        del done.getparent()[0]
    except etree.XMLSyntaxError as error:
        if (kind := kind_of(path)) and not kind.startswith(("a TMX", "an X", "a gzip")):
            raise InputError(f"{path} is {kind}, and not TMX or XLIFF. Give it its own ending.") from None
        raise InputError(f"{path} is not well-formed XML ({error.msg}). Export it again, or mend that line.") from None


@functools.lru_cache(1024)
def _variants(known: tuple[str, ...], languages: Languages, own_source: str) -> tuple[str, str] | None:
    """Among two varieties that fit alike, the memory's own source language is taken, and else the first by name."""
    sources, targets = (
        sorted(closest_languages(code, known), key=lambda x: (x != own_source, x)) for code in languages
    )
    return next(((source, target) for source in sources for target in targets if source != target), None)


def _tmx_pair(unit: Any, languages: Languages, own_source: str, seen: set[str]) -> NumberedPair | None:
    """A unit that lacks one of the languages is no pair."""
    segments = {(x.get(_XML_LANG) or x.get("lang") or "").lower(): x.find("{*}seg") for x in unit.iterfind("{*}tuv")}
    seen.update(segments)
    if (found := _variants(tuple(segments), languages, own_source)) is None:
        return None
    return unit.sourceline, _text(segments[found[0]]), _text(segments[found[1]])


def _xliff_pair(unit: Any, languages: Languages, is_reversed: bool, path: Path) -> NumberedPair | None:
    above = [unit, *unit.iterancestors()]
    source, target = unit.find("{*}source"), unit.find("{*}target")
    is_locked = next(filter(None, (one.get("translate") for one in above)), "yes") == "no"
    if target is None or is_locked or target.get("state") in _UNTRANSLATED:
        return None
    names = ("source-language", "srcLang"), ("target-language", "trgLang")
    own_source, own_target = (next(filter(None, (x.get(n) for x in above for n in both)), None) for both in names)
    backwards = _cached_direction((own_source, own_target or target.get(_XML_LANG)), languages, path)
    source, target = (target, source) if (is_reversed if backwards is None else backwards) else (source, target)
    return unit.sourceline, _text(source), _text(target)


_cached_direction = functools.lru_cache(64)(runs_backwards)


def read_memory(path: Path, languages: Languages, is_reversed: bool = False) -> Iterator[NumberedPair]:
    """The translated units, without their inline codes. `is_reversed` serves a file that names no language."""
    own_source, seen, count = "", set[str](), 0
    for element in _elements(path, ("header", "tu", "trans-unit", "segment")):
        if (tag := _tag(element)) == "header":
            own_source = element.get("srclang", "").lower()
            continue
        if tag == "tu":
            pair = _tmx_pair(element, languages, own_source, seen)
        else:
            pair = _xliff_pair(element, languages, is_reversed, path)
        if pair is not None:
            count += 1
            yield pair
    if seen and not count:
        raise InputError(
            f"{path} has no unit in both {languages[0]} and {languages[1]}. Its languages are "
            f"{first_few(sorted(seen))}. Set --data.source_lang and --data.target_lang."
        )
    if not count:
        raise InputError(f"{path} is XML without a translated unit of TMX or XLIFF. Export it as one of those.")
