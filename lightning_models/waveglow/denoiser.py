"""Taking out the faint, steady tone that a trained WaveGlow adds to everything."""

import math

import torch
from torch import Tensor

from lightning_models.audio.spectra import amplitude
from lightning_models.waveglow.features import WaveGlowFeatures
from lightning_models.waveglow.synthesis import FoldedNetwork, Synthesis, seeded_noise

_PROBE_FRAMES = 88


def bias_spectrum(network: FoldedNetwork) -> Tensor:
    """[bins, 1]: the first frame of what the network makes of an all-zero mel without noise, as in the original."""
    features = network.architecture.features
    synthesis = Synthesis(network, seeded_noise(0, 0.0, network.architecture.group))
    audio = synthesis.push(torch.zeros(1, features.n_mels, _PROBE_FRAMES), is_last=True)
    return amplitude(features.stft(audio[0].cpu()))[:, :1]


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
        spectrum = self.features.stft(held)
        kept = (1 - self.bias / amplitude(spectrum).clamp_min(1e-18)).clamp_min(0)
        clean = self.features.istft(spectrum * kept, length)[:, self.given : stop]
        self.given = min(stop, self.margin)
        self.held = held[:, stop - self.given :]
        return clean.to(audio.device)
