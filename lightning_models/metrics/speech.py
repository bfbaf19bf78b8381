"""How generated speech sounds beside its recording. The scores are torchmetrics', for clips of any rate and length."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.files import resample
from lightning_models.core.extras import require
from lightning_models.errors import InputError
from lightning_models.metrics.base import Ids, ItemMetric, Values, as_array

_RATE = 16_000
_FEWEST_SECONDS = 0.4  # STOI's window of 30 frames.
_REPEATED_SECONDS = 2
_PESQ_SECONDS = 16  # The reference code has room for 50 utterances, and overruns it. They need 20 s.


class _SpeechScore(ItemMetric):
    higher_is_better = True

    def __init__(self, sample_rate: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sample_rate = sample_rate

    def update(self, preds: Values, target: Values, ids: Ids = None, lengths: Ids = None) -> None:
        """[samples] or [batch, samples] each. `lengths` gives each clip's samples, if there is padding."""
        found, wanted = (np.atleast_2d(as_array(audio, np.float32)) for audio in (preds, target))
        if found.shape != wanted.shape or found.ndim != 2:
            shapes = f"{list(found.shape)} and {list(wanted.shape)}"
            raise InputError(f"{type(self).__name__} takes audio of one shape, [batch, samples], not {shapes}.")
        counts = as_array([found.shape[1]] * len(found) if lengths is None else lengths, np.int64)
        clips = zip(found, wanted, counts.tolist(), strict=True)
        self._add(ids, np.array([self.of_clip(one[:count], other[:count]) for one, other, count in clips]))

    def of_clip(self, preds: np.ndarray, target: np.ndarray) -> float:
        """One clip's score, or NaN if the recording has no speech. A word that is too short to score is repeated."""
        if not target.any():
            return math.nan
        found, wanted = (torch.tensor(resample(x, self.sample_rate, _RATE), device="cpu") for x in (preds, target))
        score = self._compare(found, wanted) if len(wanted) >= _FEWEST_SECONDS * _RATE else math.nan
        if math.isnan(score) and 0 < len(wanted) < _REPEATED_SECONDS * _RATE:
            times = math.ceil(_REPEATED_SECONDS * _RATE / len(wanted))
            return self._compare(found.repeat(times), wanted.repeat(times))
        return score

    def _compare(self, preds: Tensor, target: Tensor) -> float:
        raise NotImplementedError

    def _score(self, scores: np.ndarray) -> float:
        return mean_of_known(scores)


def mean_of_known(scores: Values) -> float:
    """The mean of those that are not NaN."""
    values = as_array(scores, np.float64)
    return float(known.mean()) if len(known := values[~np.isnan(values)]) else math.nan


class STOI(_SpeechScore):
    """Short-time objective intelligibility, from 0 to 1: the mean over the clips that hold speech."""

    def _compare(self, preds: Tensor, target: Tensor) -> float:
        from torchmetrics.functional.audio.stoi import short_time_objective_intelligibility  # Slow to import.

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Not enough STFT frames")  # It would go on with a score of 1e-5.
            try:
                return float(short_time_objective_intelligibility(preds, target, _RATE))
            except RuntimeWarning:
                return math.nan


class PESQ(_SpeechScore):
    """Wide-band PESQ, from 1 to 4.64: the mean over the clips that hold speech. It needs the extra `pesq`."""

    def __init__(self, sample_rate: int, **kwargs: Any) -> None:
        require("pesq", "pesq", "PESQ")
        super().__init__(sample_rate, **kwargs)

    def _compare(self, preds: Tensor, target: Tensor) -> float:
        count = math.ceil(len(target) / (_PESQ_SECONDS * _RATE))
        return mean_of_known(list(map(self._of_piece, preds.tensor_split(count), target.tensor_split(count))))

    def _of_piece(self, preds: Tensor, target: Tensor) -> float:
        from torchmetrics.functional.audio.pesq import perceptual_evaluation_speech_quality

        if not target.any():
            return math.nan
        try:
            return float(perceptual_evaluation_speech_quality(preds, target, _RATE, "wb"))
        except require("pesq", "pesq").NoUtterancesError:
            return math.nan
        except ValueError:  # It scales the result to a fixed level, which silence cannot reach.
            return 1.0
