"""Synthetic voices for the demo: vowels with each speaker's own pitch, vocal tract and breath."""

from pathlib import Path

import numpy as np

from lightning_models.audio.files import write_wav

RATE = 16_000
_VOWELS = np.array([[730, 1090, 2440], [270, 2290, 3010], [300, 870, 2240], [530, 1840, 2480], [570, 840, 2410]])
_SYLLABLE = RATE // 5


def utterance(speaker: int, number: int, syllables: int = 8) -> np.ndarray:
    voice, random = np.random.default_rng([0, speaker]), np.random.default_rng([1, speaker, number])
    pitch, tract, tilt, breath = voice.uniform([90, 0.85, 0.3, 0.01], [260, 1.2, 1.2, 0.1])
    upper = voice.uniform([3200, 4500], [4300, 6500])
    hertz, parts = np.fft.rfftfreq(_SYLLABLE, 1 / RATE), []
    for vowel in random.integers(len(_VOWELS), size=syllables):
        first, last = random.uniform(0.88, 1.12, 2)
        glide = pitch * np.linspace(first, last, _SYLLABLE)
        source = np.diff(np.floor(glide.cumsum() / RATE), prepend=0) + breath * random.standard_normal(_SYLLABLE)
        formants = np.concatenate([_VOWELS[vowel] * tract, upper]) * random.uniform(0.96, 1.04, 5)
        shape = (1 / (1 + ((hertz - formants[:, None]) / 90) ** 2)).sum(0) / (1 + hertz / 500) ** tilt
        parts.append(np.fft.irfft(np.fft.rfft(source) * shape) * np.hanning(_SYLLABLE) ** 0.5)
    speech = np.concatenate(parts)
    noisy: np.ndarray = speech / np.abs(speech).max() / 2 + random.normal(
        0, 10 ** random.uniform(-3.3, -2), len(speech)
    )
    return noisy.astype(np.float32)


def write_voices(folder: Path) -> None:
    """No voice is in two splits."""
    for split, speakers in {"train": range(60), "val": range(60, 80), "test": range(80, 100)}.items():
        for speaker in speakers:
            for number in range(4):
                write_wav(folder / split / f"voice{speaker:02d}" / f"{number}.wav", utterance(speaker, number), RATE)
