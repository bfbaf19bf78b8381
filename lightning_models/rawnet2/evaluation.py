"""Error rates on a trial list, from its recordings' embeddings."""

from functools import partial
from statistics import NormalDist

import numpy as np

from lightning_models.rawnet2.metrics import ErrorCurve
from lightning_models.rawnet2.pictures import draw_errors
from lightning_models.rawnet2.scoring import Scorer
from lightning_models.rawnet2.trials import Trials
from lightning_models.training.evaluation import Evaluation


def evaluate(
    trials: Trials, embeddings: np.ndarray, scorer: Scorer, prior: float, previews: int
) -> tuple[Evaluation, float | None]:
    """The scores, and the threshold at which both errors are equal.

    If the Trainer's limits left only the first recordings' `embeddings`, the trials among those are scored.
    """
    assert trials.is_target is not None
    is_whole = trials.pairs.max(1) < len(embeddings)
    is_target = trials.is_target[is_whole]
    notes = {"trials": f"{is_target.sum():,} same-speaker and {(~is_target).sum():,} different-speaker"}
    if is_target.all() or not is_target.any():
        notes["trials"] += ": too few for an error rate, so these are the scores of chance"
        return Evaluation({"eer": 50.0, "min_dcf": 1.0, "loss": 0.5}, notes), None
    trials = Trials(trials.names, trials.pairs[is_whole], is_target)
    scores = scorer.scores(scorer.finish(embeddings), trials.pairs)
    if not np.isfinite(scores).all():
        return Evaluation(dict.fromkeys(("eer", "min_dcf", "loss"), np.nan), notes), None
    curve, same, different = ErrorCurve.of(scores, is_target), scores[is_target], scores[~is_target]
    rate, threshold = curve.equal_error()
    # Unseen speakers have no class, so the loss is the EER of two bell curves fitted to the scores. It moves smoothly.
    loss = NormalDist().cdf(float((different.mean() - same.mean()) / max(different.std() + same.std(), 1e-12)))
    lines = trials.lines(scores)
    shown = [*np.flatnonzero(is_target)[:previews], *np.flatnonzero(~is_target)[:previews]]
    evaluation = Evaluation(
        {"eer": 100 * rate, "min_dcf": curve.min_dcf(prior), "loss": loss},
        notes,
        "\n".join(lines[number] for number in shown),
        lines,
        keep_predictions=True,
        pictures={"errors": partial(draw_errors, scores, is_target)} if previews else {},
    )
    return evaluation, threshold
