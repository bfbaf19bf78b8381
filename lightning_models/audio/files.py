"""Reading recordings as mono float32 at any rate, and writing WAV files."""

import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from lightning_models.audio.decoders import BLOCK, FFMPEG_SUFFIXES, Blocks, check_duration, decode
from lightning_models.audio.excerpts import split_excerpt
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write
from lightning_models.files.remote import Location

SEEKABLE_SUFFIXES = (".wav", ".wave", ".flac", ".aif", ".aiff")
AUDIO_SUFFIXES = (*SEEKABLE_SUFFIXES, ".ogg", ".oga", ".opus", *FFMPEG_SUFFIXES)
_MAX_SAMPLE = 64.0  # Far above any overshoot, and far below 16-bit values that were stored as floats.
_RESAMPLER_REACH = 0.05  # Seconds.
_OPPOSED = -0.5  # The correlation below which channels count as being in opposite phase.
_STEP = 2.0**-15  # Of 16-bit audio.


class Facts(NamedTuple):
    frames: int
    rate: int
    peak: float
    checksum: int
    """Of the decoded mono samples, so a copy in another lossless format has the same."""


def check_samples(samples: np.ndarray, origin: object) -> None:
    peak = np.abs(samples).max(initial=0)
    if not np.isfinite(peak):
        raise InputError(f"{origin} has samples that are NaN or infinite. Export it again, or remove it.")
    if peak > _MAX_SAMPLE:
        raise InputError(f"{origin} has samples as large as {peak:,.0f}. Scale it to between -1 and 1.")


def check_level(peak: float, origin: object) -> None:
    """For a whole recording whose level matters. A 16-bit one that holds anything reaches one step."""
    if 0 < peak <= 1.001 * _STEP and peak != _STEP:
        raise InputError(
            f"{origin} has a peak of {peak:.1e}, so its mel would be empty. Floats were probably divided by 32,768 "
            "though they lay between -1 and 1 already. Scale it to that range or, if it is silent, remove it."
        )


def mixed(channels: np.ndarray) -> np.ndarray:
    """The mean of [frames, channels], with any channel that would cancel the ones before it turned over."""
    if channels.shape[1] == 1:
        return np.ascontiguousarray(channels[:, 0])
    products, signs = np.einsum("na,nb->ab", channels, channels, dtype=np.float64), np.zeros(channels.shape[1])
    for number in range(len(signs)):
        bound = _OPPOSED * math.sqrt(max(signs @ products @ signs, 0) * products[number, number])
        signs[number] = -1 if signs @ products[number] < bound else 1
    mean: np.ndarray = (channels if signs.min() > 0 else channels * signs.astype(channels.dtype)).mean(axis=1)
    return mean


def _mono_blocks(path: Path, start: int = 0, stop: float = math.inf) -> Blocks:
    """Of a file, or of an excerpt."""
    name, first, last = split_excerpt(str(path))
    if name == str(path) or path.is_file():
        yield from _blocks_of_file(path, start, stop)
        return
    with closing(_blocks_of_file(Path(name), 0, 1)) as head:
        rate = next(head)[1]
    offset, frames = round(first * rate), 0
    end = min(offset + stop, round(last * rate) if last < math.inf else last)
    for block, _ in _blocks_of_file(Path(name), offset + start, end):
        frames += len(block)
        yield block, rate
    if frames == start == 0:
        raise InputError(f"{name} has no samples from {first:g} to {last:g} s. Correct that segment, or remove it.")


def _blocks_of_file(path: Path, start: int, stop: float) -> Blocks:
    if not path.is_file():
        raise InputError(f"There is no audio file at {path}. Check the path.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Replace it, or remove it.")
    frames, first_rate = 0, None
    with closing(decode(path, start, stop)) as blocks:
        for block, rate in blocks:
            if rate != (first_rate := first_rate or rate):
                raise InputError(f"{path} joins recordings at {first_rate:,} and {rate:,} Hz. Split or convert it.")
            check_samples(block, path)
            check_duration(path, (frames := frames + len(block)) / rate)
            yield mixed(block), rate
    if frames == start == 0:
        raise InputError(f"{path} is empty: it holds no samples. Replace it, or remove it.")


