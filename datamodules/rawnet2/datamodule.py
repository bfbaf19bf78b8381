"""RawNet2's LightningDataModule."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from lightning_models.audio.excerpts import excerpt
from lightning_models.checkpoints.seen import Contents, name_keys
from lightning_models.core.checks import FINE_TUNE_HINT
from lightning_models.core.randomness import seeded_cpu
from lightning_models.core.reporting import first_few, say, warn
from lightning_models.core.settings import OrChanges, check_range, plain, with_changes
from lightning_models.datamodules.base import BaseDataModule, Rows, absolute, given_rows
from lightning_models.datamodules.holdout import held_out
from lightning_models.datamodules.loader import ResumableLoader
from lightning_models.datamodules.rawnet2.augmentation import AugmentationSettings, Augmenter
from lightning_models.datamodules.rawnet2.batches import Conditions, CropBatches, UtteranceBatches
from lightning_models.datamodules.rawnet2.prediction import Inputs
from lightning_models.datamodules.rawnet2.splits import Place, find_places
from lightning_models.datamodules.rawnet2.synthetic import write_voices
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.readers.speakers.layout import (
    SpeakerSet,
    TrialFiles,
    sample_speakers,
    speaker_set,
    speaker_table,
)
from lightning_models.datamodules.readers.speakers.trials import Trials
from lightning_models.errors import InputError
from lightning_models.files.cache import cached_folder, digest
from lightning_models.files.listing import SPLIT_KINDS
from lightning_models.files.remote import AnyPath
from lightning_models.files.tables import RowsInMemory, Table
from lightning_models.rawnet2 import RawNet2
from lightning_models.rawnet2.batch import Utterances
from lightning_models.rawnet2.calibration import under_conditions
from lightning_models.rawnet2.evaluation import draw_trials
from lightning_models.rawnet2.scoring.conditions import CONDITIONS
from lightning_models.rawnet2.windows import describe_windows

_AUGMENT = AugmentationSettings()
_MIN_SPEAKERS, _MOST_PIECES = 2, 5


@dataclass(frozen=True)
class _Training:
    recordings: Recordings
    labels: np.ndarray
    speakers: list[str]
    """Those who are held out too, since an imported classifier has its rows in this order."""


@dataclass(frozen=True)
class _Evaluated:
    trials: Trials
    recordings: Recordings
    speakers: set[str]
    whole: Recordings | None = None
    """If the `recordings` are pieces of these."""


class RawNet2DataModule(BaseDataModule):
    """Recordings by speaker to train on, and trials among other speakers to score.

    Args:
        data_dir: A folder for each speaker, a table, or Kaldi's `wav.scp` and `utt2spk`. Or `train`, and perhaps `val`
            and `test`, each like that, with `val_trials.txt` and `trials.txt`. Or `VoxCeleb2` and `VoxCeleb1`.
        train_path: The training set: speakers' folders, a table, or a folder with Kaldi's lists.
        val_path: The validation speakers, likewise. With no validation data, some training speakers are held out.
        test_path: The test speakers, likewise.
        train_rows: The training set from Python: a DataFrame, a `Dataset`, or rows such as (audio, speaker).
        val_rows: The validation set, likewise.
        test_rows: The test set, likewise.
        columns: A table's `audio`, `speaker` and `sample_rate` columns, or a trial list's `enrol`, `test` and `label`,
            by header or by number from 1.
        encoding: That of tables and lists without a byte-order mark.
        val_trials: A trial list over `val_path`, or over recordings beside it. With none, trials are drawn.
        test_trials: Likewise for `test_path`.
        trials_dir: For `predict`, where the recordings of a trial list are, if they are not beside it.
        speaker_depth: How many levels down the speakers' folders are. Recordings may lie at any depth inside them.
        val_fraction: About this share of the speakers is held out, when there is no validation data.
        val_seconds: Cut the recordings of drawn validation trials into pieces of about this length, for more trials.
        conditions: Score under noise, telephone, a room, pauses and other rates too. In `fit`, whitening and the
            thresholds allow for them. Without them, the model decides only on its validation's kinds of audio.
        augment: Changes to the training crops.
        task: What `predict` does with recordings: `embed` them, or `cluster` them by speaker.
        num_speakers: For `cluster`, if it is known.
        dataset: What to use when no data is given: `voices` is synthetic.
        batch_size: The crops in a training batch on one device.
        skip_broken: Leave out recordings and lines of lists that cannot be read, and list them.
        cache_dir: Where prepared data is kept. Null means `LIGHTNING_MODELS_CACHE` or the user's cache.
        num_workers: Loader processes for each device.
    """

    model_class = RawNet2
    _model: RawNet2 | None
    split_paths = (*BaseDataModule.split_paths, "val_trials", "test_trials")
    column_roles = ("audio", "speaker", "sample_rate", "enrol", "test", "label")
    batch_size: int

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        train_path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        train_rows: Rows | None = None,
        val_rows: Rows | None = None,
        test_rows: Rows | None = None,
        columns: Mapping[str, str | int] | None = None,
        encoding: str = "utf-8",
        val_trials: str | Path | None = None,
        test_trials: str | Path | None = None,
        trials_dir: str | Path | None = None,
        speaker_depth: int = 1,
        val_fraction: float = 0.02,
        val_seconds: float | None = None,
        conditions: bool = True,
        augment: OrChanges[AugmentationSettings] = _AUGMENT,
        task: Literal["embed", "cluster"] = "embed",
        num_speakers: int | None = None,
        dataset: Literal["voices"] | None = None,
        batch_size: int = 100,
        skip_broken: bool = False,
        cache_dir: str | Path | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(
            data_dir=data_dir,
            cache_dir=cache_dir,
            batch_size=batch_size,
            num_workers=num_workers,
            skip_broken=skip_broken,
            columns=columns,
            encoding=encoding,
        )
        given = {"train": (train_path, None), "val": (val_path, val_trials), "test": (test_path, test_trials)}
        self._given = {
            split: Place([] if path is None else [absolute(path)], None if trials is None else absolute(trials))
            for split, (path, trials) in given.items()
        }
        placed = [split for split, place in self._given.items() if place.recordings]
        self._rows = given_rows({"train": train_rows, "val": val_rows, "test": test_rows}, placed)
        self.trials_dir = None if trials_dir is None else absolute(trials_dir)
        self.speaker_depth, self.val_fraction, self.dataset = speaker_depth, val_fraction, dataset
        self.augment = with_changes(_AUGMENT, augment)
        self.hparams.update(augment=plain(self.augment))
        self.val_seconds, self.conditions, self.task, self.num_speakers = val_seconds, conditions, task, num_speakers
        if task not in ("embed", "cluster") or (num_speakers is not None and task != "cluster"):
            raise InputError("task is embed or cluster, and num_speakers is for cluster. Check both.")
        check_range(self, "val_seconds", low=0.1)
        check_range(self, "speaker_depth", low=1)
        check_range(self, "batch_size", low=2)
        check_range(self, "val_fraction", low=0, below=1)
        self._training: _Training | None = None
        self._sets: dict[str, _Evaluated] = {}
        self._inputs: Inputs | None = None
        self._augmenter: Augmenter | None = None

    @property
    def _reader(self) -> RawNet2:
        """The model, or else one with the default windows."""
        with seeded_cpu(0):
            return self._model or RawNet2()

    def _made_for(self, training: bool) -> str:
        return describe_windows(self._reader.windowing)

    def _places(self) -> dict[str, Place]:
        self._check_data_dir()
        folder = self.data_dir
        if (
            folder is None
            and self.dataset == "voices"
            and not self._given["train"].recordings
            and "train" not in self._rows
        ):
            folder = cached_folder(self.cache_dir / "synthetic-voices", write_voices)
        places = dict(self._given)
        for split, found in ({} if folder is None else find_places(folder, self.table_options)).items():
            if not places[split].recordings and split not in self._rows:
                # A list that lies apart from the data may still name its recordings.
                is_apart = places[split].trials is not None and folder not in places[split].trials.parents  # type: ignore[union-attr]
                recordings = found.recordings or ([folder] if folder and is_apart else [])
                places[split] = Place(recordings, places[split].trials or found.trials)
        return places

    def prepare(self, stage: str) -> None:
        if stage == "predict":
            self._prepare_prediction()
            return
        places, self._sets, self._training, self._augmenter = self._places(), {}, None, None
        for split in {"fit": ("val", "test"), "validate": ("val",), "test": ("test",)}[stage]:
            if places[split].recordings or places[split].trials or split in self._rows:
                self._sets[split] = self._open_trials(places[split], split)
        if stage == "test" and not self._sets:
            raise InputError(
                f"There is no test set in {self.data_dir or 'the settings'}. Add a folder `test` and perhaps "
                "`trials.txt`, or give --data.test_path or --data.test_trials."
            )
        if stage == "fit" or not self._sets:
            self._training = self._open_training(places)
        if stage == "fit" and self._training is not None:
            self._augmenter = Augmenter(self.augment, self.cache_dir)
            self.fingerprint, scored = self._training.recordings.digest(), self._sets["val"]
            self.label_fingerprint = digest(self._training.labels.tolist())
            trials = (np.asarray(part).tolist() for part in (scored.trials.pairs, scored.trials.is_target))
            self.validation_fingerprint = digest(scored.recordings.digest(), *trials, self.conditions)
            self._training.recordings.describe_training(self._reader.windowing[0])

    def _table(self, place: Place, split: str) -> Table | None:
        if split in self._rows:
            return RowsInMemory(self._rows[split], f"{split}_rows", self.table_options)
        return speaker_table(place.recordings, self.table_options) if place.recordings else None

    def _people(self, place: Place, split: str, skip: Sequence[Path] = ()) -> tuple[SpeakerSet, object]:
        """With what to call them."""
        if (table := self._table(place, split)) is not None:
            return SpeakerSet.listed(table, self.cache_dir, self._reader.windowing[0]), table.name
        folder = place.recordings[0]
        return speaker_set(folder, self.speaker_depth, skip, self.table_options.encoding), folder

    def _open_trials(self, place: Place, split: str) -> _Evaluated:
        if place.trials is not None:
            where = self._people(place, split)[0] if self._table(place, split) else next(iter(place.recordings), None)
            found = TrialFiles.read(
                place.trials, where, labelled=True, depth=self.speaker_depth, options=self.table_options
            )
            recordings = Recordings.checked(found.root, found.files, self.cache_dir)
            return _Evaluated(found.trials.among(recordings.is_sound), recordings.sound(), found.speakers)
        people, origin = self._people(place, split)
        chosen, trials = draw_trials(people.files, people.labels, origin)
        files = [people.files[number] for number in chosen]
        checked = Recordings.checked(people.root, files, self.cache_dir)
        trials, labels = trials.among(checked.is_sound), people.labels[chosen][checked.is_sound]
        recordings = whole = checked.sound()
        if split == "val" and self.val_seconds:
            trials, recordings = self._in_pieces(whole, labels, origin)
        return _Evaluated(trials, recordings, set(people.speakers), whole)

    def _in_pieces(self, recordings: Recordings, labels: np.ndarray, origin: object) -> tuple[Trials, Recordings]:
        """Trials among pieces of about `val_seconds`."""
        assert self.val_seconds is not None
        names, owners = list[str](), list[int]()
        for number, seconds in enumerate((recordings.facts["frames"] / recordings.facts["rate"]).tolist()):
            count, name = max(round(seconds / self.val_seconds), 1), recordings.name(number)
            edges = itertools.pairwise(np.linspace(0, seconds, count + 1)[: _MOST_PIECES + 1])
            pieces = [excerpt(name, start, end) for start, end in edges] if count > 1 else [name]
            names += pieces
            owners += [labels[number]] * len(pieces)
        chosen, trials = draw_trials(names, np.array(owners), origin, apart=True)
        return trials, Recordings.checked(recordings.root, [names[number] for number in chosen], self.cache_dir)

    def _open_training(self, places: dict[str, Place]) -> _Training:
        if not places["train"].recordings and "train" not in self._rows:
            raise InputError("There is no training data. Give --data.data_dir or --data.train_path.")
        people, source = self._people(places["train"], "train", [*places["val"].recordings, *places["test"].recordings])
        needed = _MIN_SPEAKERS * (1 if "val" in self._sets else 2)
        if not people.files:
            raise InputError(f"There are no training recordings in {source}. Add a folder of them for each speaker.")
        if len(people.speakers) < needed:
            raise InputError(
                f"{source} has {len(people.speakers)} speaker{'s' * (len(people.speakers) > 1)} "
                f"({first_few(people.speakers)}). At least {needed} are needed: two to train on, and two others to "
                "validate on. Add speakers or, if their folders lie deeper, set --data.speaker_depth."
            )
        recordings, labels = Recordings.checked(people.root, people.files, self.cache_dir), people.labels
        kept = recordings.is_sound
        for split, evaluated in self._sets.items():
            if shared := sorted(evaluated.speakers.intersection(people.speakers)):
                warn(
                    f"{len(shared):,} speakers are in both the training and the {SPLIT_KINDS[split]} set, so its "
                    f"scores hold for known speakers, and are too good for strangers: {first_few(shared, 5)}."
                )
            if (repeats := recordings.is_among(evaluated.whole or evaluated.recordings)).any():
                say(f"Leaving out {repeats.sum():,} training recordings that are also in the {SPLIT_KINDS[split]} set.")
                kept &= ~repeats
        if "val" not in self._sets:
            is_held = np.isin(labels, self._hold_out(people.speakers, labels[kept])) & kept
            names = [people.files[number] for number in np.flatnonzero(is_held)]
            chosen, trials = draw_trials(names, labels[is_held], origin := f"the speakers held out of {source}")
            drawn, kept = recordings[is_held][chosen], kept & ~is_held
            kept &= ~recordings.is_among(drawn)  # A copy may be filed under another speaker.
            if self.val_seconds:
                trials, drawn = self._in_pieces(drawn, labels[is_held][chosen], origin)
            self._sets["val"] = _Evaluated(trials, drawn, set())
        if len(np.unique(labels[kept])) < _MIN_SPEAKERS:
            raise InputError(f"{source} has under two speakers left to train on, beside those in trials. Add more.")
        return _Training(recordings[kept], labels[kept], people.speakers)

    def _hold_out(self, speakers: list[str], labels: np.ndarray) -> np.ndarray:
        """Only a speaker with two recordings gives a same-speaker trial."""
        counts = np.bincount(labels, minlength=len(speakers))
        able = np.flatnonzero(counts >= (2 if (counts >= 2).sum() >= _MIN_SPEAKERS else 1))
        at_least = int(np.clip(len(speakers) // 5, _MIN_SPEAKERS, 10))
        held: np.ndarray = able[held_out((speakers[number] for number in able), self.val_fraction, at_least)]
        held = held[: len(speakers) - _MIN_SPEAKERS]
        say(f"With no validation trials, {len(held):,} of {len(speakers):,} speakers are held out to draw them from.")
        return held

    def _class_table(self, training: _Training) -> list[list[str]]:
        """[speeds][speakers]"""
        endings = ["" if speed == 1 else f" at speed {speed:g}" for speed in self.augment.speeds]
        return [[speaker + ending for speaker in training.speakers] for ending in endings]

    def class_names(self) -> list[str] | None:
        if self._training is None:
            return None
        present = np.unique(self._training.labels).tolist()
        return [row[number] for row in self._class_table(self._training) for number in present]

    def training_contents(self) -> Contents:
        if (training := self._training) is None:
            return {}
        speakers = (training.speakers[number] for number in np.unique(training.labels))
        return {"speakers": name_keys(speakers), "recordings": training.recordings.facts["checksum"]}

    def scored_contents(self) -> dict[str, Contents]:
        return {
            split: {"speakers": name_keys(one.speakers), "recordings": (one.whole or one.recordings).facts["checksum"]}
            for split, one in self._sets.items()
        }

    def trials(self, split: str) -> Trials:
        return self._sets[split].trials

    def training_batches(self) -> CropBatches:
        assert self._training is not None and self._augmenter is not None
        model, table, needed = self._reader, self._class_table(self._training), self.class_names() or []
        known = model.assets["speakers"] if model.assets else needed
        if model.assets and not model.assets["named"] and len(known) == len(table) * len(table[0]):
            known = [name for row in table for name in row]  # The original numbers its speakers in sorted order.
        rows = {name: row for row, name in enumerate(known)}
        if unknown := [name for name in needed if name not in rows]:
            raise InputError(
                f"The model's classifier of {len(known):,} speakers has no row for {len(unknown):,} in this data: "
                f"{first_few(unknown, 5)}. {FINE_TUNE_HINT}"
            )
        classes = np.array([[rows.get(name, -1) for name in row] for row in table], np.int64)
        rate, window, _ = model.windowing
        recordings, labels = self._training.recordings, self._training.labels
        return CropBatches(
            recordings, labels, classes, self._augmenter, rate=rate, window=window, batch_size=self.batch_size
        )

    def val_dataloader(self) -> ResumableLoader[Utterances]:
        return self._utterances(
            self._sets["val"], self._training if self._augmenter else None
        )  # Only `fit` calibrates.

    def test_dataloader(self) -> ResumableLoader[Utterances]:
        return self._utterances(self._sets["test"], None)

    def _utterances(self, scored: _Evaluated, training: _Training | None) -> ResumableLoader[Utterances]:
        model, references, conditions = self._reader, None, None
        if training and model.scoring.needs_speakers:
            chosen = sample_speakers(training.labels)
            references = training.recordings[chosen], training.labels[chosen]
        if training or self.conditions:
            count = len(CONDITIONS) if self.conditions else 1
            conditions = Conditions(count, under_conditions(scored.trials), model.decides_on_speech)
        return self.loader(
            UtteranceBatches(
                scored.recordings, model.windowing, references, trim=model.trim_silence, conditions=conditions
            )
        )

    def _prepare_prediction(self) -> None:
        if self.predict_input in (None, "-"):
            raise InputError("Give a path to predict on: a recording, a folder, a list, a wav.scp or a trial list.")
        assert self.predict_input is not None
        self._inputs = Inputs(
            absolute(self.predict_input),
            self.trials_dir,
            self.cache_dir,
            self._reader.windowing[0],
            self.task == "cluster",
            self.num_speakers,
            self.table_options,
        )
        if self.predict_output is not None:
            self._inputs.check_output(None if self.predict_output == "-" else absolute(self.predict_output))

    def predict_dataloader(self) -> ResumableLoader[Utterances]:
        assert self._inputs is not None
        model, recordings = self._reader, self._inputs.recordings
        trim = model.decides_on_speech if self.task == "cluster" else model.trim_silence
        batches = UtteranceBatches(recordings, model.windowing, None, trim=trim)
        return self.prediction_loader(batches, [self._inputs.path, *map(recordings.path, range(len(recordings)))])

    @contextmanager
    def prediction_writer(self, output: AnyPath) -> Iterator[Callable[[np.ndarray], object]]:
        assert self._inputs is not None
        path, verifier, journal = None if output == "-" else absolute(output), self._reader.verifier, self.journal()
        scorer = verifier.scorer()
        self._inputs.check_output(path)
        if self.task == "cluster" and self.num_speakers is None:
            verifier.thresholds.require(None)
        yield journal.append_arrays
        self._inputs.write(path, np.concatenate([*journal.arrays()]), verifier, scorer)
