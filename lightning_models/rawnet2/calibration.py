"""Scoring a trial list, and learning from it how to decide. Validation and `calibrate` both end here."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_models.core.evaluation import Samples
from lightning_models.core.reporting import progress_bar
from lightning_models.core.settings import local_path
from lightning_models.datamodules.readers.speakers.layout import (
    SpeakerSet,
    TrialFiles,
    sample_speakers,
    speaker_set,
    speaker_table,
)
from lightning_models.datamodules.readers.speakers.trials import Trials
from lightning_models.files.cache import default_cache_dir
from lightning_models.files.remote import AnyPath
from lightning_models.rawnet2.evaluation import score_trials, trial_metrics
from lightning_models.rawnet2.inference import Embedded, Verifier
from lightning_models.rawnet2.scoring.conditions import CONDITIONS
from lightning_models.rawnet2.scoring.scorer import Measured, Scorer, Scoring, describe_speakers
from lightning_models.rawnet2.scoring.thresholds import Scored, error_table, operating_points

_MOST_RECORDINGS = 1000


def under_conditions(trials: Trials) -> np.ndarray:
    """Which recordings are put under the conditions: all, or those of trials drawn at random, both kinds in turn."""
    assert trials.is_target is not None
    order = np.random.default_rng(0).permutation(len(trials.pairs))
    is_target = trials.is_target[order]
    turns = np.where(is_target, is_target.cumsum(), (~is_target).cumsum())
    numbers, firsts = np.unique(trials.pairs[order[turns.argsort(kind="stable")]], return_index=True)
    return np.isin(np.arange(len(trials.names)), numbers[firsts.argsort()[:_MOST_RECORDINGS]])


def learn_speakers(references: Sequence[Embedded], speakers: np.ndarray) -> Measured:
    return describe_speakers(np.stack([one.versions for one in references]), speakers) if references else {}


def _by_condition(trials: Trials, embedded: Sequence[Embedded], scorer: Scorer) -> dict[str, Scored]:
    count, kinds = len(embedded[0].kinds), np.concatenate([one.kinds for one in embedded])
    finished, sides = scorer.finish(np.concatenate([one.versions for one in embedded])), {"clean": (0, 0)}
    for number, name in list(enumerate(CONDITIONS))[1:count]:
        sides |= {f"{name}_one_side": (0, number), f"{name}_both_sides": (number, number)}
    pairs = {name: trials.pairs * count + np.array(pair) for name, pair in sides.items()}
    return {name: Scored(scorer.scores(finished, x), kinds[x]) for name, x in pairs.items()}


def evaluate(
    verifier: Verifier,
    metrics: Any,
    trials: Trials,
    embedded: Sequence[Embedded],
    learnt: Measured | None,
    rate: float | None,
    previews: int,
) -> Samples:
    """Update the `metrics`. Given what was `learnt` of other speakers, calibrate too, for a false-accept `rate`."""
    # The Trainer's limits may have ended a validation before it came to the training speakers.
    scorer = verifier.scorer() if learnt is None else Scorer(verifier.scoring if learnt else Scoring(), learnt)
    samples, scored = score_trials(metrics, trials, np.stack([one.embedding for one in embedded]), scorer, previews)
    has_versions, points = np.zeros(len(trials.names), bool), {}
    has_versions[: len(embedded)] = [len(one.kinds) > 0 for one in embedded]
    trials, embedded = trials.among(has_versions), [one for one in embedded if len(one.kinds)]
    assert trials.is_target is not None
    conditions = _by_condition(trials, embedded, scorer) if scored and len({*trials.is_target}) == 2 else {}
    if learnt is not None:
        if conditions and scorer.scoring == verifier.scoring:
            points = operating_points(conditions, trials.is_target, rate, len(embedded))
        verifier.thresholds.store(points, learnt)
    if len(conditions) > 1:
        samples.notes |= error_table(conditions, trials.is_target, verifier.thresholds.points)
    return samples


def calibrate(
    verifier: Verifier,
    found: TrialFiles,
    cohort_dir: AnyPath | None,
    rate: float | None,
    conditions: bool,
    dcf_prior: float,
) -> dict[str, float]:
    learnt, count = verifier.thresholds.of_speakers, len(CONDITIONS) if conditions else 1

    def embed(root: Any, names: Sequence[str], counts: np.ndarray, are_references: bool) -> list[Embedded]:
        embedded = []
        with progress_bar("Embedding", len(names), "recordings") as bar:
            for recording, own in zip(verifier.open(root / name for name in names), counts.tolist(), strict=True):
                embedded.append(verifier.embed_versions(recording, own, are_references))
                bar.update()
        return embedded

    if cohort_dir is not None:
        table = speaker_table([folder := local_path(cohort_dir)])
        cohort = SpeakerSet.listed(table, default_cache_dir(), verifier.sample_rate) if table else speaker_set(folder)
        chosen = sample_speakers(cohort.labels)
        references = embed(cohort.root, [cohort.files[n] for n in chosen], np.full(len(chosen), count), True)
        learnt = learn_speakers(references, cohort.labels[chosen])
    Scorer(verifier.scoring, learnt)  # If it lacks something, it says so before the work.
    embedded, metrics = (
        embed(found.root, found.files, count * under_conditions(found.trials), False),
        trial_metrics(dcf_prior),
    )
    evaluate(verifier, metrics, found.trials, embedded, learnt, rate, 0)
    return {name: float(metric.compute()) for name, metric in metrics.items()}
