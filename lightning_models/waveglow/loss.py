"""The spectral energy distance of Gritsenko et al. (2020), which trains the flows by what they generate."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models import kernels
from lightning_models.waveglow.features import WaveGlowFeatures

_WINDOW_HOPS = (1, 2, 4)
_SAMPLES_PER_BAND = 12
_LOUDNESS = 0.15  # Hearing follows about this power of the energy.
_HARMONICS_HERTZ, _HARMONICS_WEIGHT = 4000, 2.0
# Without it the network answers with steady tones, which sound metallic. The paper's 0.5 learns more slowly.
_REPULSION = 0.2
_SCALE = 3.0  # Brings the loss near 1.


def _loudness(audio: Tensor, features: WaveGlowFeatures) -> Tensor:
    """[..., values] of [..., samples]: bands at three resolutions and the finest one's low bins, each part's mean."""
    parts = []
    for hops in _WINDOW_HOPS:
        size = 4 * max(hops * features.hop_length // 4, 1)
        frames = F.pad(audio, (0, max(size - audio.shape[-1], 0))).unfold(-1, size, size // 4)
        power = kernels.power_spectrum(frames * torch.hann_window(size, device=audio.device)) / size
        count = max(size // _SAMPLES_PER_BAND, 1)
        bands = replace(features, n_fft=size, win_length=size, hop_length=1, n_mels=count, fmin=0, fmax=None).filters()
        parts.append((power @ kernels.to_device(F.normalize(bands, p=1), audio.device).T, 1.0))
    parts.append((power[..., : _HARMONICS_HERTZ * size // features.sample_rate + 1], _HARMONICS_WEIGHT))
    flat = [(part.flatten(-2), weight) for part, weight in parts]
    return torch.cat(
        [(part + 1e-9).log().mul(_LOUDNESS).exp() * (weight / part.shape[-1]) for part, weight in flat], -1
    )


def energy_distance(draws: Tensor, target: Tensor, features: WaveGlowFeatures) -> Tensor:
    """[batch]: how far two `draws` [2, batch, samples] lie from the `target`, less how far they lie apart."""
    with kernels.without_autocast(draws):
        drawn, wanted = _loudness(draws.float(), features), _loudness(target.float(), features)
    return _SCALE * ((drawn - wanted).abs().sum(2).mean(0) - _REPULSION * (drawn[0] - drawn[1]).abs().sum(1))
