"""Corpus BLEU and chrF against raw references."""

import functools
import re

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from lightning_models.errors import InputError
from lightning_models.reporting import warn
from lightning_models.settings import suggest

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


def corpus_scores(hypotheses: list[str], references: list[str], bleu: BLEU) -> tuple[dict[str, float], dict[str, str]]:
    """The scores, from 0 to 100, and their signatures."""
    assert len(hypotheses) == len(references)  # sacreBLEU would score the shorter list without a word.
    metrics = {"bleu": bleu, "chrf": CHRF(lowercase=bleu.lowercase)}
    scores = {name: metric.corpus_score(hypotheses, [references]).score for name, metric in metrics.items()}
    return scores, {f"{name}_signature": str(metric.get_signature()) for name, metric in metrics.items()}
