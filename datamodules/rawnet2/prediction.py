"""Recordings to embed or trials to score, and the file of results."""

import itertools
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.core.reporting import first_few, say, warn
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.readers.recordings.lists import LIST_SUFFIXES, read_list
from lightning_models.datamodules.readers.speakers import kaldi
from lightning_models.datamodules.readers.speakers.layout import TrialFiles
from lightning_models.datamodules.readers.speakers.trials import Trials, is_audio_name, quoted
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write, write_text
from lightning_models.files.listing import find_files
from lightning_models.files.tables import NO_OPTIONS, Table, TableOptions, open_table
from lightning_models.files.tables.base import is_filled
from lightning_models.files.tables.writing import WRITTEN_SUFFIXES, path_cell, table_text
from lightning_models.rawnet2.inference import Verifier, warn_of_oddities
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring import clustering
from lightning_models.rawnet2.scoring.scorer import Scorer

_NO_SPEECH = "no-speech"


def _lists_files(table: Table) -> bool:
    """Whether its first rows have one recording each. A trial names two, as files or as Kaldi's ids."""
    if stated := table.options.columns.keys() & {"audio", "enrol", "test"}:
        return "audio" in stated
    readings = {x: [[*filter(is_filled, cells)] for _, cells in rows] for x, rows in table.heads.items()}
    cells = [row for rows in readings.values() for row in rows]
    if most := max((sum(map(is_audio_name, row)) for row in cells), default=0):
        return most == 1 or any(isinstance(cell, Mapping) for cell in cells[0])
    is_single = all(len(row) <= 1 for rows in readings.values() for row in rows[-1:])
    return is_single or "|" in readings or any(isinstance(cell, Mapping | bytes | list) for cell in cells[0])


class Inputs:
    """A recording, a folder, a list of files, a `wav.scp`, or a trial list whose recordings are in `trials_dir`."""

    def __init__(
        self,
        path: Path,
        trials_dir: Path | None,
        cache_dir: Path,
        rate: int,
        groups: bool = False,
        speakers: int | None = None,
        options: TableOptions = NO_OPTIONS,
    ) -> None:
        """With `groups`, the recordings are to be grouped by speaker."""
        self.groups, self.speakers = groups, speakers
        self.trials: Trials | None = None
        self.names: list[str] = []
        if not path.exists():
            raise InputError(f"{path} does not exist. Give a recording, a folder, a list, a wav.scp or a trial list.")
        if path.is_dir():
            root, files = path, find_files(path, AUDIO_SUFFIXES)
        elif path.suffix.lower() in AUDIO_SUFFIXES:
            root, files = path.parent, [path.name]
        elif path.suffix.lower() == ".scp":
            root, utterances = kaldi.read_scp(path, options.encoding)
            self.names, files = list(utterances), list(utterances.values())
        elif _lists_files(table := open_table(path, options, has_comments=True)):
            root, files, _ = read_list(table, cache_dir, rate)
        else:
            found = TrialFiles.read(path, trials_dir, labelled=False, options=options)
            self.trials, root, files = found.trials, found.root, found.files
        if not files:
            raise InputError(f"There is no file of {', '.join(AUDIO_SUFFIXES)} in {path}. Check --input.")
        if groups and self.trials is not None:
            raise InputError(
                f"{path} is a trial list, and grouping takes recordings. Give a folder or a list of files."
            )
        if groups:
            clustering.check_size(len(files), None)  # Before they are all read.
        checked = Recordings.checked(root, files, cache_dir)
        self.path, self.recordings = path, checked.sound()
        self.names = list(itertools.compress(self.names or files, checked.is_sound))
        self.trials = self.trials and self.trials.among(checked.is_sound)
        if groups:
            clustering.check_size(len(self.names), speakers)

    def check_output(self, output: Path | None) -> None:
        """None stands for standard output."""
        is_binary = self.trials is None and not self.groups
        if output is None:
            if is_binary:
                raise InputError("Embeddings are binary. Give --output a file, such as embeddings.npz.")
            return
        if output.is_dir() or output.suffix.lower() in (
            *AUDIO_SUFFIXES,
            *((*LIST_SUFFIXES, *WRITTEN_SUFFIXES) if is_binary else [".npz"]),
        ):
            example = (
                "embeddings.npz"
                if is_binary
                else "speakers.txt"
                if self.groups
                else "scores.txt, since the input is a trial list"
            )
            raise InputError(f"--output {output} must be a file such as {example}.")

    def _has_speech(self, opened: list[Recording], verifier: Verifier) -> np.ndarray:
        found = np.array([one.has_speech(verifier.min_speech, verifier.trim_silence) for one in opened])
        if empty := [one for one, has_speech in zip(opened, found, strict=True) if not has_speech]:
            warn(f"{len(empty):,} recordings have too little speech, and are marked as such: {first_few(empty, 5)}.")
        if not (verifier.trim_silence or self.groups):
            warn_of_oddities(itertools.compress(opened, found))
        return found

    def write(self, output: Path | None, embeddings: np.ndarray, verifier: Verifier, scorer: Scorer) -> None:
        peaks = self.recordings.facts["peak"].tolist()
        opened = [Recording(self.recordings.path(n), None, verifier.sample_rate, peak) for n, peak in enumerate(peaks)]
        finished, has_speech = scorer.finish(embeddings), self._has_speech(opened, verifier)
        suffix = output.suffix.lower() if output else ""
        if self.groups:
            labels = verifier.group(opened, finished, self.speakers, None)
            speakers = (_NO_SPEECH if label == clustering.NOBODY else f"speaker{label}" for label in labels)
            rows = list(zip(self.names, speakers, strict=True))
            if suffix in WRITTEN_SUFFIXES:
                text = table_text([("file", "speaker"), *((path_cell(name), x) for name, x in rows)], suffix)
            else:
                text = "".join(f"{quoted(name)} {speaker}\n" for name, speaker in rows)
        elif self.trials is not None:
            is_scored = has_speech[self.trials.pairs].all(1)
            scores = np.where(is_scored, scorer.scores(finished, self.trials.pairs), -np.inf)
            if suffix in WRITTEN_SUFFIXES:
                text = table_text(self.trials.table(scores), suffix)
            else:
                lines = zip(self.trials.lines(scores), is_scored, strict=True)
                text = "".join(f"{line}\n" if is_plain else f"{line} {_NO_SPEECH}\n" for line, is_plain in lines)
        else:
            assert output is not None
            with atomic_write(output) as stream:
                np.savez(stream, names=np.array(self.names), embeddings=finished, has_speech=has_speech)
            say(
                f"Wrote {len(finished):,} embeddings to {output}, as the arrays `names`, `embeddings` and `has_speech`."
            )
            return
        if output is None:
            sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        else:
            write_text(output, text)
