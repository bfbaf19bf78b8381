"""Recordings in a table. Those that it holds become files in the cache, and are then read like any others."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import soundfile

from lightning_models.audio.arrays import as_waveform
from lightning_models.audio.decoders import native_name
from lightning_models.audio.files import AUDIO_SUFFIXES, examine
from lightning_models.datamodules.readers.listed import PATH_NAMES, FileTable, Item, Media
from lightning_models.datamodules.readers.survey import cached_with_broken
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken
from lightning_models.files.cache import digest
from lightning_models.files.listing import without_suffix
from lightning_models.files.tables import Role, Table, named

LIST_SUFFIXES = (".txt", ".lst")
AUDIO = Media("audio", ("audio", "audio_filepath", "audio_path", "wav", "wav_path", *PATH_NAMES), AUDIO_SUFFIXES)
_SPEAKER = Role(named("speaker", "speaker_id", "speaker_name", "spk", "spk_id", "client_id", "label"))
_RATE = Role(named("sample_rate", "sampling_rate", "sr"), is_required=False)
_RATES, _MOST_CHANNELS = range(1000, 1_000_000), 8
_LISTING = "listing.json"


def _write(item: Item, rate: int, path: Path) -> None:
    """`rate` is that of an array that states none."""
    content, stated = item.content, item.others.get("sample_rate", "")
    if isinstance(content, bytes | bytearray | memoryview):
        path.write_bytes(content)
        examine(path)
        return
    own: Any = int(stated) if stated.isdecimal() else rate
    if isinstance(content, Mapping):
        content, own = content["array"], content.get("sampling_rate") or own
    elif isinstance(content, tuple) and len(content) == 2:
        content, own = content
    samples = as_waveform(content, path)
    samples = samples.T if samples.shape[0] < samples.shape[-1] else samples
    if samples[0].size > _MOST_CHANNELS or own not in _RATES:
        raise InputError(f"{path} has {samples[0].size:,} channels at {own!r:.40} Hz. Give samples and their rate.")
    soundfile.write(native_name(path), samples, int(own), "FLOAT", format="WAV")


def _file_name(item: Item, taken: set[str]) -> str:
    """Its own if it can be, since mels and held-out recordings go by name."""
    name = re.sub(r"[^\w. -]", "_", re.split(r"[/\\]", item.name or "")[-1])[-60:].lstrip(".")
    is_encoded = isinstance(item.content, bytes | bytearray | memoryview) and name.lower().endswith(AUDIO_SUFFIXES)
    name = name if is_encoded or not name else f"{without_suffix(name)}.wav"
    name = name if name and name.lower() not in taken else f"#{item.number}{name or '.wav'}"
    taken.add(name.lower())
    return name


def _stored(listed: FileTable, cache_dir: Path, rate: int) -> list[tuple[int, Path, str]]:
    def build(folder: Path) -> None:
        rows, taken = [], set[str]()
        (folder / "audio").mkdir()
        for item in listed:
            file = item.content if isinstance(item.content, Path) else Path("audio", _file_name(item, taken))
            try:
                if not file.is_absolute():
                    _write(item, rate, folder / file)
                rows.append((item.number, str(file), item.others.get("speaker", "")))
            except InputError as error:
                listed.table.report(item.number, str(error).replace(str(folder / file), "its audio"))
        (folder / _LISTING).write_text(json.dumps(rows))

    entry = cached_with_broken(cache_dir / "rows" / digest(listed.digest(), rate), build)
    return [(number, entry / file, speaker) for number, file, speaker in json.loads((entry / _LISTING).read_bytes())]


def read_list(
    table: Table, cache_dir: Path, rate: int, media: Media = AUDIO, *, has_speakers: bool = False
) -> tuple[Path, list[str], list[str]]:
    """A root, the files' names from it, and their speakers. `rate` is that of arrays which state none."""
    others = {"speaker": _SPEAKER} if has_speakers else {}
    listed = FileTable(table, media, others | ({"sample_rate": _RATE} if table.is_typed else {}))
    if has_speakers and media.role in listed.layout.columns and "speaker" not in listed.layout.columns:
        raise listed.lacks("speaker")
    with gathering_broken():
        if listed.holds_contents:
            rows = _stored(listed, cache_dir, rate)
        else:
            rows = [(item.number, item.content, item.others.get("speaker", "")) for item in listed]
        for number in (number for number, _, speaker in rows if has_speakers and not speaker):
            table.report(number, "it has no speaker. Add one, or remove it.")
    speakers = listed.distinct([row for row in rows if row[2] or not has_speakers], "speaker")
    return *listed.from_root([*speakers]), [*speakers.values()]
