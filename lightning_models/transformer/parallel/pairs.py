"""What the readers of parallel text share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lightning_models.errors import InputError
from lightning_models.transformer.text.languages import language_distance

Languages = tuple[str, str]
Pair = tuple[str, str]
NumberedPair = tuple[int, str, str]
"""The line or row in which it starts, its source and its target."""


@dataclass(frozen=True)
class Rereadable:
    read: Callable[[], Iterator[NumberedPair]]

    def __iter__(self) -> Iterator[NumberedPair]:
        return self.read()


def on_one_line(text: str) -> str:
    """A line break inside a cell or a segment parts words, and no more."""
    if "\n" not in text and "\r" not in text:
        return text
    return " ".join(filter(None, map(str.strip, text.replace("\r", "\n").split("\n"))))


def runs_backwards(stated: tuple[str | None, str | None], languages: Languages, origin: object) -> bool | None:
    """Whether a bilingual file's target is our source. None if it does not tell, and other languages are refused."""
    distances = {}
    for is_reversed, wanted in ((False, languages), (True, languages[::-1])):
        known = [language_distance(ours, own) for ours, own in zip(wanted, stated, strict=True) if own]
        if None not in known:
            distances[is_reversed] = sorted(filter(None, known))
    if not any(stated) or languages == ("source", "target"):
        return None
    if not distances:
        raise InputError(
            f"{origin} translates {stated[0] or 'its sources'} into {stated[1] or 'its targets'}, and not "
            f"{languages[0]} and {languages[1]}. Set --data.source_lang and --data.target_lang, or give another."
        )
    return min(distances, key=distances.__getitem__)
