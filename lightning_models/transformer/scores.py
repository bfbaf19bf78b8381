"""Scoring a set: corpus BLEU and chrF against raw references, and the losses."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from lightning_models.errors import InputError
from lightning_models.reporting import warn
from lightning_models.settings import suggest
from lightning_models.training.evaluation import Evaluation
from lightning_models.transformer.translator import Translation

# Languages that are written without spaces, or that sacreBLEU treats specially, by ISO 639-1 and 639-3 code.
_TOKENIZERS = {
    **dict.fromkeys(["zh", "zho", "cmn", "yue"], "zh"),
    **dict.fromkeys(["ja", "jpn"], "ja-mecab"),
    **dict.fromkeys(["ko", "kor"], "ko-mecab"),
    **dict.fromkeys(["th", "tha", "lo", "lao", "km", "khm", "my", "mya", "bo", "bod"], "char"),
}
_OFFLINE_TOKENIZERS = ("13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "none")


@functools.cache
def bleu_metric(language: str | None, tokenizer: str | None, lowercase: bool) -> BLEU:
    """sacreBLEU with `tokenizer` or, by default, the one for the target `language`."""
    if tokenizer is not None and tokenizer not in _OFFLINE_TOKENIZERS:
        raise InputError(f"bleu_tokenizer cannot be {tokenizer!r}. {suggest(tokenizer, _OFFLINE_TOKENIZERS)}")
    chosen = tokenizer or _TOKENIZERS.get(re.split("[-_]", (language or "").lower())[0], "13a")
    try:
        return BLEU(lowercase=lowercase, tokenize=chosen, force=True)
    except RuntimeError:
        cure = f"The BLEU tokenizer {chosen} needs: pip install 'sacrebleu[{chosen[:2]}]'."
        if tokenizer is not None:
            raise InputError(cure) from None
        warn(f"{cure} Until then BLEU counts characters, as its signature shows.")
        return BLEU(lowercase=lowercase, tokenize="char", force=True)


def corpus_scores(
    hypotheses: list[str], references: list[str], bleu: BLEU, more: Sequence[Sequence[str]] = ()
) -> tuple[dict[str, float], dict[str, str]]:
    """The scores, from 0 to 100, and their signatures. `more` are further sets of references, perhaps with gaps."""
    assert len(hypotheses) == len(references)  # sacreBLEU would score the shorter list without a word.
    metrics = {"bleu": bleu, "chrf": CHRF(lowercase=bleu.lowercase)}
    sets: list[Any] = [references, *([line if line.strip() else None for line in lines] for lines in more)]
    scores = {name: metric.corpus_score(hypotheses, sets).score for name, metric in metrics.items()}
    return scores, {f"{name}_signature": str(metric.get_signature()) for name, metric in metrics.items()}


@dataclass(frozen=True)
class Evaluated:
    """One line of a set. The losses are sums in nats."""

    number: int
    source: str
    references: list[str]
    translation: Translation
    loss: float
    nll: float
    tokens: int


def evaluate(records: Sequence[Evaluated], bleu: BLEU, loss_unit: float, previews: int) -> Evaluation:
    hypotheses = [record.translation.text for record in records]
    first, *more = zip(*(record.references for record in records), strict=True)
    scores, signatures = corpus_scores(hypotheses, list(first), bleu, more)
    units = max(sum(record.tokens for record in records), 1) * loss_unit
    scores |= {"loss": sum(r.loss for r in records) / units, "nll": sum(r.nll for r in records) / units}
    preview = "\n\n".join(
        f"source:      {record.source}\ntranslation: {record.translation.text}\nreference:   {record.references[0]}"
        for record in records[:previews]
    )
    return Evaluation(scores, signatures, preview, hypotheses)
