"""The base of the vocoders' LightningModules: the start of training, and scores by resynthesis."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.files import within_full_scale
from lightning_models.core.checks import check_batch
from lightning_models.core.evaluation import Evaluation, Samples, SetResults, Sound
from lightning_models.core.reporting import say, warn
from lightning_models.errors import InputError
from lightning_models.metrics import MelDistance, WeightedMean
from lightning_models.vocoding.batch import Clip, Segments
from lightning_models.vocoding.inference import VocoderInference
from lightning_models.vocoding.inputs import LearntMels
from lightning_models.vocoding.listening import Listener, mean_scores, verdict
from lightning_models.vocoding.plots import draw_spectrograms

_Architecture = TypeVar("_Architecture", bound=Any)
_PREVIEW_LINES = 5
_NARROW_BANDS = 0.6  # Of the range that the sample rate has.


class _Scored(NamedTuple):
    samples: Samples
    heard: dict[str, float]
    """The listener's scores of the clip and of its baseline."""


def vocoder_evaluation() -> Evaluation:
    return Evaluation(loss=WeightedMean(), mel_distance=MelDistance())


class Vocoder(VocoderInference[_Architecture]):
    """A model adds its steps."""

    score_modes = MappingProxyType({"val/loss": "min", "val/mel_distance": "min", "val/stoi": "max", "val/pesq": "max"})
    previews: int
    evaluation: Evaluation

    @cached_property
    def _listener(self) -> Listener:
        return Listener(self.features, needs_pesq=self.monitor == "val/pesq")

    def on_fit_start(self) -> None:
        _ = self._listener  # A missing extra must not wait for the first validation.
        features = self.features
        if features.top < _NARROW_BANDS * features.sample_rate / 2 and not (self.is_fine_tuned or self._convention):
            warn(
                f"The mels end at {features.top:,.0f} Hz, so the model must guess all from there to "
                f"{features.sample_rate / 2:,.0f} Hz. To cover it, set --model.features.fmax null."
            )
        if mel_pairs := getattr(getattr(self.trainer, "datamodule", None), "mel_pairs", None):
            self._learn_mels(mel_pairs)

    def _learn_mels(self, mel_pairs: Callable[[], tuple[Tensor, Tensor] | None]) -> None:
        """Note how the user's own mels stand to ours. A run that goes on keeps to what it began with."""
        is_new = self.trainer.ckpt_path is None
        if self.mel_format.preset or (not is_new and "mels" in self.calibration) or (pairs := mel_pairs()) is None:
            return
        learnt = LearntMels.of(*pairs, may_rescale=is_new)
        self.calibration = self.calibration | {"mels": asdict(learnt)}
        if learnt.gain is not None:
            say(
                "The mels in mel_dir are on another scale than ours. This vocoder will take that scale, and convert it."
            )

    def _clips(self, batch: Clip | Segments, dataloader_idx: int) -> list[Clip]:
        """The clips of either kind of batch, without their padding."""
        if isinstance(batch, Clip):
            return [batch]
        check_batch(batch, Segments)
        numbers, _ = self.evaluation[dataloader_idx].number_items(len(batch.mel))
        clips, hop = [], self.features.hop_length
        for number, mel, target, frames in zip(numbers, batch.mel, batch.target, batch.frames(), strict=True):
            clips.append(clip := Clip(number, f"item {number}", mel[:, :frames]))
            if target.dim() == 2:
                clip.magnitude = target[:frames]
            elif len(target):  # Only the last frame's samples may be padding.
                clip.audio = target[: max(frames - 1, 1) * hop].float().cpu().numpy()
                clip.mel = mel[:, : self.features.count_frames(len(clip.audio))]
            else:
                raise InputError("This batch has mels alone, and scoring needs their recordings. Give those too.")
        return clips

    def _score_clip(self, clip: Clip, loss: Tensor, count: int, results: SetResults) -> Tensor:
        """Updates the metrics with the clip's mean `loss` over `count` and with its resynthesis, which it returns."""
        # An untrained flow can give any number. What is scored is what a file could hold.
        length = max((clip.mel.shape[1] - 1) * self.features.hop_length, 1) if clip.audio is None else len(clip.audio)
        audio = within_full_scale(self._resynthesise(clip.mel, length).numpy())
        if clip.audio is None:
            wanted, found = clip.mel.float().cpu(), self.features.mel(torch.from_numpy(audio))
        else:
            wanted, found = self.features.mel(torch.from_numpy(np.stack([clip.audio, audio])))
        results.metrics.loss.update([float(loss)], [count], [clip.number])
        results.metrics.mel_distance.update(found, wanted, [clip.number])
        line = f"{clip.name}\tloss {loss:.4f}\tmel distance {(wanted - found).abs().mean():.4f}"
        heard, sounds, is_shown = {}, {}, clip.number < self.previews
        if clip.audio is not None:
            heard, baseline = (
                self._listener.scores(audio, clip.audio),
                self._listener.baseline(clip.mel, clip.audio, is_shown),
            )
            line += "".join(f"\t{name.upper()} {score:.3f}" for name, score in mean_scores([heard]).items())
            heard, sounds = heard | baseline.scores, {"recording": clip.audio, "baseline": baseline.audio}
        samples = Samples(preview=line)
        if is_shown:
            samples.sounds = {name: Sound(x, self.sample_rate, True) for name, x in sounds.items() if x is not None}
            samples.sounds["resynthesis"] = Sound(audio, self.sample_rate)
            samples.images["mels"] = partial(
                draw_spectrograms, {"recording": wanted.numpy(), "resynthesis": found.numpy()}
            )
        results.outputs[clip.number] = _Scored(samples, heard)
        return torch.from_numpy(audio)

    def on_validation_epoch_end(self) -> None:
        for results in self.evaluation:
            scored = results.gather_outputs()
            clips, heard = [clip.samples for clip in scored], mean_scores([clip.heard for clip in scored])
            self._log_heard(results.prefix, heard)
            lines = [clip.preview for clip in clips]
            results.samples = Samples({"verdict": verdict(heard)}, "\n".join(lines[:_PREVIEW_LINES]), lines)
            for number, clip in enumerate(clips):
                results.samples.sounds |= {f"{number}-{label}": sound for label, sound in clip.sounds.items()}
                results.samples.images |= {f"{number}-{label}": draw for label, draw in clip.images.items()}

    def _log_heard(self, prefix: str, scores: dict[str, float]) -> None:
        for name, score in scores.items():  # The ranks agree already, but Lightning warns without `sync_dist`.
            self.log(f"{prefix}/{name}", score, add_dataloader_idx=False, sync_dist=True)
        steering = [name for name in self._listener.judges if self.monitor == f"{prefix}/{name}"]
        if (
            steering
            and steering[0] not in scores
            and self.trainer.state.fn == "fit"
            and not self.trainer.sanity_checking
        ):
            raise InputError(
                f"{self.monitor} cannot steer this run: no validation clip brings a recording of speech. "
                "Add some, or set --model.monitor val/loss."
            )

    on_test_epoch_end = on_validation_epoch_end
