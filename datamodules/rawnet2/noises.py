"""Synthetic noises of the kinds that people record in: steady hiss and rumble, engines and cries, taps and crackle."""

from functools import lru_cache

import numpy as np

from lightning_models.audio import degradations as degrade

COUNT, _SAMPLES = 600, 1 << 15
_TONAL, _CLICKING, _SWELLING = 0.35, 0.15, 0.5  # Shares of the noises.


def _wandering(rate: int, hertz: float, random: np.random.Generator) -> np.ndarray:
    """A line through normal draws, so many a second."""
    points = int(_SAMPLES / rate * hertz) + 3
    return np.interp(np.linspace(0, points - 1, _SAMPLES), np.arange(points), random.standard_normal(points))


@lru_cache(COUNT)
def synthetic_noise(number: int, rate: int) -> np.ndarray:
    """About two seconds, always the same for a number. They are kept, so do not change them."""
    random = np.random.default_rng([2, number])
    samples, slope, draw = random.standard_normal(_SAMPLES), random.uniform(0, 0.8), random.random()
    if draw < _TONAL:
        glide = random.uniform(0, 0.25) * _wandering(rate, random.uniform(1, 8), random)
        pitch = np.exp(random.uniform(np.log(40), np.log(1200)) + glide)
        samples, slope = samples * 10 ** random.uniform(-3, -0.7) + pitch.cumsum() / rate % 1 - 0.5, -random.random()
    elif draw < _TONAL + _CLICKING:
        clicks = (random.random(_SAMPLES) < random.uniform(2, 60) / rate) * random.lognormal(0, 1, _SAMPLES)
        decay = np.logspace(0, -3, int(random.uniform(0.002, 0.1) * rate))
        samples *= np.fft.irfft(np.fft.rfft(clicks) * np.fft.rfft(decay, _SAMPLES)) + 0.01
    if random.random() < _SWELLING:
        samples *= np.exp(random.uniform(0.3, 2) * _wandering(rate, random.uniform(1, 12), random))
    samples = degrade.equalised(degrade.coloured(samples, rate, slope), rate, 8, random)
    return (samples / degrade.rms(samples)).astype(np.float32)
