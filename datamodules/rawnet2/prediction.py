"""Recordings to embed or trials to score, and the file of results."""

import itertools
import sys
from pathlib import Path

import numpy as np

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.core.reporting import first_few, say, warn
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.readers.recordings.lists import read_list
from lightning_models.datamodules.readers.speakers import kaldi
from lightning_models.datamodules.readers.speakers.layout import TrialFiles
from lightning_models.datamodules.readers.speakers.trials import Trials, is_audio_name, quoted
from lightning_models.errors import InputError
from lightning_models.files.atomic import atomic_write, write_text
from lightning_models.files.listing import find_files
from lightning_models.files.lists import (
    LIST_SUFFIXES,
    MOST_HEADINGS,
    TABLE_SUFFIXES,
    entries_of,
    path_cell,
    table_text,
    ways_to_split,
)
from lightning_models.rawnet2.inference import Verifier, warn_of_oddities
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring import clustering
from lightning_models.rawnet2.scoring.scorer import Scorer

_NO_SPEECH = "no-speech"


def _lists_files(path: Path) -> bool:
    """Whether its first lines name one recording each. A trial names two, as files or as Kaldi's ids."""
    lines = [text for _, text in itertools.islice(entries_of(path), 2 * MOST_HEADINGS)]
    readings = [[*filter(None, cells)] for text in lines for cells in ways_to_split(text)]
    if most := max((sum(map(is_audio_name, cells)) for cells in readings), default=0):
        return most == 1
    last = lines[-1] if lines else ""
    return "|" in last or all(len([*filter(None, cells)]) <= 1 for cells in ways_to_split(last))


class Inputs:
    """A recording, a folder, a list of files, a `wav.scp`, or a trial list whose recordings are in `trials_dir`."""

    def __init__(
        self, path: Path, trials_dir: Path | None, cache_dir: Path, groups: bool = False, speakers: int | None = None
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
            root, utterances = kaldi.read_scp(path)
            self.names, files = list(utterances), list(utterances.values())
        elif _lists_files(path):
            root, files = read_list(path, AUDIO_SUFFIXES)
        else:
            found = TrialFiles.read(path, trials_dir, labelled=False)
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
        if output.is_dir() or output.suffix.lower() in (*AUDIO_SUFFIXES, *(LIST_SUFFIXES if is_binary else [".npz"])):
            example = (
                "embeddings.npz"
                if is_binary
                else "speakers.txt"
                if self.groups
                else "scores.txt, since the input is a trial list"
            )
            raise InputError(f"--output {output} must be a file such as {example}.")

    def _has_speech(self, verifier: Verifier) -> np.ndarray:
        peaks = self.recordings.facts["peak"].tolist()
        opened = [Recording(self.recordings.path(n), None, verifier.sample_rate, peak) for n, peak in enumerate(peaks)]
        found = np.array([one.has_speech(verifier.min_speech, verifier.trim_silence) for one in opened])
        if empty := [one for one, has_speech in zip(opened, found, strict=True) if not has_speech]:
            warn(f"{len(empty):,} recordings have too little speech, and are marked as such: {first_few(empty, 5)}.")
        if not verifier.trim_silence:
            warn_of_oddities(itertools.compress(opened, found))
        return found

    def write(self, output: Path | None, embeddings: np.ndarray, verifier: Verifier, scorer: Scorer) -> None:
        finished, has_speech = scorer.finish(embeddings), self._has_speech(verifier)
        suffix = output.suffix.lower() if output else ""
        if self.groups:
            labels = clustering.cluster(finished, has_speech, scorer, self.speakers, verifier.threshold or 0.0)
            speakers = (_NO_SPEECH if label == clustering.NOBODY else f"speaker{label}" for label in labels)
            rows = list(zip(self.names, speakers, strict=True))
            if suffix in TABLE_SUFFIXES:
                text = table_text([("file", "speaker"), *((path_cell(name), x) for name, x in rows)], suffix)
            else:
                text = "".join(f"{quoted(name)} {speaker}\n" for name, speaker in rows)
        elif self.trials is not None:
            is_scored = has_speech[self.trials.pairs].all(1)
            scores = np.where(is_scored, scorer.scores(finished, self.trials.pairs), -np.inf)
            if suffix in TABLE_SUFFIXES:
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
