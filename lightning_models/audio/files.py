"""Reading recordings as mono float32 at any rate, and writing WAV files."""

import hashlib
import io
import math
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from lightning_models.audio.excerpts import split_excerpt
from lightning_models.errors import InputError
from lightning_models.extras import require
from lightning_models.storage.atomic import atomic_write
from lightning_models.storage.remote import Location

SEEKABLE_SUFFIXES = (".wav", ".wave", ".flac", ".aif", ".aiff")
_CONTAINER_SUFFIXES = (".m4a", ".aac")
AUDIO_SUFFIXES = (*SEEKABLE_SUFFIXES, ".ogg", ".oga", ".opus", ".mp3", *_CONTAINER_SUFFIXES)
MAX_HOURS = 12
_MAX_SAMPLE = 64.0  # Far above any overshoot, and far below 16-bit values that were stored as floats.
_BLOCK = 1 << 18
_RESAMPLER_REACH = 0.05  # Seconds.
_UNKNOWN_SIZE = 0x7FFF0000  # Programs that write a WAV to a pipe put at least this in its header.
_OPPOSED = -0.5  # The correlation below which channels count as being in opposite phase.
_SIGNATURE = "lightning-models"
_Blocks = Generator[tuple[np.ndarray, int], None, None]  # [frames, channels] and the rate.


class Facts(NamedTuple):
    frames: int
    rate: int
    peak: float
    checksum: int
    """Of the decoded mono samples, so a copy in another lossless format has the same."""


class _Forward(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read where it can, and a seek makes the MP3 decoder print errors."""

    def seekable(self) -> bool:
        return False


def _cut_short(path: Path) -> InputError:
    return InputError(f"{path} is cut short: it ends before its header says. Copy it again, or remove it.")


def _check_header(path: Path, sound: soundfile.SoundFile) -> None:
    """libsndfile reads what there is of a truncated file, and tells only its log."""
    sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info)
    if (sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE) or "lacks an end-of-stream" in sound.extra_info:
        raise _cut_short(path)
    if sound.frames < 1 << 62:  # A streamed FLAC does not know its length.
        _check_duration(path, sound.frames / sound.samplerate)


def _check_duration(origin: object, seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"{origin} is longer than {MAX_HOURS} hours. Split it.")


def _states_its_length(path: Path, sound: soundfile.SoundFile) -> bool:
    if sound.format != "MP3":
        return bool(sound.frames < 1 << 62)
    with path.open("rb") as stream:  # Without this tag, an MP3's length is an estimate.
        return re.search(rb"(Xing|Info)\0\0\0", stream.read(1 << 16)) is not None


def _sndfile_blocks(path: Path, start: int, stop: float) -> _Blocks:
    try:
        with _Forward(path) as sound:
            _check_header(path, sound)
            # Seeks land off their mark in OGG, and lose the bit reservoir in MP3.
            can_seek = start > 0 and sound.format not in ("OGG", "MP3")
            place = sound.seek(min(start, sound.frames)) if can_seek else 0
            while place < stop and len(block := sound.read(int(min(stop - place, _BLOCK)), "float32", True)):
                yield block[max(start - place, 0) :], sound.samplerate
                place += len(block)
            if place < min(stop, sound.frames * 0.99) and _states_its_length(path, sound):
                raise _cut_short(path)
    except soundfile.LibsndfileError as error:
        raise _unreadable(path, error.error_string) from None


def _container_blocks(path: Path, start: int, stop: float) -> _Blocks:
    av = require("av", "m4a", path)
    try:
        # The format is named, because FFmpeg would follow a playlist in disguise to other files and hosts.
        with path.open("rb") as stream, av.open(stream, "r", "aac" if path.suffix.lower() == ".aac" else "m4a") as file:
            if not file.streams.audio:
                raise _unreadable(path, "it has no sound track")
            converter, place = av.AudioResampler("fltp"), 0
            for frame in (part for packed in file.decode(audio=0) for part in converter.resample(packed)):
                yield frame.to_ndarray().T[max(start - place, 0) : int(min(stop - place, _BLOCK))], frame.sample_rate
                if (place := place + frame.samples) >= stop:
                    return
    except av.FFmpegError as error:
        raise _unreadable(path, str(error.strerror)) from None


def _unreadable(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged, cut short or not audio ({reason.strip('. ')}). Replace it, or remove it.")


def check_samples(samples: np.ndarray, origin: object) -> None:
    peak = np.abs(samples).max(initial=0)
    if not np.isfinite(peak):
        raise InputError(f"{origin} has samples that are NaN or infinite. Export it again, or remove it.")
    if peak > _MAX_SAMPLE:
        raise InputError(f"{origin} has samples as large as {peak:,.0f}. Scale it to between -1 and 1.")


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


def _mono_blocks(path: Path, start: int = 0, stop: float = math.inf) -> _Blocks:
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


def _blocks_of_file(path: Path, start: int, stop: float) -> _Blocks:
    if not path.is_file():
        raise InputError(f"There is no audio file at {path}. Check the path.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty. Replace it, or remove it.")
    decode, frames = _container_blocks if path.suffix.lower() in _CONTAINER_SUFFIXES else _sndfile_blocks, 0
    with closing(decode(path, start, stop)) as blocks:
        for block, rate in blocks:
            check_samples(block, path)
            _check_duration(path, (frames := frames + len(block)) / rate)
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


def read_crop(path: Path, own_rate: int, rate: int, start: int, length: int) -> np.ndarray:
    """`read_audio(path, rate)[start : start + length]` with zeros past the end, decoding little else."""
    common = math.gcd(own_rate, rate)
    # Reading starts on an instant that both rates share, so the resampler's phase is that of the whole file.
    margin = 0 if own_rate == rate else math.ceil(_RESAMPLER_REACH * rate)
    first = max(start - margin, 0) * common // rate
    stop = math.ceil((start + length + margin) * own_rate / rate)
    blocks = [block for block, _ in _mono_blocks(path, first * own_rate // common, stop)]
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


def write_wav(path: Location, samples: np.ndarray, rate: int) -> None:
    """Write 16-bit mono atomically. Samples beyond full scale are clipped."""
    encoded = io.BytesIO()  # soundfile would swallow the error of a full disk.
    with soundfile.SoundFile(encoded, "w", rate, 1, "PCM_16", format="WAV") as sound:
        sound.software = _SIGNATURE
        for start in range(0, len(samples), _BLOCK):
            steps = np.rint(np.nan_to_num(samples[start : start + _BLOCK]).clip(-1, 1) * 32768)
            sound.write(np.minimum(steps, 32767).astype(np.int16))
    with atomic_write(path) as stream:
        stream.write(encoded.getbuffer())


def is_our_wav(path: Path) -> bool:
    """Whether `write_wav` wrote this file, so that it is no recording of the user's."""
    try:
        with soundfile.SoundFile(path) as sound:
            return bool(sound.software.startswith(_SIGNATURE))
    except soundfile.LibsndfileError:
        return False
