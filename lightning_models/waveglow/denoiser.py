"""Taking out the faint, steady tone that a trained WaveGlow adds to everything."""

import math

import torch
from torch import Tensor

from lightning_models.audio.spectra import amplitude
from lightning_models.waveglow.features import WaveGlowFeatures


class Denoiser:
    """Subtracts `bias` from the amplitudes of audio that comes in pieces."""

    def __init__(self, features: WaveGlowFeatures, bias: Tensor) -> None:
        self.features, self.bias = features, bias
        # A sample depends on the frames that cover it, and so on the audio for one window's length either way.
        self.margin = math.ceil(features.n_fft / features.hop_length) * features.hop_length
        self.held: Tensor | None = None
        self.given = 0  # How much of `held` is only context.

    def push(self, audio: Tensor, is_last: bool) -> Tensor:
        held = self.held = audio.cpu() if self.held is None else torch.cat([self.held, audio.cpu()], dim=1)
        length, hop = held.shape[1], self.features.hop_length
        stop = length if is_last else (length - self.margin) // hop * hop
        if stop <= self.given:
            return audio[:, :0]
        spectrum = self.features.stft(held.float())
        kept = (1 - self.bias / amplitude(spectrum).clamp_min(1e-18)).clamp_min(0)
        clean = self.features.istft(spectrum * kept, length)[:, self.given : stop]
        self.given = min(stop, self.margin)
        self.held = held[:, stop - self.given :]
        return clean.to(audio.device)
