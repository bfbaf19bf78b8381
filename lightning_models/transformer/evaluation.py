"""Scoring a set of translations, and showing some of them."""

import math

import torch

from lightning_models.core.evaluation import Samples, SetResults
from lightning_models.core.reporting import warn
from lightning_models.transformer.batch import Lines, Pairs
from lightning_models.transformer.loss import pair_losses
from lightning_models.transformer.network.encoder_decoder import TransformerNetwork
from lightning_models.transformer.search.searcher import Translation, report_limits

NATS_PER_BIT = math.log(2)
_Ids = list[list[int]]


def update_losses(
    results: SetResults, network: TransformerNetwork, sides: tuple[_Ids, _Ids], smoothing: float, numbers: list[int]
) -> None:
    """In bits a token. The loss of a line that is longer than the network takes is that of its beginning."""
    sources, targets = ([ids[: network.architecture.max_positions] for ids in side] for side in sides)
    losses = pair_losses(network, Pairs.of(sources, targets).to(next(network.parameters()).device), smoothing)
    lengths = torch.tensor([[len(source), len(target)] for source, target in zip(sources, targets, strict=True)])
    tokens = lengths[:, 1] * (lengths > 1).any(1)  # A pair of blank lines does not count.
    for name, values in (("loss", losses.smoothed), ("nll", losses.nll)):
        results.metrics[name].update(values.sum(1).cpu().double() / lengths[:, 1] / NATS_PER_BIT, tokens, numbers)


def update_scores(results: SetResults, lines: Lines, translations: list[Translation], language: str | None) -> None:
    results.metrics.bleu.language = language
    for name in ("bleu", "chrf"):
        results.metrics[name].update([one.text for one in translations], lines.all_references, lines.numbers)
    shown = zip(lines.numbers, lines.sources, translations, lines.references, strict=True)
    results.outputs |= dict(zip(lines.numbers, shown, strict=True))


def finish_set(results: SetResults, previews: int, reports_limits: bool, is_as_predicted: bool) -> None:
    if not (outputs := results.gather_outputs()):
        return
    numbers, _, translations, _ = zip(*outputs, strict=True)
    if reports_limits:
        report_limits(translations, numbers, warn)
    results.samples = Samples(predictions=[translation.text for translation in translations])
    results.samples.preview = "\n\n".join(
        f"source:      {source}\ntranslation: {translation.text}\nreference:   {reference}"
        for _, source, translation, reference in outputs[:previews]
    )
    if not is_as_predicted:
        results.samples.notes["scored_on"] = "whole, unprotected lines, since documents.in_scoring is false"
    for name in ("bleu", "chrf"):
        results.metrics[name].compute()
        results.samples.notes[f"{name}_signature"] = results.metrics[name].signature
