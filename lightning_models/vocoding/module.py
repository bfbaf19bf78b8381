"""The base of the vocoders' LightningModules: their features, other programs' mels, and scores by resynthesis."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from lightning_models.audio.arrays import LARGEST_MEL
from lightning_models.audio.spectra import Features
from lightning_models.checkpoints.format import RECORD
from lightning_models.core.checks import check_batch
from lightning_models.core.evaluation import Evaluation, SetResults
from lightning_models.core.framework import LightningDataModule
from lightning_models.core.reporting import say, warn
from lightning_models.core.settings import OrChanges, check_range, plain, with_changes
from lightning_models.core.shipped import ShippedModule
from lightning_models.errors import InputError
from lightning_models.metrics import MelDistance, WeightedMean
from lightning_models.vocoding.batch import Clip, Segments, Vocoded
from lightning_models.vocoding.evaluation import clips_in, finish_set, score_clip
from lightning_models.vocoding.formats import OWN_FORMAT, MelFormat, differences
from lightning_models.vocoding.inputs import OTHER_SETTINGS, LearntMels, MelInput
from lightning_models.vocoding.listening import Listener

_Architecture = TypeVar("_Architecture", bound=Any)
_NARROW_BANDS = 0.6  # Of the range that the sample rate has.
_ANY_RANGE = LearntMels(-LARGEST_MEL, LARGEST_MEL)


class Vocoder(ShippedModule[_Architecture]):
    """A model adds its steps, `_pieces` and `_count_samples`. Its architecture has the field `features`."""

    score_modes = MappingProxyType({"val/loss": "min", "val/mel_distance": "min", "val/stoi": "max", "val/pesq": "max"})
    calibrated = ("low", "high", "gain", "offset")  # Those of `LearntMels`.
    hub_task = "text-to-speech"

    def __init__(
        self, architecture: _Architecture, *, mel_format: OrChanges[MelFormat], previews: int, **settings: Any
    ) -> None:
        super().__init__(architecture, **settings)
        given = {"preset": mel_format} if isinstance(mel_format, str) else mel_format
        self.mel_format = with_changes(OWN_FORMAT, given).with_stats_read()
        self._convention = self.mel_format.convention()
        if self._convention is not None and (unlike := differences(self._convention, self.features)):
            if self._start is not None:
                say(f"mel_format changes {', '.join(f'{name} to {pair[0]}' for name, pair in unlike.items())}.")
                self._start.may_resize = True
            self.architecture = replace(self.architecture, features=self.features.analysing_like(self._convention))
        self.pin_hparams(features=self.features, mel_format=self.mel_format)
        self.previews, self.evaluation = previews, Evaluation(loss=WeightedMean(), mel_distance=MelDistance())
        check_range(self, "previews", low=0)

    def _count_samples(self, frames: int) -> int:
        raise NotImplementedError

    def _pieces(self, mel: Tensor) -> Iterable[Tensor]:
        """The consecutive [samples] for [bands, frames], with the model's own settings."""
        raise NotImplementedError

    # Mels.

    @property
    def features(self) -> Features:
        """The settings that this model's mels are made with."""
        features: Features = self.architecture.features
        return features

    @property
    def sample_rate(self) -> int:
        return self.features.sample_rate

    @property
    def mel_input(self) -> MelInput:
        learnt = _ANY_RANGE if self.mel_format.preset == "raw" else LearntMels.read(self.calibration.measured)
        return MelInput(self.features, self._convention, learnt)

    def mel(self, audio: Any, sample_rate: int | None = None) -> Tensor:
        """[batch, bands, frames] of [batch, samples], or [bands, frames] of [samples] or of a file.

        `sample_rate` is that of the samples, if it is not the model's. The result is on the model's device, and
        passes gradients back to a tensor.
        """
        return self.mel_input.mel_of_given(audio, sample_rate).to(self.device)

    def build(self, data: LightningDataModule | None = None, stage: str = "fit") -> Self:
        super().build(data, stage)
        if stage == "fit" and not self._is_running:  # A Trainer may yet load a checkpoint: see `on_fit_start`.
            self._learn_mels(data, is_new=True)
        return self

    def on_fit_start(self) -> None:
        _ = self._listener  # A missing extra must not wait for the first validation.
        features = self.features
        if features.top < _NARROW_BANDS * features.sample_rate / 2 and not (self.is_fine_tuned or self._convention):
            warn(
                f"The mels end at {features.top:,.0f} Hz, so the model must guess all from there to "
                f"{features.sample_rate / 2:,.0f} Hz. To cover it, set --model.features.fmax null."
            )
        self._learn_mels(getattr(self.trainer, "datamodule", None), is_new=self.trainer.ckpt_path is None)

    def _learn_mels(self, data: Any, is_new: bool) -> None:
        """Note how the user's own mels stand to ours. A run that goes on keeps to what it began with."""
        is_known = self.mel_format.preset or (not is_new and self.calibration.measured)
        if is_known or not hasattr(data, "mel_pairs") or (pairs := data.mel_pairs()) is None:
            return
        learnt = LearntMels.of(pairs[0], pairs[1], may_rescale=is_new)
        self.calibration.measured = learnt.tensors()
        if learnt.gain is not None:
            say(
                "The mels in mel_dir are on another scale than ours. This vocoder will take that scale, and convert it."
            )

    def restore_network(self, checkpoint: Mapping[str, Any], origin: object) -> None:
        stored = with_changes(self.features, checkpoint[RECORD]["architecture"]["features"])
        if self._convention is not None and (unlike := differences(self._convention, stored)):
            listed = ", ".join(
                f"{name} is {theirs} in those and {ours} here" for name, (theirs, ours) in unlike.items()
            )
            given = plain(self.mel_format.given)
            flags = [f"--model.mel_format.{name} {x}" for name, x in given.items() if name not in ("mean", "std")]
            flags += ["--model.mel_format.stats STATS"] * ("mean" in given)
            start = shlex.quote(str(origin))
            raise InputError(
                f"This vocoder cannot take {self.mel_format.preset}'s mels, and no conversion is exact: {listed}. "
                f"Fine-tune it for them on your recordings:\n  lightning-models fit --config {self.name}/finetune "
                f"--model.init_from {start} {' '.join(flags)} --data.data_dir DIR --trainer.default_root_dir NEW"
            )
        super().restore_network(checkpoint, origin)

    # Audio.

    def _joined(self, clips: list[Tensor], frames: int, vocode: Callable[[int, Tensor], Iterable[Tensor]]) -> Tensor:
        """[batch, samples] of the clips vocoded alone, so that neither padding nor neighbours can reach one."""
        batch = torch.zeros(len(clips), self._count_samples(frames), device=self.device)
        for row, clip in enumerate(clips):
            _fill(batch[row], vocode(row, clip))
        return batch

    def _resynthesise(self, mel: Tensor, samples: int | None = None) -> Tensor:
        """On the CPU, cut or filled up to `samples`."""
        audio = torch.zeros(self._count_samples(mel.shape[1]) if samples is None else samples, device=self.device)
        return _fill(audio, self._pieces(mel)).cpu()

    def predict_step(self, batch: Clip | Segments, batch_idx: int, dataloader_idx: int = 0) -> Vocoded | list[Tensor]:
        """For `Segments`, each item's waveform."""
        self._check(batch)
        if isinstance(batch, Clip):
            return Vocoded(batch.number, self._finite_audio(batch.mel, batch.name, batch.samples).numpy())
        mels = (mel[:, :frames] for mel, frames in zip(batch.mel, batch.frames(), strict=True))
        return [self._finite_audio(mel, f"Item {row} of batch {batch_idx}") for row, mel in enumerate(mels)]

    def _finite_audio(self, mel: Tensor, name: str, samples: int | None = None) -> Tensor:
        audio = self._resynthesise(mel, samples)
        if len(audio) and not torch.stack(audio.aminmax()).isfinite().all():
            raise InputError(f"{name} gives audio that is not finite. {OTHER_SETTINGS}")
        return audio

    # Scores.

    @cached_property
    def _listener(self) -> Listener:
        return Listener(self.features, needs_pesq=self.monitor == "val/pesq")

    def _check(self, batch: Clip | Segments) -> None:
        check_batch(batch, Clip if isinstance(batch, Clip) else Segments, repr(self.features))

    def _clips(self, batch: Clip | Segments, results: SetResults) -> Iterable[Clip]:
        self._check(batch)
        return (
            [batch]
            if isinstance(batch, Clip)
            else clips_in(batch, results.number_items(len(batch.mel))[0], self.features)
        )

    def _score_clip(self, clip: Clip, loss: Tensor, count: int, results: SetResults) -> Tensor:
        """Updates the metrics with the clip's mean `loss` over `count` and with its resynthesis, which it returns."""
        length = max((clip.mel.shape[1] - 1) * self.features.hop_length, 1) if clip.audio is None else len(clip.audio)
        audio, is_shown = self._resynthesise(clip.mel, length).numpy(), clip.number < self.previews
        return torch.from_numpy(score_clip(results, clip, audio, float(loss), count, self._listener, is_shown))

    def on_validation_epoch_end(self) -> None:
        for results in self.evaluation:
            heard = {f"{results.prefix}/{name}": score for name, score in finish_set(results).items()}
            self.log_dict(heard, add_dataloader_idx=False, sync_dist=True)  # They agree, but Lightning would warn.
            is_steering = any(self.monitor == f"{results.prefix}/{name}" for name in self._listener.judges)
            if is_steering and self.monitor not in heard and self._is_being_fitted and not self.trainer.sanity_checking:
                raise InputError(
                    f"{self.monitor} cannot steer this run: no validation clip brings a recording of speech. "
                    "Add some, or set --model.monitor val/loss."
                )

    on_test_epoch_end = on_validation_epoch_end


def _fill(audio: Tensor, pieces: Iterable[Tensor]) -> Tensor:
    place = 0
    for piece in pieces:
        audio[place : place + len(piece)] = piece[: max(len(audio) - place, 0)]
        place += len(piece)
    return audio
