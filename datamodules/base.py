"""The base of every model's datamodule."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
from upath import UPath

from lightning_models.checkpoints.seen import Contents
from lightning_models.core.distributed import all_ranks_together, from_all_ranks, rank_and_count
from lightning_models.core.framework import LightningDataModule, Trainer
from lightning_models.core.loops import is_running, scaled_setting
from lightning_models.core.reporting import warn_if_mixed
from lightning_models.core.settings import check_range, local_path, plain, suggest
from lightning_models.datamodules.loader import BatchDataset, Batches, ResumableLoader
from lightning_models.errors import InputError
from lightning_models.files.broken import BrokenItems
from lightning_models.files.cache import default_cache_dir
from lightning_models.files.journal import Journal
from lightning_models.files.outputs import Output
from lightning_models.files.remote import AnyPath, require_local
from lightning_models.files.tables import TableOptions
from lightning_models.files.text import check_encoding
from lightning_models.kernels import can_pin_memory

_Batch = TypeVar("_Batch")
Rows: TypeAlias = Any
"""A DataFrame, a Hugging Face `Dataset`, a dict of columns, or a sequence of dicts or tuples."""


def absolute(path: AnyPath) -> Path:
    if not isinstance(path, str | os.PathLike | UPath):
        raise InputError(
            f"Expected one path, but found {path!r:.200}. Only the Transformer's train_path takes a list. Data in "
            "memory is given as train_rows, or to the Transformer as train_pairs."
        )
    require_local(path, "Data")
    return local_path(path).absolute()


def given_rows(rows: Mapping[str, Rows | None], paths: Iterable[str], word: str = "rows") -> dict[str, Rows]:
    """The splits that are given in memory, in a form that can be read again. `paths` are those that have a path."""
    given = {split: list(x) if isinstance(x, Iterator) else x for split, x in rows.items() if x is not None}
    if both := given.keys() & paths:
        raise InputError(f"Give {min(both)}_path or {min(both)}_{word}, not both.")
    return given


class _Remaining(Generic[_Batch]):
    """`batches` without their first `done`."""

    def __init__(self, batches: Batches[_Batch], done: int) -> None:
        self._batches, self._done, self.load = batches, done, batches.load

    def __len__(self) -> int:
        return len(self._batches) - self._done

    def plan(self, random: np.random.Generator) -> Sequence[Any] | np.ndarray:
        return self._batches.plan(random)[self._done :]


class BaseDataModule(LightningDataModule):
    """Gives loaders that resume and shard themselves, and records its settings as plain values."""

    model_class: ClassVar[type | tuple[()]] = ()
    """The kind of model that the data is encoded for, if there is one."""
    split_paths: ClassVar[tuple[str, ...]] = ("train_path", "val_path", "test_path")
    """The settings that place one split. Like `data_dir`, they are stored as absolute paths."""
    path_lists: ClassVar[tuple[str, ...]] = ()
    """Those of them that may be lists."""
    data_dir_settings: ClassVar[tuple[str, ...]] = ("download", "columns", "encoding")
    """The other settings that describe one `data_dir`, and that a checkpoint does not pass on to another."""
    build_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that shape the network when it is first built, and so cannot change within a run."""
    in_memory: ClassVar[tuple[str, ...]] = ("train_rows", "val_rows", "test_rows")
    """The settings that hold data itself, and so stay out of checkpoints."""
    column_roles: ClassVar[tuple[str, ...]] = ()
    """What `columns` may name."""

    def __init__(
        self,
        *,
        data_dir: AnyPath | None,
        cache_dir: AnyPath | None,
        batch_size: int | None,
        num_workers: int,
        skip_broken: bool = False,
        columns: Mapping[str, str | int] | None = None,
        encoding: str = "utf-8",
    ) -> None:
        super().__init__()
        warn_if_mixed()
        self.save_hyperparameters(ignore=self.in_memory, logger=False)
        self.hparams.update(plain(self.hparams))
        for name in ("data_dir", *self.split_paths):
            if isinstance(given := self.hparams.get(name), list) and name in self.path_lists:
                self.hparams[name] = [str(absolute(path)) for path in given]
            elif given is not None:
                self.hparams[name] = str(absolute(given))
        self.hparams["cache_dir"] = None  # It belongs to the machine, not to the run.
        self.data_dir = None if data_dir is None else absolute(data_dir)
        self.cache_dir = default_cache_dir() if cache_dir is None else absolute(cache_dir)
        self.batch_size, self.num_workers = batch_size, num_workers
        check_range(self, "batch_size", low=1)
        check_range(self, "num_workers", low=0)
        check_encoding(encoding)
        self.table_options = TableOptions(encoding, self._checked_columns({} if columns is None else columns))
        hint = "\nTo go on without what is broken, add --data.skip_broken true."
        self._broken = BrokenItems(skip_broken, hint * ("skip_broken" in self.hparams))
        self.predict_input: AnyPath | None = None
        """What `predict_dataloader` reads: a path, or `-` for standard input."""
        self.predict_output: AnyPath | None = None
        """Where the predictions will go, if that is known, so that a bad choice is refused before the work."""
        self.destination: Output | None = None
        """The same place, while a `PredictionWriter` looks after it."""
        self.fingerprint: str | None = None
        """Identifies the training data wherever it lies, once it is set up for `fit`."""
        self.label_fingerprint: str | None = None
        """Likewise for what is paired with that data, such as the speakers of recordings."""
        self.validation_fingerprint: str | None = None
        """Likewise for the validation data, with the settings that change its scores."""
        self._training_batches: Batches[Any] | None = None
        self._batch_sizes: object = None
        self._model: Any = None
        self._is_being_scaled = False

    def _checked_columns(self, columns: Any) -> dict[str, str | int]:
        if not isinstance(columns, Mapping):
            raise InputError(f"columns takes a dict with some of the keys {', '.join(self.column_roles)}.")
        for role, column in columns.items():
            if role not in self.column_roles:
                raise InputError(f"columns has no key {role!r}. {suggest(str(role), self.column_roles)}")
            if not isinstance(column, str) and not (isinstance(column, int) and column >= 1):
                raise InputError(f"columns.{role} must be a header or a number from 1, and not {column!r}.")
        return dict(columns)

    @property
    def batch_budget(self) -> tuple[int, str]:
        """The size of a training batch on one device, and its unit."""
        return self.batch_size or 1, "items"

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if is_running(self.trainer) else None

    def encode_for(self, model: object) -> None:
        """From now on, read the data with the features, vocabulary or classes of `model`. Its `build` calls this."""
        if isinstance(model, self.model_class):
            self._model = model

    def setup(self, stage: str) -> None:
        trainer = self._running_trainer
        module: Any = trainer and trainer.lightning_module
        self.encode_for(module)
        self._training_batches, self._is_being_scaled = None, bool(trainer and scaled_setting(trainer))
        with all_ranks_together(), self._broken.gathering():
            self.prepare(stage)
        if len(set(from_all_ranks(self.fingerprint))) > 1:
            raise InputError("The ranks found different training data. All nodes must share it, or have exact copies.")
        if isinstance(module, self.model_class):
            self._model.build(self, stage)  # Callbacks are set up before the module, and some need its network.

    def prepare(self, stage: str) -> None:
        """Find and check what `stage` needs, so that bad input fails before any work is done. This may take long."""

    def _check_data_dir(self) -> None:
        if self.data_dir is not None and not self.data_dir.exists():
            raise InputError(f"The data folder {self.data_dir} does not exist. Check --data.data_dir.")

    def training_batches(self) -> Batches[Any]:
        """Called once the model has its assets, so it may encode the data with them. This may take long."""
        raise NotImplementedError

    def train_dataloader(self) -> ResumableLoader[Any]:
        sizes = self.batch_size, self.batch_budget  # The Tuner changes them between its trials.
        if self._training_batches is None or sizes != self._batch_sizes:
            with all_ranks_together(), self._broken.gathering():
                self._training_batches, self._batch_sizes = self.training_batches(), sizes
        return self.loader(self._training_batches, training=True)

    def training_contents(self) -> Contents:
        """What the training loader holds, for the model to remember."""
        return {}

    def scored_contents(self) -> dict[str, Contents]:
        """What each validation and test set holds, by the prefix of its scores."""
        return {}

    def prediction_writer(self, output: AnyPath) -> AbstractContextManager[Callable[[Any], object]]:
        """A function that writes one result of `predict_step`. It is called in input order, on one rank."""
        raise NotImplementedError

    def claim_output(self, reads: Iterable[Path] | None, files: Iterable[Path] | None = None) -> int:
        """How many batches a stopped `predict` has made already; see `Output.claim`."""
        done = 0
        with all_ranks_together():
            if self.destination is not None and self.trainer is not None and self.trainer.is_global_zero:
                done = self.destination.claim(reads, files)
        return from_all_ranks(done)[0]

    def prediction_loader(
        self, batches: Batches[_Batch], reads: Iterable[Path], files: Iterable[Path] | None = None, **options: Any
    ) -> ResumableLoader[_Batch]:
        """A loader for the batches that are still to predict."""
        return self.loader(_Remaining(batches, self.claim_output(reads, files)), **options)

    def journal(self, files: Iterable[Path] | None = None) -> Journal:
        """For `prediction_writer`: the results so far."""
        assert self.destination is not None
        if self.destination.journal is None:  # A subclass has made its own loader, which starts at the beginning.
            self.destination.claim(None, files)
        return self.destination.journal  # type: ignore[return-value]

    def loader(self, batches: Batches[_Batch], *, training: bool = False, **options: Any) -> ResumableLoader[_Batch]:
        """A loader for this rank. Only training depends on the run's seed. `options` are `DataLoader`'s."""
        trainer = self._running_trainer
        seed = getattr(trainer.lightning_module if trainer else self._model, "seed", 0) if training else 0
        length = getattr(batches, "doubling_limit", sys.maxsize) if training and self._is_being_scaled else None
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else rank_and_count()
        is_pinned = training and trainer is not None and can_pin_memory(trainer.strategy.root_device)
        options = {"num_workers": self.num_workers, "pin_memory": is_pinned} | options
        dataset = BatchDataset(batches, seed, self._made_for(training), length)
        return ResumableLoader.of(dataset, training=training, rank=rank, world_size=ranks, **options)

    def _made_for(self, training: bool) -> str | None:
        """The features of the batches, in the words that the model uses for its own."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """`ExactResume` compares it with that of the checkpoint."""
        return {"fingerprint": self.fingerprint, "label_fingerprint": self.label_fingerprint}
