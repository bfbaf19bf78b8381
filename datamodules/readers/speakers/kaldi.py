"""Kaldi's `wav.scp`, `segments` and `utt2spk`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from lightning_models.audio.excerpts import excerpt
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken, report_broken
from lightning_models.files.listing import FileFinder, as_path_text, composed
from lightning_models.files.tables.delimited import SEPARATORS, is_comment, words_of
from lightning_models.files.text import read_lines

_DECIMALS = re.compile(r"(\s+-?\d*[.,]\d+)+$")


def _table(path: Path, form: str, encoding: str | None) -> Iterator[tuple[int, str, str]]:
    seen: set[str] = set()
    for line, text in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        if not text.strip(SEPARATORS) or is_comment(text):
            continue
        if len(fields := text.split(maxsplit=1)) != 2:
            raise InputError(f"{path}, line {line}: {text[:200]!r} is not `{form}`. Correct the line, or remove it.")
        if fields[0] in seen:
            raise InputError(f"{path}, line {line}: the utterance {fields[0]} is listed twice. Remove one line.")
        seen.add(fields[0])
        yield line, composed(fields[0]), fields[1]


def read_scp(path: Path, encoding: str | None = None) -> tuple[Path, dict[str, str]]:
    """A root, and each utterance's file or excerpt: absolute, or from that root.

    Kaldi's relative paths start where its scripts are run. That is taken to be the list's folder, or the nearest one
    above it, or else the working directory: whichever has the first such file.
    """
    root, files, missing, find = None, {}, set[str](), FileFinder()
    with gathering_broken():
        for line, utterance, text in _table(path, "UTTERANCE PATH", encoding):
            if text.endswith("|") or text.startswith("|"):
                raise InputError(
                    f"{path}, line {line}: this is a command, and we never run one. Give the file's own path: "
                    "WAV, FLAC, OGG, MP3 and M4A are read directly."
                )
            if root is None and not (file := as_path_text(text)).startswith("/"):
                root = next((x for x in (*path.absolute().parents, Path.cwd()) if find(f"{x}/{file}")), None)
            start = "" if (file := as_path_text(text)).startswith("/") else f"{root or path.parent}/"
            if found := find(start + file):
                files[utterance] = found.removeprefix(start)
            else:
                missing.add(utterance)
                problem = f"{path}, line {line}: there is no file {file}. Correct the line, or remove it."
                report_broken((str(path), line), problem)
    segments = path.with_name("segments")
    return root or path.parent, _read_segments(segments, files, missing, encoding) if segments.exists() else files


def _read_segments(path: Path, recordings: dict[str, str], missing: set[str], encoding: str | None) -> dict[str, str]:
    """Each utterance's excerpt. An end of -1 is the recording's."""
    form, excerpts = "UTTERANCE RECORDING START END", {}
    for line, utterance, text in _table(path, form, encoding):
        recording, *times = text.split()
        try:
            start, end = map(float, times)
        except ValueError:
            start = end = math.nan
        if not (0 <= start < math.inf and (end > start or end == -1)):
            raise InputError(
                f"{path}, line {line}: this is not `{form}`, in seconds and in that order. Correct the line."
            )
        if (recording := composed(recording)) in missing:
            continue
        if recording not in recordings:
            raise InputError(f"{path}, line {line}: wav.scp has no recording {recording}. Add it, or remove the line.")
        excerpts[utterance] = excerpt(recordings[recording], start, math.inf if end == -1 else end)
    if not excerpts:
        raise InputError(f"{path} lists no utterances. Fill it in, or remove it to use whole recordings.")
    return excerpts


def _speakers(path: Path, encoding: str | None) -> dict[str, str]:
    """What follows the utterance is a name with spaces, or a speaker and further columns."""
    whole, first, example = dict[str, str](), dict[str, str](), None
    for line, utterance, text in _table(path, "UTTERANCE SPEAKER", encoding):
        text = _DECIMALS.sub("", composed(text).partition("\t")[0].strip())  # Durations, most likely.
        first[utterance] = words_of(text)[0]
        whole[utterance] = first[utterance] if text.startswith('"') else text
        example = example or (None if whole[utterance] == first[utterance] else (line, text))
    if example and 1 < len(set(first.values())) < len(set(whole.values())):
        raise InputError(
            f"{path}, line {example[0]}: {example[1][:200]!r} may be one name, or a speaker and a further column. "
            "Put names that have spaces in double quotes, or remove that column."
        )
    return whole


def read_speakers(path: Path, utterances: dict[str, str], encoding: str | None = None) -> list[str]:
    """The speaker of each of `utterances`."""
    speakers = _speakers(path, encoding)
    if missing := next((utterance for utterance in utterances if utterance not in speakers), None):
        raise InputError(f"{path} has no line for the utterance {missing}. Add one, or remove that utterance.")
    return [speakers[utterance] for utterance in utterances]
