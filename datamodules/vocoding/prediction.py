"""Files to vocode or to take the mels of, and where their results go."""

from dataclasses import replace
from pathlib import Path

import torch

from lightning_models.audio.arrays import MEL_SUFFIXES, write_mel
from lightning_models.audio.files import AUDIO_SUFFIXES, read_audio, read_blocks
from lightning_models.core.reporting import progress_bar
from lightning_models.datamodules.loader import NumberedBatches
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.readers.recordings.lists import AUDIO, LIST_SUFFIXES, read_list
from lightning_models.datamodules.vocoding.clips import bare_name, check_mels, loud_enough
from lightning_models.errors import InputError
from lightning_models.files.listing import find_files
from lightning_models.files.tables import NO_OPTIONS, TableOptions, is_table, open_table
from lightning_models.vocoding.batch import Clip
from lightning_models.vocoding.inputs import MelInput


class Inputs(NumberedBatches):
    """A file, a list of files, or all under a folder, each checked. They are served one to a batch."""

    def __init__(
        self,
        path: Path,
        suffixes: tuple[str, ...],
        mel_input: MelInput,
        cache_dir: Path,
        output: Path | None,
        options: TableOptions = NO_OPTIONS,
    ) -> None:
        self.mel_input, self.is_single = mel_input, path.suffix.lower() in suffixes and not path.is_dir()
        if path.is_dir():
            self.root, self.names = path, find_files(path, suffixes, skip=[output] if output else [])
        elif self.is_single:
            self.root, self.names = path.parent, [path.name]
        elif (is_table(path) or path.suffix.lower() in LIST_SUFFIXES) and path.is_file():
            table, rate = open_table(path, options, has_comments=True), mel_input.features.sample_rate
            self.root, self.names, _ = read_list(table, cache_dir, rate, replace(AUDIO, suffixes=suffixes))
        else:
            problem = "is of no kind that we read" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Give a folder, a list or table, or a file of {', '.join(suffixes)}.")
        if not self.names:
            raise InputError(f"There is no file of {', '.join(suffixes)} in {path}. Check --input.")
        mels, sounds = ([name for name in self.names if _is_mel(name) == kind] for kind in (True, False))
        is_sound = dict(zip(mels, check_mels(self.root, mels, mel_input, cache_dir) > 0, strict=True))
        is_sound |= zip(sounds, loud_enough(Recordings.checked(self.root, sounds, cache_dir)), strict=True)
        self.paths = [self.root / name for name in self.names]
        self.names = [name for name in self.names if is_sound[name]]
        if not self.names:
            raise InputError(f"No file in {path} can be read. Replace them.")

    def __len__(self) -> int:
        return len(self.names)

    def load(self, entry: int, random: object = None) -> Clip:
        path, features = self.root / self.names[entry], self.mel_input.features
        if _is_mel(path.name):
            return Clip(entry, str(path), self.mel_input.converted(self.mel_input.read(path)))
        mel, samples = features.mel_of_blocks(map(torch.from_numpy, read_blocks(path, features.sample_rate)))
        return Clip(entry, str(path), mel, samples=samples)

    def targets(self, output: Path, suffix: str) -> list[Path]:
        """Each input's result: `output` itself for one file if it ends in `suffix`, or else a path under it."""
        is_file = output.suffix.lower() == suffix and not output.is_dir()
        if is_file and not self.is_single:
            raise InputError(f"--output {output} names one file, but the input is a folder or a list. Give a folder.")
        if not is_file and (output.is_file() or output.suffix.lower() in (*AUDIO_SUFFIXES, *MEL_SUFFIXES)):
            raise InputError(f"--output {output} must be a folder, or for a single input a {suffix} file.")
        targets = [output] if is_file else [output / (bare_name(name) + suffix) for name in self.names]
        inputs, makers = {path.resolve() for path in self.paths}, dict[Path, str]()
        for name, target in zip(self.names, targets, strict=True):
            if target.resolve() in inputs:
                raise InputError(f"--output {output} would overwrite the input {target}. Give another path.")
            if (other := makers.setdefault(target, name)) != name:
                raise InputError(f"{other} and {name} in {self.root} would both become {target}. Rename or move one.")
        return targets

    def write_mels(self, output: Path, suffix: str) -> None:
        """A mel that is there already is kept if it is the same, and refused if it is not: it may be the user's own."""
        with progress_bar("Writing mels", len(self), "files") as bar:
            for number, target in enumerate(self.targets(output, suffix)):
                audio = read_audio(self.root / self.names[number], self.mel_input.features.sample_rate)
                mel = self.mel_input.mel(torch.from_numpy(audio))
                if not target.exists():
                    write_mel(target, mel)
                elif (old := self.mel_input.read(target)).shape != mel.shape or not torch.allclose(old, mel, atol=1e-2):
                    raise InputError(f"{target} holds another mel already. Give another --output, or move it away.")
                bar.update()


def _is_mel(name: str) -> bool:
    return name.lower().endswith(MEL_SUFFIXES)
