"""Error rates on a trial list, from its recordings' embeddings."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
from torchmetrics import Metric

from lightning_models.audio.excerpts import split_excerpt
from lightning_models.core.evaluation import Samples
from lightning_models.datamodules.readers.speakers.layout import sample_speakers
from lightning_models.datamodules.readers.speakers.trials import Trials
from lightning_models.errors import InputError
from lightning_models.metrics import EER, GaussianEER, MinDCF
from lightning_models.rawnet2.plots import draw_errors
from lightning_models.rawnet2.scoring.scorer import Scorer

_DRAWN_RECORDINGS, _DRAWN_TRIALS = 4000, 50_000


def trial_metrics(prior: float) -> dict[str, Metric]:
    """Every rank scores all trials, so they exchange nothing."""
    alone = {"sync_on_compute": False}
    return {"eer": EER(**alone), "min_dcf": MinDCF(prior, **alone), "gaussian_eer": GaussianEER(**alone)}


def score_trials(
    metrics: Any, trials: Trials, embeddings: np.ndarray, scorer: Scorer, previews: int
) -> tuple[Samples, bool]:
    """Updates the `metrics`, and gives what to show and whether there were error rates.

    If the Trainer's limits left only the first recordings' `embeddings`, the trials among those are scored.
    """
    assert trials.is_target is not None
    is_whole = trials.pairs.max(1, initial=0) < len(embeddings)
    is_target = trials.is_target[is_whole]
    samples = Samples({"trials": f"{is_target.sum():,} same-speaker and {(~is_target).sum():,} different-speaker"})
    if is_target.all() or not is_target.any():
        samples.notes["trials"] += ": too few for an error rate, so these are the scores of chance"
        for metric in metrics.values():
            metric.update([0, 0], [True, False])
        return samples, False
    trials = Trials(trials.names, trials.pairs[is_whole], is_target)
    scores = scorer.scores(scorer.finish(embeddings), trials.pairs)
    for metric in metrics.values():
        metric.update(scores, is_target)
    if math.isnan(metrics["eer"].compute()):
        return samples, False
    samples.predictions, samples.keep_predictions = trials.lines(scores), True
    shown = [*np.flatnonzero(is_target)[:previews], *np.flatnonzero(~is_target)[:previews]]
    samples.preview = "\n".join(samples.predictions[number] for number in shown)
    samples.images = {"errors": partial(draw_errors, scores, is_target)} if previews else {}
    return samples, True


def draw_trials(
    names: list[str], labels: np.ndarray, origin: object | None, apart: bool = False
) -> tuple[np.ndarray, Trials]:
    """Some of the recordings, by number, and trials among them. They are the same in every run.

    Given their `origin`, recordings that do not make trials of both kinds are refused. With `apart`, two excerpts of
    one file make no trial.
    """
    chosen, random = sample_speakers(labels, _DRAWN_RECORDINGS), np.random.default_rng(0)
    labels = labels[chosen]
    groups = (np.flatnonzero(labels == label).tolist() for label in np.unique(labels))
    same = np.array([pair for group in groups for pair in itertools.combinations(group, 2)], np.int32).reshape(-1, 2)
    if apart:
        files = np.array([split_excerpt(names[number])[0] for number in chosen])
        same = same[across] if (across := files[same[:, 0]] != files[same[:, 1]]).any() else same
    if len(chosen) ** 2 <= 2 * _DRAWN_TRIALS:
        others = np.stack(np.triu_indices(len(chosen), 1), axis=1)
    else:
        others = np.unique(np.sort(random.integers(len(chosen), size=(_DRAWN_TRIALS, 2))), axis=0)
    others = others[labels[others[:, 0]] != labels[others[:, 1]]]
    if origin is not None and not (len(same) and len(others)):
        raise InputError(
            f"Trials cannot be drawn from {origin}: that takes two speakers, and two recordings of one of them. "
            "Add recordings, split long ones, or give a trial list."
        )
    pairs = np.concatenate([same, others.astype(np.int32)])
    return chosen, Trials([names[number] for number in chosen], pairs, np.arange(len(pairs)) < len(same))
