"""Cosine scores of trials, and their adaptive normalisation (AS-norm)."""

import numpy as np

_CACHED_VALUES = 1 << 18


def unit_rows(embeddings: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("...d,...d->...", embeddings, embeddings))[..., None]
    rows: np.ndarray = embeddings / lengths.clip(1e-12)
    return rows


def cosine_scores(embeddings: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The cosine of each of [trials, 2] row numbers. Rows are gathered a cacheful at a time, and never all copied."""
    lengths = np.sqrt(np.einsum("nd,nd->n", embeddings, embeddings)).clip(1e-12)
    scores, step = np.empty(len(pairs), np.float32), max(_CACHED_VALUES // embeddings.shape[1], 1)
    for start in range(0, len(pairs), step):
        one, other = pairs[start : start + step].T
        scores[start : start + step] = np.einsum("nd,nd->n", embeddings[one], embeddings[other])
    cosines: np.ndarray = scores / (lengths[pairs[:, 0]] * lengths[pairs[:, 1]])
    return cosines


def as_norm(scores: np.ndarray, embeddings: np.ndarray, pairs: np.ndarray, cohort: np.ndarray, top: int) -> np.ndarray:
    """Each score as the mean of two z-scores: among the `top` cosines of either side with the `cohort` of speakers."""
    cohort, step = unit_rows(cohort), max(16 * _CACHED_VALUES // len(cohort), 1)
    top = min(top, len(cohort))
    means, deviations = np.empty((2, len(embeddings)), np.float32)
    for start in range(0, len(embeddings), step):
        closest = np.partition(unit_rows(embeddings[start : start + step]) @ cohort.T, -top, axis=1)[:, -top:]
        means[start : start + step], deviations[start : start + step] = closest.mean(1), closest.std(1).clip(1e-6)
    normalised: np.ndarray = ((scores[:, None] - means[pairs]) / deviations[pairs]).mean(1)
    return normalised
