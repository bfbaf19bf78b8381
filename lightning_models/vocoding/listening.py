"""Scoring a vocoder as a listener would, beside the baseline that needs no training."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_models.audio.files import fitted, within_full_scale
from lightning_models.audio.spectra import Features
from lightning_models.errors import InputError
from lightning_models.metrics.speech import PESQ, STOI, mean_of_known
from lightning_models.vocoding.griffin_lim import untrained_audio

_BASELINE = "baseline_"


class Baseline(NamedTuple):
    scores: dict[str, float]
    audio: np.ndarray | None


class Listener:
    """Gives STOI, and PESQ if it is installed or `needs_pesq`. It remembers each clip's baseline."""

    def __init__(self, features: Features, needs_pesq: bool) -> None:
        self.features = features
        self.judges: dict[str, STOI | PESQ] = {"stoi": STOI(features.sample_rate)}
        with nullcontext() if needs_pesq else suppress(InputError):
            self.judges["pesq"] = PESQ(features.sample_rate)
        self._baselines: dict[bytes, Baseline] = {}

    def scores(self, audio: np.ndarray, recording: np.ndarray) -> dict[str, float]:
        return {name: judge.of_clip(audio, recording) for name, judge in self.judges.items()}

    def baseline(self, mel: Tensor, recording: np.ndarray, keep_audio: bool) -> Baseline:
        key = hashlib.blake2b(mel.float().cpu().numpy().tobytes() + recording.tobytes() + bytes([keep_audio])).digest()
        if key not in self._baselines:
            audio = fitted(within_full_scale(untrained_audio(self.features, mel).numpy()), len(recording))
            scores = {_BASELINE + name: score for name, score in self.scores(audio, recording).items()}
            self._baselines[key] = Baseline(scores, audio if keep_audio else None)
        return self._baselines[key]


def mean_scores(clips: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Without the scores that no clip has."""
    names = dict.fromkeys(name for clip in clips for name in clip)
    means = {name: mean_of_known([clip.get(name, math.nan) for clip in clips]) for name in names}
    return {name: mean for name, mean in means.items() if not math.isnan(mean)}


def verdict(scores: Mapping[str, float]) -> str:
    """Whether the model beats the baseline, in words."""
    pairs = {name.upper(): (x, scores[_BASELINE + name]) for name, x in scores.items() if _BASELINE + name in scores}
    if not pairs:
        return "No STOI or PESQ: they need recordings of speech."
    wins = [name for name, (ours, theirs) in pairs.items() if ours > theirs]
    if len(wins) == len(pairs):
        return f"The model beats the baseline, Griffin-Lim with no training, in {' and '.join(wins)}."
    if wins:
        return f"The model beats the baseline, Griffin-Lim with no training, in {wins[0]} alone."
    return "The model does not beat the baseline yet: Griffin-Lim with no training sounds better."
