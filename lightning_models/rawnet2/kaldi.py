"""Kaldi's `wav.scp` and `utt2spk`."""

import os
from collections.abc import Iterator
from pathlib import Path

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
    """A root, and each utterance's file: absolute, or from that root.

    Kaldi's relative paths start where its scripts are run. That is taken to be the list's folder, or the nearest one
    above it, or else the working directory: whichever has the first such file.
    """
    if (segments := path.with_name("segments")).exists():
        raise InputError(f"{segments} cuts recordings into utterances, which we do not do. Save each as a file.")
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
    return root or path.parent, files


def read_speakers(path: Path, utterances: dict[str, str]) -> list[str]:
    """The speaker of each of `utterances`."""
    speakers = {utterance: speaker for _, utterance, speaker in _table(path, "UTTERANCE SPEAKER")}
    if missing := next((utterance for utterance in utterances if utterance not in speakers), None):
        raise InputError(f"{path} has no line for the utterance {missing} of wav.scp. Add one, or remove it there.")
    return [speakers[utterance] for utterance in utterances]
