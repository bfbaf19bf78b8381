"""From which language into which a model translates, and the tokens that tell it so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_models.core.checks import FINE_TUNE_HINT
from lightning_models.core.reporting import first_few
from lightning_models.core.settings import suggest
from lightning_models.errors import InputError
from lightning_models.transformer.text.languages import closest_languages, language_distance, language_of
from lightning_models.transformer.text.tokenizers import Side
from lightning_models.transformer.text.vocabulary import Vocabulary

NO_TAG = "none"


class Direction(NamedTuple):
    """What is None is left to the model."""

    source_lang: str | None = None
    target_lang: str | None = None
    tag: str | None = None

    def __str__(self) -> str:
        languages = f"{self.source_lang or 'any language'} to {self.target_lang or 'any language'}"
        return languages + (f" (tag {self.tag})" if self.tag else "")


def tag_symbol(tag: str) -> str:
    """In brackets, it cannot be a subword too."""
    return tag if tag.startswith(("<", ">>")) else f"<{tag}>"


def _is_same(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and (language_of(one) or one) == (language_of(other) or other)


def _may_mean(asked: str | None, known: str | None) -> bool:
    """A name such as `src` or `ROMANCE` is no one language, and contradicts none."""
    return not asked or not known or _is_same(asked, known) or not (language_of(asked) and language_of(known))


def _is_reversed(asked: Direction, known: Direction) -> bool:
    return any(map(_is_same, asked[:2], known[1::-1])) and not _is_same(*known[:2])


def _distances(asked: Direction, known: Direction) -> list[tuple[bool, bool, int]]:
    """The target's, and then the source's."""
    sides = zip(asked[1::-1], known[1::-1], strict=True)
    return [language_distance(one or "", other or "?") or (False, False, 0) for one, other in sides]


def _fits(asked: Direction, known: Direction) -> bool:
    """A model may well read another script or region's text, but it writes its own."""
    is_other_variety = _is_same(asked.target_lang, known.target_lang) and any(_distances(asked, known)[0][:2])
    return not _is_reversed(asked, known) and all(map(_may_mean, asked[:2], known[:2])) and not is_other_variety


@dataclass(frozen=True)
class Directions:
    """A model's vocabulary, and the directions that it was last trained in. The first is the usual one."""

    vocabulary: Vocabulary
    trained: Sequence[Direction]

    def choose(self, asked: Direction, names_files: bool = False) -> Direction:
        """The trained direction that is meant or, for a model with language tokens, any that it has tokens for.

        Where `asked` `names_files` with references, other languages are let through unless they are reversed. The
        scores then show a mistake, and a model trained on a table may know its languages by the wrong names.
        """
        usual = self.trained[0] if self.trained else Direction()
        tag = usual.tag if asked.tag is None else None if asked.tag == NO_TAG else asked.tag
        tags = {tag_symbol(one.tag) for one in self.trained if one.tag}
        if tag and tag_symbol(tag) not in tags | {*self.vocabulary.control_symbols}:
            known = suggest(tag, {one.tag for one in self.trained if one.tag}) if tags else "It has none."
            raise InputError(f"This model was not trained with the tag {tag!r}. {known}")
        fitting = [one for one in self.trained if _fits(asked, one)]
        fitting.sort(key=lambda one: (-sum(map(_is_same, asked[:2], one[:2])), _distances(asked, one), one.tag != tag))
        best = fitting[0] if fitting else usual._replace(tag=tag)
        tag = best.tag if asked.tag is None else tag
        tokens = self.vocabulary.language_symbols
        if "target" in tokens or ("source" in tokens and _may_mean(asked.source_lang, usual.source_lang)):
            return Direction(asked.source_lang or best.source_lang, asked.target_lang or best.target_lang, tag)
        if self.trained and not fitting and (not names_files or _is_reversed(asked, usual)):
            wanted = Direction(asked.source_lang or usual.source_lang, asked.target_lang or usual.target_lang)
            raise InputError(
                f"This model translates {first_few(list(dict.fromkeys(self.trained)))}, and not {wanted}. "
                "Leave out source_lang and target_lang, or use a model for that direction."
            )
        return Direction(best.source_lang or asked.source_lang, best.target_lang or asked.target_lang, tag)

    def of_line(self, direction: Direction, line: str) -> tuple[Direction, str]:
        """A published model's line may name its own target, as in `>>fra<< Hello`. Also gives the line's text."""
        target, text = self.vocabulary.typed_language(line)
        if target is not None:
            direction = self.choose(direction._replace(target_lang=target, tag=direction.tag or NO_TAG))
        tokens, code = self.vocabulary.language_symbols, direction.target_lang or ""
        has_targets = tokens.keys() == {"source"} and len(tokens["source"]) > 1
        if has_targets and code not in tokens["source"] and not language_of(code) and text.strip():
            raise InputError(
                "This model has several targets. Choose one with target_lang, or start each line with its token: "
                f"{first_few([*tokens['source'].values()])}."
            )
        return direction, text

    def vocabulary_for(self, direction: Direction) -> Vocabulary:
        tokens, tag = self.vocabulary.language_symbols, [tag_symbol(direction.tag)] if direction.tag else []
        if tag and tag[0] not in self.vocabulary.all_ids["source"]:
            raise InputError(f"The run that is being continued has no tag {tag[0]}. {FINE_TUNE_HINT}")
        if "target" in tokens:
            source = self._token("source", "source_lang", direction.source_lang)
            return self.vocabulary.starting(
                [source, *tag], [self._token("target", "target_lang", direction.target_lang)]
            )
        # A Marian model for several targets is named for their family, which has no token.
        is_own_name = direction.target_lang in (None, *(one.target_lang for one in self.trained))
        if tokens and (not is_own_name or len(self._codes("source", "target_lang", direction.target_lang)) == 1):
            return self.vocabulary.starting([self._token("source", "target_lang", direction.target_lang), *tag])
        return self.vocabulary.starting(tag)

    def _codes(self, side: Side, option: str, code: str | None) -> list[str]:
        """The model's own names that `code` may mean. Fine-tuning teaches the nearest token a new script or region."""
        is_trained = code in (getattr(one, option) for one in self.trained)
        return closest_languages(code or "", self.vocabulary.language_symbols[side], exact=not is_trained)

    def _token(self, side: Side, option: str, code: str | None) -> str:
        tokens = self.vocabulary.language_symbols[side]
        if len(found := self._codes(side, option, code)) == 1:
            return tokens[found[0]]
        alike = [known for known in tokens if _is_same(known, code)]
        problem = f"This model needs a {option}." if code is None else f"This model has no {option} {code!r}."
        raise InputError(f"{problem} {suggest('' if alike else code or '', alike or tokens)}")
