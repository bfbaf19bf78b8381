"""Recordings to embed or trials to score, and the file of results."""

import itertools
import sys
from pathlib import Path

import numpy as np

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.datamodules.recordings.index import Recordings
from lightning_models.datamodules.recordings.lists import read_list
from lightning_models.errors import InputError
from lightning_models.rawnet2 import kaldi
from lightning_models.rawnet2.layout import TrialFiles
from lightning_models.rawnet2.scoring import Scorer
from lightning_models.rawnet2.trials import Trials
from lightning_models.reporting import say
from lightning_models.storage.atomic import atomic_write, write_text
from lightning_models.storage.listing import find_files
from lightning_models.storage.lists import as_path_text, entries_of, is_header, ways_to_split


def _lists_files(path: Path) -> bool:
    first, *second = [text for _, text in itertools.islice(entries_of(path), 2)] or [""]
    first = second[0] if second and is_header(first) else first
    return max(map(len, ways_to_split(first))) == 1 or (path.parent / as_path_text(first.partition("|")[0])).is_file()


class Inputs:
    """A recording, a folder, a list of files, a `wav.scp`, or a trial list whose recordings are in `trials_dir`."""

    def __init__(self, path: Path, trials_dir: Path | None, cache_dir: Path) -> None:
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
        self.path, self.names, self.recordings = path, self.names or files, Recordings.checked(root, files, cache_dir)

    def check_output(self, output: Path | None) -> None:
        """None stands for standard output."""
        if output is None:
            if self.trials is None:
                raise InputError("Embeddings are binary. Give --output a file, such as embeddings.npz.")
            return
        if output.resolve() == self.path.resolve() or (output.exists() and output.suffix.lower() in AUDIO_SUFFIXES):
            raise InputError(f"--output {output} would overwrite the input or a recording. Give another path.")
        if output.is_dir() or (self.trials is not None and output.suffix.lower() == ".npz"):
            example = "embeddings.npz" if self.trials is None else "scores.txt, since the input is a trial list"
            raise InputError(f"--output {output} must be a file such as {example}.")

    def write(self, output: Path | None, embeddings: np.ndarray, scorer: Scorer) -> None:
        finished = scorer.finish(embeddings)
        if self.trials is None:
            assert output is not None
            with atomic_write(output) as stream:
                np.savez(stream, names=np.array(self.names), embeddings=finished)
            say(f"Wrote {len(finished):,} embeddings to {output}, as the arrays `names` and `embeddings`.")
            return
        text = "".join(f"{line}\n" for line in self.trials.lines(scorer.scores(finished, self.trials.pairs)))
        if output is None:
            sys.stdout.write(text)
        else:
            write_text(output, text)
