"""From the network's embeddings to scores, with what is learnt from the training speakers for that."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_models.core.settings import check_range
from lightning_models.errors import InputError
from lightning_models.rawnet2.scoring.cosine import as_norm, cosine_scores, unit_rows

Measured = dict[str, Tensor]
"""Perhaps `operating_points` and their `scoring`; and what `describe_speakers` gives."""
_COHORT_SIZE = 1000
_FEWEST_TO_HIDE = 50  # Among fewer speakers, the ways in which they differ could give one of them away.
_COHORT_FLOOR = 1e-3  # For speakers of one recording each, who have no variance.


def _root(covariance: np.ndarray, floor: float, exponent: float) -> np.ndarray:
    """A power of it, scaled to a mean variance of 1 and raised by `floor`.

    The symmetric root is unique, so results agree between machines, whatever their eigenvectors' signs.
    """
    values, vectors = np.linalg.eigh(covariance.astype(np.float64))
    root: np.ndarray = (vectors * (values.clip(0) / max(values.mean(), 1e-30) + floor) ** exponent) @ vectors.T
    return root.astype(np.float32)


def with_synthetic_cohort(found: Measured, clouds: np.ndarray | None = None) -> Measured:
    """Normal draws that serve as real speakers would, and are nobody's.

    They are like `clouds` of [conditions, recordings, size], so that a recording finds neighbours with its own
    channel, which takes that out of its scores. Without those, they lie round the `mean` and are shaped by `within`.
    """
    mean, within = (found[name].cpu().numpy() for name in ("mean", "within"))
    shapes = [(mean, within)] if clouds is None else [(one.mean(0), np.atleast_2d(np.cov(one.T))) for one in clouds]
    draws = np.random.default_rng(0).standard_normal((len(shapes), _COHORT_SIZE // len(shapes), len(mean)), np.float32)
    cohort = [
        centre + own @ _root(spread, _COHORT_FLOOR, 0.5) * np.sqrt(max(spread.diagonal().mean(), 1e-12))
        for own, (centre, spread) in zip(draws, shapes, strict=True)
    ]
    return found | {"cohort": torch.from_numpy(np.concatenate(cohort)).float(), "is_synthetic": torch.tensor(True)}


def describe_speakers(versions: np.ndarray, speakers: np.ndarray) -> Measured:
    """The `mean`, the covariance `within` a speaker, and a `cohort`, from [recordings, conditions, size].

    Whitening then shrinks whatever the conditions change.
    """
    embeddings = versions.reshape(-1, versions.shape[2])
    _, owners, counts = np.unique(speakers.repeat(versions.shape[1]), return_inverse=True, return_counts=True)
    means = np.zeros((len(counts), embeddings.shape[1]))
    np.add.at(means, owners, embeddings / counts[owners, None])
    deviations = embeddings - means[owners]
    found = {"mean": embeddings.mean(0), "within": deviations.T @ deviations / len(owners)}
    tensors = {name: torch.from_numpy(values.astype(np.float32)) for name, values in found.items()}
    return with_synthetic_cohort(tensors, versions.swapaxes(0, 1) if len(counts) >= _FEWEST_TO_HIDE else None)


@dataclass(frozen=True)
class Scoring:
    whitening: float | None = None
    as_norm: int | None = None

    def __post_init__(self) -> None:
        check_range(self, "whitening", low=1e-6)
        check_range(self, "as_norm", low=2)

    @property
    def needs_speakers(self) -> bool:
        return self.whitening is not None or self.as_norm is not None


class Scorer:
    def __init__(self, scoring: Scoring, calibration: Mapping[str, Tensor]) -> None:
        if scoring.needs_speakers and "cohort" not in calibration:
            raise InputError(
                "whitening and as_norm need the training speakers' embeddings, which this model does not have. Set "
                "both to null, or get them: by a validation in `fit`, or by `calibrate(trials, cohort_dir=FOLDER)`."
            )
        self.scoring = scoring
        self._parts = {
            name: calibration[name].cpu().numpy() for name in ("mean", "cohort", "within") if name in calibration
        }
        self._matrix = None if scoring.whitening is None else _root(self._parts["within"], scoring.whitening, -0.5)

    def whitening(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The mean that is subtracted and the matrix that is then applied, if whitening is on."""
        return None if self._matrix is None else (self._parts["mean"], self._matrix)

    def finish(self, embeddings: np.ndarray) -> np.ndarray:
        """The network's embeddings as users get them: whitened, if that is on."""
        return embeddings if self._matrix is None else (embeddings - self._parts["mean"]) @ self._matrix

    def scores(self, finished: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        if self.scoring.as_norm is None:
            return cosine_scores(finished, pairs)
        mean = self.finish(self._parts["mean"])
        centred, cohort = finished - mean, unit_rows(self.finish(self._parts["cohort"]) - mean)
        return as_norm(cosine_scores(centred, pairs), centred, pairs, cohort, self.scoring.as_norm)
