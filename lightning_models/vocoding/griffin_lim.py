"""Finding a phase for magnitudes, and the vocoder without training that this makes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_models.audio.spectra import Features, amplitude

FAST_MOMENTUM = 0.99
"""Of Perraudin, Balazs and Søndergaard (2013)."""
_BASELINE_ITERATIONS = 60
_FIRST_FREE_ROUND = 6  # Before it, the estimate's amplitudes are no better than its random start.
_FREEDOM = 0.9
_TINY = 1e-18


class _MelMatch:
    """Scales each bin by how far the bands that cover it are from a mel's."""

    def __init__(self, features: Features, mel: Tensor) -> None:
        self.power, self.bands = features.power, features.unscale(mel) ** features.power
        self.filters = features.filters()
        self.spreading = features.spreading() * (self.filters.sum(0) > 0)[:, None]
        self.uncovered = 1 - self.spreading.sum(1, keepdim=True)

    def __call__(self, amplitudes: Tensor) -> Tensor:
        ratios = self.bands / (self.filters @ amplitudes**self.power).clamp_min(_TINY)
        return amplitudes * torch.addmm(self.uncovered, self.spreading, ratios).clamp_min(0) ** (1 / self.power)

    def settle(self, sharpened: Tensor, power: float) -> Tensor:
        """Match amplitudes that were raised to `power`, and from now on hold to the bands that they then have."""
        settled = self(self(sharpened ** (1 / power))) ** power
        self.bands = self.bands if power == 1 else self.filters @ settled**self.power
        return settled


@dataclass(frozen=True)
class GriffinLim:
    """It starts from zero phase, on the CPU."""

    features: Features
    iterations: int
    momentum: float = 0.0
    power: float = 1.0
    """What the amplitudes have been raised to, which matching a mel must keep."""

    def __call__(self, wanted: Tensor, mel: Tensor | None = None, start: Tensor | None = None) -> Tensor:
        """Audio of hop * (frames - 1) samples for amplitudes [bins, frames], still emphasised.

        With a `mel`, the amplitudes may move most of the way to those of the estimate, and are held to that mel.
        The audio begins with the samples `start`, so that it joins what came before.
        """
        if (samples := self.features.hop_length * (wanted.shape[1] - 1)) == 0:
            return wanted.new_zeros(0)

        def sound(spectrum: Tensor) -> Tensor:
            audio = self.features.istft(spectrum, samples)
            return audio if start is None else torch.cat([start, audio[len(start) :]])

        with torch.autocast("cpu", enabled=False):
            match = None if mel is None else _MelMatch(self.features, mel)
            wanted = wanted if match is None else match.settle(wanted, self.power)
            anchor = wanted ** (1 - _FREEDOM)
            audio, previous = sound(torch.complex(wanted, torch.zeros_like(wanted))), None
            for number in range(self.iterations):
                pushed = spectrum = self.features.stft(audio)
                if self.momentum and previous is not None:
                    pushed = spectrum.sub(previous, alpha=self.momentum / (1 + self.momentum))
                previous, target = spectrum, wanted
                if match is not None and number >= _FIRST_FREE_ROUND:
                    target = match(anchor * amplitude(spectrum) ** _FREEDOM)
                audio = sound(pushed * (target / amplitude(pushed).clamp_min(_TINY)))
        return audio


def untrained_audio(features: Features, mel: Tensor) -> Tensor:
    """The baseline for [bands, frames]: each band spread over its bins, and fast Griffin-Lim that holds to the mel."""
    with torch.autocast("cpu", enabled=False):
        match = _MelMatch(features, mel := mel.float().cpu())
        spectrum = match.spreading @ (match.bands / match.filters.sum(1, keepdim=True).clamp_min(_TINY))
    griffin_lim = GriffinLim(features, _BASELINE_ITERATIONS, FAST_MOMENTUM)
    return features.deemphasise(griffin_lim(spectrum ** (1 / features.power), mel))
