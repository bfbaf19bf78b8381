"""Corpus BLEU and chrF by sacreBLEU itself. Torchmetrics' versions are rewritten ones, and give no signature."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import sacrebleu.metrics.bleu
import sacrebleu.metrics.chrf

from lightning_models.core.reporting import warn
from lightning_models.core.settings import suggest
from lightning_models.errors import InputError
from lightning_models.files.characters import without_invisibles
from lightning_models.metrics.base import Ids, ItemMetric

# Languages that are written without spaces, or that sacreBLEU treats specially, by ISO 639-1 and 639-3 code.
_TOKENIZERS = {
    **dict.fromkeys(["zh", "zho", "cmn", "yue"], "zh"),
    **dict.fromkeys(["ja", "jpn"], "ja-mecab"),
    **dict.fromkeys(["ko", "kor"], "ko-mecab"),
    **dict.fromkeys(["th", "tha", "lo", "lao", "km", "khm", "my", "mya", "bo", "bod"], "char"),
}
_OFFLINE_TOKENIZERS = ("13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "none")


@functools.cache
def _sacrebleu(language: str | None, tokenizer: str | None, lowercase: bool) -> sacrebleu.metrics.bleu.BLEU:
    """sacreBLEU with `tokenizer` or, by default, the one for the target `language`."""
    if tokenizer is not None and tokenizer not in _OFFLINE_TOKENIZERS:
        raise InputError(f"bleu_tokenizer cannot be {tokenizer!r}. {suggest(tokenizer, _OFFLINE_TOKENIZERS)}")
    chosen = tokenizer or _TOKENIZERS.get(re.split("[-_]", (language or "").lower())[0], "13a")
    try:
        return sacrebleu.metrics.bleu.BLEU(lowercase=lowercase, tokenize=chosen, force=True)
    except RuntimeError:
        cure = f"The BLEU tokenizer {chosen} needs: pip install 'sacrebleu[{chosen[:2]}]'."
        if tokenizer is not None:
            raise InputError(cure) from None
        warn(f"{cure} Until then BLEU counts characters, as its signature shows.")
        return sacrebleu.metrics.bleu.BLEU(lowercase=lowercase, tokenize="char", force=True)


class _CorpusScore(ItemMetric):
    higher_is_better = True
    signature: str | None = None
    """sacreBLEU's record of how the latest score was computed, to be quoted with it."""

    def __init__(self, lowercase: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.lowercase = lowercase

    def _scorer(self) -> Any:
        raise NotImplementedError

    def update(self, preds: Sequence[str], target: Sequence[str | Sequence[str]], ids: Ids = None) -> None:
        """Raw translations, and for each its reference or several. Further references that are blank are left out."""
        if isinstance(preds, str) or isinstance(target, str):
            raise InputError(f"{type(self).__name__}.update takes lists of sentences. Put a single one in a list.")
        preds = [without_invisibles(line) for line in preds]
        listed = (map(without_invisibles, [lines] if isinstance(lines, str) else lines) for lines in target)
        references = ([first, *(line if line.strip() else None for line in more)] for first, *more in listed)
        self._add(ids, np.fromiter(preds, object), np.fromiter(references, object))

    def _score(self, translations: np.ndarray, references: np.ndarray) -> float:
        scorer = self._scorer()
        result = scorer.corpus_score(translations.tolist(), list(itertools.zip_longest(*references)))
        self.signature = str(scorer.get_signature())
        return float(result.score)


class BLEU(_CorpusScore):
    """Corpus BLEU from 0 to 100.

    Args:
        language: The target language's code, from which the tokenizer follows.
        tokenizer: sacreBLEU's tokenizer, in place of that one.
        lowercase: Score lower-cased text.
    """

    def __init__(
        self, language: str | None = None, tokenizer: str | None = None, lowercase: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(lowercase, **kwargs)
        self.language, self.tokenizer = language, tokenizer
        self._scorer()  # A wrong name fails now, and not after an epoch.

    def _scorer(self) -> Any:
        return _sacrebleu(self.language, self.tokenizer, self.lowercase)


class CHRF(_CorpusScore):
    """Corpus chrF from 0 to 100, on character n-grams up to six."""

    def _scorer(self) -> Any:
        return sacrebleu.metrics.chrf.CHRF(lowercase=self.lowercase)
