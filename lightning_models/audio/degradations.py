"""What happens to speech outside a studio. Each function keeps the rate and, but for pauses, the length."""

import io

import numpy as np
import soundfile
import soxr

from lightning_models.audio.files import fitted, resample

_FLAT_BELOW_HERTZ = 50
_TELEPHONE_RATE = 8000
_HEADROOM = 0.9
_RIPPLES = 20


def rms(samples: np.ndarray) -> float:
    return max(float(np.sqrt(np.mean(np.square(samples)))), 1e-9)


def coloured(white: np.ndarray, rate: int, slope: float) -> np.ndarray:
    """With a `slope` of 0.5 white noise turns pink, and with 1 brown."""
    hertz = np.fft.rfftfreq(len(white), 1 / rate).clip(_FLAT_BELOW_HERTZ)
    return np.fft.irfft(np.fft.rfft(white) * hertz**-slope, len(white))


def equalised(samples: np.ndarray, rate: int, decibels: float, random: np.random.Generator) -> np.ndarray:
    """With random hills and valleys in its spectrum, which are narrower at low frequencies, as a microphone's are."""
    places, orders = np.log1p(np.fft.rfftfreq(len(samples), 1 / rate) / 200), np.arange(1, _RIPPLES + 1)
    curve = np.cos(np.linspace(0, np.pi, 256)[:, None] * orders) @ (random.standard_normal(_RIPPLES) / orders**0.7)
    gains = 10 ** (decibels / 20 * np.interp(places, np.linspace(0, np.log1p(rate / 400), 256), curve))
    return np.fft.irfft(np.fft.rfft(samples) * gains, len(samples))


def with_noise(samples: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    noisy: np.ndarray = samples + noise * (rms(samples) / rms(noise) * 10 ** (-snr_db / 20))
    return noisy


def room_tail(seconds: float, rate: int, random: np.random.Generator) -> np.ndarray:
    """An echo that falls by 60 dB in that time."""
    length = int(seconds * rate)
    return random.standard_normal(length) * np.exp(np.linspace(0, np.log(1e-3), length))


def room_response(tail: np.ndarray, strength: float) -> np.ndarray:
    """The direct sound, and an echo of `strength` times its amplitude."""
    return np.concatenate([[1.0], tail * (strength / np.linalg.norm(tail))])


def in_room(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    size, direct = 1 << (len(samples) + len(response)).bit_length(), int(np.abs(response).argmax())
    echoed = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size))[direct : direct + len(samples)]
    return echoed * (rms(samples) / rms(echoed))


def through_rate(samples: np.ndarray, rate: int, other: int, quality: str = "HQ") -> np.ndarray:
    there = soxr.resample(samples, rate, other, quality)
    return fitted(resample(there, other, rate), len(samples))


def _coded(samples: np.ndarray, subtype: str) -> np.ndarray:
    """At the telephone's rate."""
    file, scale = io.BytesIO(), _HEADROOM / (np.abs(samples).max(initial=0) or 1)
    soundfile.write(file, samples * scale, _TELEPHONE_RATE, subtype, format="WAV")
    file.seek(0)
    decoded: np.ndarray = soundfile.read(file, len(samples), dtype="float32")[0] / scale
    return decoded


def through_gsm(samples: np.ndarray, rate: int) -> np.ndarray:
    decoded = _coded(resample(samples, rate, _TELEPHONE_RATE), "GSM610")
    return fitted(resample(decoded, _TELEPHONE_RATE, rate), len(samples))


def through_telephone(
    samples: np.ndarray, rate: int, low: float = 300, high: float = 3400, order: int = 6
) -> np.ndarray:
    """A band with Butterworth's slopes, at 8 kHz and in G.711's 8 bits."""
    narrow = fitted(narrow := resample(samples, rate, _TELEPHONE_RATE), max(len(narrow), 1))
    hertz = np.fft.rfftfreq(len(narrow), 1 / _TELEPHONE_RATE).clip(1)
    gains = ((1 + (low / hertz) ** (2 * order)) * (1 + (hertz / high) ** (4 * order))) ** -0.5
    line = _coded(np.fft.irfft(np.fft.rfft(narrow) * gains, len(narrow)), "ULAW")
    return fitted(resample(line, _TELEPHONE_RATE, rate), len(samples))


def with_pauses(
    samples: np.ndarray, places: list[int], length: int, level: float, random: np.random.Generator
) -> np.ndarray:
    """Before each of `places`, `length` samples of hiss at `level` times the speech's amplitude."""
    first, *parts = np.split(samples, places)
    hiss = level * rms(samples)
    return np.concatenate([first, *(x for part in parts for x in (random.normal(0, hiss, length), part))])
