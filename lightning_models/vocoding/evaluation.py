"""Scoring a vocoder by resynthesis, beside the baseline that needs no training."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from lightning_models.audio.files import within_full_scale
from lightning_models.audio.spectra import Features
from lightning_models.core.evaluation import Samples, SetResults, Sound
from lightning_models.errors import InputError
from lightning_models.vocoding.batch import Clip, Segments
from lightning_models.vocoding.listening import Listener, mean_scores, verdict
from lightning_models.vocoding.plots import draw_spectrograms

_PREVIEW_LINES = 5


class _Scored(NamedTuple):
    samples: Samples
    heard: dict[str, float]
    """The listener's scores of the clip and of its baseline."""


def clips_in(batch: Segments, numbers: list[int], features: Features) -> Iterator[Clip]:
    """Without their padding."""
    for number, mel, target, frames in zip(numbers, batch.mel, batch.target, batch.frames(), strict=True):
        clip = Clip(number, f"item {number}", mel[:, :frames])
        if target.dim() == 2:
            clip.magnitude = target[:frames]
        elif len(target):  # Only the last frame's samples may be padding.
            clip.audio = target[: max(frames - 1, 1) * features.hop_length].float().cpu().numpy()
            clip.mel = mel[:, : features.count_frames(len(clip.audio))]
        else:
            raise InputError("This batch has mels alone, and scoring needs their recordings. Give those too.")
        yield clip


def score_clip(
    results: SetResults,
    clip: Clip,
    resynthesis: np.ndarray,
    loss: float,
    count: int,
    listener: Listener,
    is_shown: bool,
) -> np.ndarray:
    """Updates the metrics, with the mean `loss` over `count`. It scores and returns what a file could hold."""
    features, audio = listener.features, within_full_scale(resynthesis)  # An untrained flow can give any number.
    if clip.audio is None:
        wanted, found = clip.mel.float().cpu(), features.mel(torch.from_numpy(audio))
    else:
        wanted, found = features.mel(torch.from_numpy(np.stack([clip.audio, audio])))
    results.metrics.loss.update([loss], [count], [clip.number])
    results.metrics.mel_distance.update(found, wanted, [clip.number])
    line = f"{clip.name}\tloss {loss:.4f}\tmel distance {(wanted - found).abs().mean():.4f}"
    heard, sounds = {}, {}
    if clip.audio is not None:
        heard, baseline = listener.scores(audio, clip.audio), listener.baseline(clip.mel, clip.audio, is_shown)
        line += "".join(f"\t{name.upper()} {score:.3f}" for name, score in mean_scores([heard]).items())
        heard, sounds = heard | baseline.scores, {"recording": clip.audio, "baseline": baseline.audio}
    samples = Samples(preview=line)
    if is_shown:
        samples.sounds = {name: Sound(x, features.sample_rate, True) for name, x in sounds.items() if x is not None}
        samples.sounds["resynthesis"] = Sound(audio, features.sample_rate)
        samples.images["mels"] = partial(draw_spectrograms, {"recording": wanted.numpy(), "resynthesis": found.numpy()})
    results.outputs[clip.number] = _Scored(samples, heard)
    return audio


def finish_set(results: SetResults) -> dict[str, float]:
    """Gathers the samples of all ranks, and gives the listener's mean scores."""
    scored = results.gather_outputs()
    clips, heard = [clip.samples for clip in scored], mean_scores([clip.heard for clip in scored])
    lines = [clip.preview for clip in clips]
    results.samples = Samples({"verdict": verdict(heard)}, "\n".join(lines[:_PREVIEW_LINES]), lines)
    for number, clip in enumerate(clips):
        results.samples.sounds |= {f"{number}-{label}": sound for label, sound in clip.sounds.items()}
        results.samples.images |= {f"{number}-{label}": draw for label, draw in clip.images.items()}
    return heard
