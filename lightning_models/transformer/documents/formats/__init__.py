"""Files whose structure a translation must keep. Each parser marks the text in the file's own characters."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from lightning_models.core.settings import suggest
from lightning_models.errors import InputError
from lightning_models.transformer.documents.formats.base import Document, Part
from lightning_models.transformer.documents.formats.gettext import parse_po
from lightning_models.transformer.documents.formats.html import parse_html
from lightning_models.transformer.documents.formats.markdown import parse_markdown
from lightning_models.transformer.documents.formats.subtitles import parse_srt, parse_vtt

Format = Literal["markdown", "html", "srt", "vtt", "po"]
MAX_DOCUMENT_LENGTH = 20_000_000
"""In characters."""
_PARSERS: dict[str, Callable[[str], list[Part]]] = {
    "markdown": parse_markdown,
    "html": parse_html,
    "srt": parse_srt,
    "vtt": parse_vtt,
    "po": parse_po,
}
_ENDINGS: dict[str, Format] = {
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".po", ".pot"), "po"),
    ".srt": "srt",
    ".vtt": "vtt",
}


def format_of(path: Path) -> Format | None:
    return _ENDINGS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def parse(text: str, format: Format, origin: object = "The text") -> Document:
    if format not in _PARSERS:
        raise InputError(f"There is no format {format!r}. {suggest(str(format), _PARSERS)}")
    if len(text) > MAX_DOCUMENT_LENGTH:
        raise InputError(f"{origin} has over {MAX_DOCUMENT_LENGTH:,} characters. Split it.")
    body = text.removeprefix("\ufeff")
    try:
        return Document([text[: len(text) - len(body)], *_PARSERS[format](body)])
    except InputError as error:
        raise InputError(f"{origin} {error}") from None
