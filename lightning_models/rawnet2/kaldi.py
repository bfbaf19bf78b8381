"""Kaldi's `wav.scp`, `segments` and `utt2spk`."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from lightning_models.audio.excerpts import excerpt
from lightning_models.errors import InputError
from lightning_models.storage.lists import as_path_text, entries_of


def _table(path: Path, form: str) -> Iterator[tuple[int, str, str]]:
    seen: set[str] = set()
    for line, text in entries_of(path):
        if len(fields := text.split(maxsplit=1)) != 2:
            raise InputError(f"{path}, line {line}: {text[:200]!r} is not `{form}`. Correct the line, or remove it.")
        if fields[0] in seen:
            raise InputError(f"{path}, line {line}: the utterance {fields[0]} is listed twice. Remove one line.")
        seen.add(fields[0])
        yield line, fields[0], fields[1]


def read_scp(path: Path) -> tuple[Path, dict[str, str]]:
    """A root, and each utterance's file or excerpt: absolute, or from that root.

    Kaldi's relative paths start where its scripts are run. That is taken to be the list's folder, or the nearest one
    above it, or else the working directory: whichever has the first such file.
    """
    root, files = None, {}
    for line, utterance, text in _table(path, "UTTERANCE PATH"):
        if text.endswith("|") or text.startswith("|"):
            raise InputError(
                f"{path}, line {line}: this is a command, and we never run one. Give the file's own path: "
                "WAV, FLAC, OGG, MP3 and M4A are read directly."
            )
        file = files[utterance] = as_path_text(text)
        if root is None and not file.startswith("/"):
            bases = (*path.absolute().parents, Path.cwd())
            root = next((base for base in bases if os.access(base / file, os.F_OK)), path.parent)
        if not os.access(file if file.startswith("/") else f"{root}/{file}", os.F_OK):
            raise InputError(f"{path}, line {line}: there is no file {file}. Correct the line, or remove it.")
    segments = path.with_name("segments")
    return root or path.parent, _read_segments(segments, files) if segments.exists() else files


def _read_segments(path: Path, recordings: dict[str, str]) -> dict[str, str]:
    """Each utterance's excerpt. An end of -1 is the recording's."""
    form, excerpts = "UTTERANCE RECORDING START END", {}
    for line, utterance, text in _table(path, form):
        recording, *times = text.split()
        try:
            start, end = map(float, times)
        except ValueError:
            start = end = math.nan
        if not (0 <= start < math.inf and (end > start or end == -1)):
            raise InputError(
                f"{path}, line {line}: this is not `{form}`, in seconds and in that order. Correct the line."
            )
        if recording not in recordings:
            raise InputError(f"{path}, line {line}: wav.scp has no recording {recording}. Add it, or remove the line.")
        excerpts[utterance] = excerpt(recordings[recording], start, math.inf if end == -1 else end)
    if not excerpts:
        raise InputError(f"{path} lists no utterances. Fill it in, or remove it to use whole recordings.")
    return excerpts


def read_speakers(path: Path, utterances: dict[str, str]) -> list[str]:
    """The speaker of each of `utterances`."""
    speakers = {utterance: speaker for _, utterance, speaker in _table(path, "UTTERANCE SPEAKER")}
    if missing := next((utterance for utterance in utterances if utterance not in speakers), None):
        raise InputError(f"{path} has no line for the utterance {missing}. Add one, or remove that utterance.")
    return [speakers[utterance] for utterance in utterances]
