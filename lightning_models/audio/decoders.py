"""Decoding a file to blocks of samples: MP3 and what is in a container through FFmpeg, and the rest by libsndfile."""

import math
import os
import re
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from lightning_models.audio.layouts import Part, PartReader, irregular_parts
from lightning_models.errors import InputError

FFMPEG_SUFFIXES = (".mp3", ".m4a", ".aac")
MAX_HOURS, BLOCK = 12, 1 << 18
_FFMPEG_FORMATS = "mp3,aac,mov,matroska,flac"  # Left to itself, it would follow a playlist to other files and hosts.
_UNKNOWN_SIZE = 0x7FFF0000  # Programs that write a WAV to a pipe put at least this in its header.
_UNKNOWN_FRAMES, _UNRECOGNISED = 1 << 62, 1  # As libsndfile says them.
_MP3_FRAMES = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](.{4})", re.DOTALL)
_MOST_BAD_PACKETS = 0.05  # The tags between joined MP3s are bad packets too.
Blocks = Generator[tuple[np.ndarray, int], None, None]
"""[frames, channels] and the rate."""


class _Forward(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read where it can, which takes long in a compressed file."""

    def seekable(self) -> bool:
        return False


def native_name(path: Path) -> str | bytes:
    """soundfile cannot encode a name that is not UTF-8."""
    return str(path) if os.name == "nt" else os.fsencode(path)


def check_duration(origin: object, seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"{origin} is longer than {MAX_HOURS} hours. Split it.")


def _cut_short(path: Path) -> InputError:
    return InputError(f"{path} is cut short: it ends before its header says. Copy it again, or remove it.")


def _unreadable(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged, cut short or not audio ({reason.strip('. ')}). Replace it, or remove it.")


def _check_header(path: Path, sound: soundfile.SoundFile) -> None:
    """libsndfile reads what there is of a truncated file, and tells only its log."""
    sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info)
    if (sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE) or "lacks an end-of-stream" in sound.extra_info:
        raise _cut_short(path)
    if sound.frames < _UNKNOWN_FRAMES:  # A streamed FLAC does not know its length.
        check_duration(path, sound.frames / sound.samplerate)


def _sndfile_blocks(path: Path, part: Part | None, start: int, stop: float) -> Generator[Any, None, int]:
    """It returns the place that it has reached."""
    with nullcontext(native_name(path)) if part is None else PartReader(path, part) as file, _Forward(file) as sound:
        if sound.format == "MP3":  # Under another ending. libsndfile would stop at a length that it has guessed.
            yield from _ffmpeg_blocks(path, start, stop)
            return 0
        _check_header(path, sound)
        # Seeks land off their mark in Ogg, and telephone codecs have none.
        can_seek = start > 0 and sound.format != "OGG" and soundfile.SoundFile.seekable(sound)
        place: int = sound.seek(min(start, sound.frames)) if can_seek else 0
        while place < stop and len(block := sound.read(int(min(stop - place, BLOCK)), "float32", True)):
            yield block[max(start - place, 0) :], sound.samplerate
            place += len(block)
        if place < min(stop, sound.frames * 0.99) and sound.frames < _UNKNOWN_FRAMES:
            raise _cut_short(path)
        return place


def _frames(path: Path, container: Any, stated: int) -> Iterator[tuple[np.ndarray, int]]:
    import av

    converters, packets, bad = dict[tuple[object, ...], Any](), 0, 0
    for packet in container.demux(audio=0):
        packets += 1
        try:
            decoded = packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":
                raise
            decoded, bad = [], bad + 1
        for frame in decoded:
            if (kind := (frame.format.name, frame.layout.name, frame.sample_rate)) not in converters:
                converters[kind] = av.AudioResampler("fltp")
            yield from ((one.to_ndarray().T, one.sample_rate) for one in converters[kind].resample(frame))
    if bad > max(_MOST_BAD_PACKETS * packets, 2):
        raise _unreadable(path, f"{bad:,} of its {packets:,} frames are no MP3")
    if packets < 0.99 * stated:
        raise _cut_short(path)


def _ffmpeg_blocks(path: Path, start: int, stop: float) -> Blocks:
    import av

    try:
        with path.open("rb") as stream:
            stated = _MP3_FRAMES.search(stream.read(1 << 16))
            stream.seek(0)
            options = {"format_whitelist": _FFMPEG_FORMATS}
            with av.open(stream, "r", container_options=options, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise _unreadable(path, "it has no sound track")
                is_stated = stated is not None and container.format.name == "mp3"
                held, kind, first, place = list[np.ndarray](), (0, 0), 0, 0
                for frame, rate in _frames(path, container, int.from_bytes(stated[1]) if stated and is_stated else 0):
                    if held and (kind != (rate, frame.shape[1]) or place - first >= BLOCK):
                        yield np.concatenate(held)[max(start - first, 0) :], kind[0]
                        held, first = [], place
                    held.append(frame[: int(min(stop - place, len(frame)))])
                    kind, place = (rate, frame.shape[1]), place + len(frame)
                    if place >= stop:
                        break
                if held:
                    yield np.concatenate(held)[max(start - first, 0) :], kind[0]
    except av.FFmpegError as error:
        raise _unreadable(path, str(error.strerror)) from None


def _is_for_ffmpeg(path: Path) -> bool:
    if path.suffix.lower() not in FFMPEG_SUFFIXES:
        return False
    with path.open("rb") as stream:
        return stream.read(4) not in (b"RIFF", b"FORM", b"OggS")


def decode(path: Path, start: int = 0, stop: float = math.inf) -> Blocks:
    """The frames from `start` to `stop`. The contents decide on the format, since endings are often wrong."""
    if _is_for_ffmpeg(path):
        yield from _ffmpeg_blocks(path, start, stop)
        return
    try:
        for part in irregular_parts(path) or [None]:
            passed = yield from _sndfile_blocks(path, part, start, stop)
            if (stop := stop - passed) <= 0:
                return
            start = max(start - passed, 0)
    except soundfile.LibsndfileError as error:
        if error.code != _UNRECOGNISED or part is not None:
            raise _unreadable(path, error.error_string) from None
        yield from _ffmpeg_blocks(path, start, stop)