def examine(path: Path) -> Facts:
    """Decode a whole recording, a block at a time, and refuse it if anything is wrong."""
    checksum, frames, rate, peak = hashlib.blake2b(digest_size=8), 0, 0, 0.0
    for block, rate in _mono_blocks(path):  # noqa: B007
        checksum.update(block.data)
        frames, peak = frames + len(block), max(peak, float(np.abs(block).max(initial=0)))
    return Facts(frames, rate, peak, int.from_bytes(checksum.digest()))


def read_blocks(path: Path, rate: int) -> Iterator[np.ndarray]:
    """A recording at `rate`, in pieces of any length."""
    resampler = None
    for block, own_rate in _mono_blocks(path):
        if own_rate != rate:
            resampler = resampler or soxr.ResampleStream(own_rate, rate, 1)
        yield resampler.resample_chunk(block) if resampler else block
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def read_audio(path: Path, rate: int) -> np.ndarray:
    samples = np.concatenate(list(read_blocks(path, rate)))
    return fitted(samples, max(len(samples), 1))


def read_crop(
    path: Path, own_rate: int, rate: int, start: int, length: int, decoded: np.ndarray | None = None
) -> np.ndarray:
    """`read_audio(path, rate)[start : start + length]` with zeros past the end, decoding little else.

    The whole file may have been `decoded` already, at its own rate.
    """
    common = math.gcd(own_rate, rate)
    # Reading starts on an instant that both rates share, so the resampler's phase is that of the whole file.
    margin = 0 if own_rate == rate else math.ceil(_RESAMPLER_REACH * rate)
    first = max(start - margin, 0) * common // rate
    stop = math.ceil((start + length + margin) * own_rate / rate)
    begin = first * own_rate // common
    blocks = [block for block, _ in _mono_blocks(path, begin, stop)] if decoded is None else [decoded[begin:stop]]
    samples = resample(np.concatenate([np.zeros(0, np.float32), *blocks]), own_rate, rate)
    return fitted(samples[start - first * rate // common :], length)


def resample(samples: np.ndarray, own_rate: float, rate: float) -> np.ndarray:
    converted: np.ndarray = samples if own_rate == rate else soxr.resample(samples, own_rate, rate)
    return converted


def rate_for_speed(rate: int, speed: float) -> int:
    """Samples at this rate play `speed` times as fast at `rate`. A round one keeps the resampler's ratio simple."""
    return rate if speed == 1 else round(rate / speed / 50) * 50


def fitted(samples: np.ndarray, length: int) -> np.ndarray:
    """`samples` cut to `length`, or filled up to it with zeros."""
    return samples[:length] if len(samples) >= length else np.pad(samples, (0, length - len(samples)))


def _blocks_within_full_scale(samples: np.ndarray) -> Iterator[np.ndarray]:
    """In blocks, so that an hour of sound is never copied whole."""
    blocks, finite = np.array_split(samples, len(samples) // BLOCK + 1), partial(np.nan_to_num, posinf=0, neginf=0)
    peak = max(np.abs(finite(block)).max(initial=1) for block in blocks)
    return (finite(block) / peak for block in blocks)


def within_full_scale(samples: np.ndarray) -> np.ndarray:
    """Turned down as a whole if it is too loud, since clipping distorts."""
    return np.concatenate([*_blocks_within_full_scale(samples)])


def write_wav(path: Location, samples: np.ndarray, rate: int) -> None:
    """Write 16-bit mono atomically, `within_full_scale`."""
    encoded = io.BytesIO()  # soundfile would swallow the error of a full disk.
    with soundfile.SoundFile(encoded, "w", rate, 1, "PCM_16", format="WAV") as sound:
        for block in _blocks_within_full_scale(samples):
            sound.write(np.minimum(np.rint(block / _STEP), 32767).astype(np.int16))
    with atomic_write(path) as stream:
        stream.write(encoded.getbuffer())
