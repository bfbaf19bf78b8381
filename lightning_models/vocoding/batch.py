"""The vocoders' batches. Lightning moves the tensors to the device, but no arrays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_models.audio.arrays import as_mel, as_waveform
from lightning_models.audio.files import check_level, read_audio
from lightning_models.audio.spectra import Features
from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.vocoding.inputs import MelInput


class Segments(NamedTuple):
    """A batch of clips with their mels."""

    mel: Tensor
    """[batch, bands, frames]"""
    target: Tensor
    """WaveGlow's audio [batch, samples], or the post-net's magnitudes [batch, frames, bins]."""
    lengths: np.ndarray | None
    """Each item's frames, if there is padding. The host needs them."""
    samples: int
    """How much sound the batch stands for."""
    bins: Tensor | None = None
    """How many of each item's lowest bins are to be learnt from, if not all are."""
    made_for: str | None = None
    """The features, in a datamodule's batch."""

    @property
    def counts(self) -> dict[str, int]:
        return {"items": len(self.mel), "samples": self.samples}

    def frames(self) -> list[int]:
        return [self.mel.shape[2]] * len(self.mel) if self.lengths is None else [int(x) for x in self.lengths]


def read_items(items: Sequence[Any], mel_input: MelInput) -> list[tuple[Tensor | None, Tensor | None]]:
    """The mel and the waveform that each brings: it is a path, a waveform, a (mel, waveform) pair or a mel."""
    read = [_read_item(item, mel_input) for item in items]
    check_level(max((float(audio.abs().max()) for _, audio in read if audio is not None), default=0), "The batch")
    return read


def _read_mel(values: Any, mel_input: MelInput) -> Tensor:
    if (mel := as_mel(values, mel_input.features.n_mels)).dim() == 2:
        mel_input.check_scale(mel, "An item's mel")
    return mel_input.converted(mel)


def _read_item(item: Any, mel_input: MelInput) -> tuple[Tensor | None, Tensor | None]:
    features = mel_input.features
    if isinstance(item, tuple) and len(item) == 2:
        mel, audio = _read_mel(item[0], mel_input), _read_item(item[1], mel_input)[1]
        if audio is None or mel.dim() != 2 or abs(mel.shape[1] - features.count_frames(len(audio))) > 1:
            raise InputError(
                f"A pair must be one mel and its waveform, with a frame for each {features.hop_length} samples."
            )
        audio = F.pad(audio, (0, mel_input.lead))[mel_input.lead :]
        return torch.cat([mel, mel[:, -1:]], 1)[:, : features.count_frames(len(audio))], audio  # Programs differ there.
    if isinstance(item, str | os.PathLike):
        return None, torch.from_numpy(read_audio(local_path(item), features.sample_rate))
    if np.ndim(item) == 2 and features.n_mels in np.shape(item):
        return _read_mel(item, mel_input), None
    if (samples := as_waveform(item).squeeze()).ndim != 1:
        raise InputError(
            f"An item is {list(samples.shape)}. Give a mono waveform, or a mel of {features.n_mels} bands."
        )
    return None, torch.from_numpy(samples)


def padded(mels: Sequence[Tensor], targets: Sequence[Tensor | None], features: Features, fill: float) -> Segments:
    """Of [bands, frames] each, which are filled up with `fill`, and of targets whose first axis is time."""
    frames = [mel.shape[1] for mel in mels]
    mel = torch.stack([F.pad(mel, (0, max(frames) - mel.shape[1]), value=fill) for mel in mels])
    known = [target for target in targets if target is not None]
    target = pad_sequence(known, batch_first=True) if len(known) == len(mels) else torch.empty(len(mels), 0)
    return Segments(
        mel, target, None if min(frames) == max(frames) else np.array(frames), sum(frames) * features.hop_length
    )


@dataclass
class Clip:
    """What our datamodules give for evaluation and prediction: one whole recording, or one mel."""

    number: int
    name: str
    mel: Tensor
    """[bands, frames]"""
    audio: np.ndarray | None = None
    """The recording, when it is to be scored."""
    samples: int | None = None
    """How long the result should be, when the mel was made from a recording."""
    magnitude: Tensor | None = None
    """[frames, bins], where a batch for the post-net brings that in place of the recording."""
    made_for: str | None = None


class Vocoded(NamedTuple):
    number: int
    samples: np.ndarray
