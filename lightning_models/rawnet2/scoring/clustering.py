"""Grouping recordings by speaker."""

import numpy as np

from lightning_models.errors import InputError
from lightning_models.rawnet2.scoring.scorer import Scorer

NOBODY = -1
_MOST_RECORDINGS = 10_000  # Every pair is scored.


def check_size(recordings: int, speakers: int | None) -> None:
    if recordings > _MOST_RECORDINGS:
        raise InputError(
            f"At most {_MOST_RECORDINGS:,} recordings can be grouped, not {recordings:,}. Take them in parts."
        )
    if speakers is not None and not 1 <= speakers <= recordings:
        raise InputError(f"num_speakers must be from 1 to the {recordings:,} recordings with speech, not {speakers}.")


def cluster(
    finished: np.ndarray,
    has_speech: np.ndarray,
    scorer: Scorer,
    speakers: int | None,
    kinds: np.ndarray,
    thresholds: np.ndarray,
) -> list[int]:
    """Average linkage, down to so many `speakers` or else while two groups' scores reach their thresholds on average.

    `thresholds` has one for each union of two `kinds`. Groups are numbered as they first appear.
    """
    from scipy.cluster import hierarchy  # Slow to import.

    check_size(count := int(has_speech.sum()), speakers)
    groups = np.zeros(count, int)
    if count > 1:
        pairs = np.stack([part.astype(np.int32) for part in np.triu_indices(count, 1)], axis=1)
        scores = scorer.scores(finished[has_speech], pairs).astype(np.float64)
        scores -= thresholds[np.bitwise_or(*kinds[has_speech][pairs].T)]
        tree = hierarchy.linkage(scores.max() - scores, "average")
        if speakers is None:
            groups = hierarchy.fcluster(tree, scores.max(), "distance")
        else:  # By the order of the merges, since ties in distance would leave too few groups.
            groups = hierarchy.fcluster(tree, count - speakers - 1, "monocrit", monocrit=np.arange(count - 1.0))
    numbers: dict[int, int] = {}
    labels = np.full(len(has_speech), NOBODY)
    labels[has_speech] = [numbers.setdefault(group, len(numbers)) for group in groups.tolist()]
    return [*map(int, labels)]
