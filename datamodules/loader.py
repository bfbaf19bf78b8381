"""The loader that every datamodule uses: it shards itself over the ranks, and resumes at any batch."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_models.callbacks.signals import OutliveSignals
from lightning_models.core.randomness import derive_seed
from lightning_models.kernels import copy_ahead

_Batch = TypeVar("_Batch", covariant=True)


class Batches(Protocol[_Batch]):
    """A split's batches. All of their randomness must come from the generators that are passed in."""

    def __len__(self) -> int:
        """The number of batches in an epoch over all ranks, which is the same in every epoch."""

    def plan(self, random: np.random.Generator) -> Sequence[Any] | np.ndarray:
        """One epoch: for each batch, a small description such as its items' numbers."""

    def load(self, entry: Any, random: np.random.Generator) -> _Batch:
        """Make the batch for an entry of the plan. This may run in a worker process."""


class NumberedBatches:
    """A base for `Batches` that come in order, and are known by their numbers."""

    def __len__(self) -> int:
        raise NotImplementedError

    def plan(self, random: np.random.Generator) -> range:
        return range(len(self))


@runtime_checkable
class FinishedOnDevice(Protocol):
    """Batches whose heavy arithmetic a device can do. `load` gives the same as `finish` does of `load_raw`."""

    def load_raw(self, entry: Any, random: np.random.Generator) -> Any: ...

    def can_finish_on(self, device: torch.device) -> bool: ...

    def finish(self, raw: Any) -> Any:
        """On the device of its tensors. This draws no random numbers."""


class _Request(NamedTuple):
    entry: Any
    seed: int
    is_raw: bool = False


@dataclass(eq=False)
class BatchDataset(Dataset[Any]):
    """Whole batches. A number gives that batch of the first epoch, so `overfit_batches` always gets the same."""

    batches: Batches[Any]
    seed: int = 0
    made_for: str | None = None
    """The features that the model will check them against."""
    length: int | None = None
    """In place of the number of batches, for the Tuner, which stops doubling the batch size at this length."""

    def __len__(self) -> int:
        return self.length or len(self.batches)

    def requests(self, epoch: int, places: Iterable[int]) -> Iterator[_Request]:
        plan = self.batches.plan(np.random.default_rng(derive_seed(self.seed, "plan", epoch)))
        for place in places:
            yield _Request(plan[place % len(plan)], derive_seed(self.seed, "batch", epoch, place % len(plan)))

    @cached_property
    def _first_epoch(self) -> list[_Request]:
        return list(self.requests(0, range(len(self.batches))))

    def __getitem__(self, key: int | _Request) -> Any:
        entry, seed, is_raw = key if isinstance(key, _Request) else self._first_epoch[key]
        if is_raw:
            return cast(FinishedOnDevice, self.batches).load_raw(entry, np.random.default_rng(seed))
        return self.marked(self.batches.load(entry, np.random.default_rng(seed)))

    def marked(self, batch: Any) -> Any:
        if not hasattr(batch, "made_for"):
            return batch
        return replace(batch, made_for=self.made_for) if is_dataclass(batch) else batch._replace(made_for=self.made_for)  # type: ignore[type-var]


class EpochSampler(DistributedSampler[_Request]):
    """Every rank gets as many batches: where they do not divide evenly, the epoch's first ones come again.

    Lightning and Fabric leave a `DistributedSampler` in place. Without `shuffle`, every epoch is the first.
    """

    dataset: BatchDataset

    def __len__(self) -> int:
        return math.ceil(len(self.dataset.batches) / self.num_replicas)

    def requests(self, epoch: int, first: int) -> Iterator[_Request]:
        places = range(first * self.num_replicas + self.rank, len(self) * self.num_replicas, self.num_replicas)
        return self.dataset.requests(epoch if self.shuffle else 0, places)

    def __iter__(self) -> Iterator[_Request]:
        return self.requests(self.epoch, 0)


def _unchanged(batch: Any) -> Any:
    return batch


class ResumableLoader(DataLoader[_Batch]):
    """Order and content follow from the seed, the epoch and the position, so it can start at any batch.

    A pass starts at the epoch's first batch, or where `seek` has pointed it. Only a whole pass ends the epoch. In
    training, the workers load on into the next epoch, until `close`.
    """

    dataset: BatchDataset
    device: torch.device | None = None
    seconds_waited = 0.0
    _sought = _reached = (0, 0)  # The epoch and the batch at which the next pass starts, and at which the latest is.
    _stream: Iterator[Any] | None = None

    @classmethod
    def of(
        cls, dataset: BatchDataset, *, training: bool, rank: int = 0, world_size: int = 1, **options: Any
    ) -> "ResumableLoader[Any]":
        """The constructor is `DataLoader`'s own, since Lightning calls it again to change the sampler."""
        sampler = EpochSampler(dataset, world_size, rank, shuffle=training)
        # Without a generator of its own, starting the loader would draw from the global one.
        options |= {"collate_fn": _unchanged, "worker_init_fn": OutliveSignals(), "generator": torch.Generator()}
        return cls(dataset, batch_size=None, sampler=sampler, **options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    @property
    def batches(self) -> Batches[_Batch]:
        return self.dataset.batches

    @property
    def _shuffler(self) -> EpochSampler | None:
        return self.sampler if isinstance(self.sampler, EpochSampler) and self.sampler.shuffle else None

    def __iter__(self) -> Iterator[_Batch]:  # type: ignore[override]
        # As a generator, this starts at the first batch, by when Lightning has restored and announced the epoch.
        asked, finisher = time.perf_counter(), self._finisher()
        epoch = self._shuffler.epoch if self._shuffler else self._sought[0]
        first, self._sought = self._sought[1] if self._sought[0] == epoch else 0, (epoch, 0)
        for position in range(first, len(self)):
            if self._stream is None or self._reached != (epoch, position):
                self._stream = self._start(epoch, position, is_raw=finisher is not None)
            stream, self._stream = self._stream, None  # One that fails is not used again.
            batch, self._reached = next(stream), (epoch, position + 1)
            if position + 1 == len(self):
                self.seek(epoch + 1, 0)
            if position + 1 < len(self) or (self._shuffler and self.num_workers):
                self._stream = stream
            self.seconds_waited += time.perf_counter() - asked
            batch = batch if self.device is None else copy_ahead(batch, self.device)
            yield batch if finisher is None else self.dataset.marked(finisher.finish(batch))
            asked = time.perf_counter()

    def _finisher(self) -> FinishedOnDevice | None:
        if self.device is None or self._shuffler is None or not isinstance(self.batches, FinishedOnDevice):
            return None
        return self.batches if self.batches.can_finish_on(self.device) else None

    def _start(self, epoch: int, first: int, is_raw: bool) -> Iterator[Any]:
        keys: Iterable[Any] = itertools.islice(self.sampler, first, None)
        if (sampler := self._shuffler) is not None:
            epochs = (sampler.requests(one, first if one == epoch else 0) for one in itertools.count(epoch))
            keys = (request._replace(is_raw=is_raw) for request in itertools.chain.from_iterable(epochs))
        shared = ("collate_fn", "num_workers", "worker_init_fn", "pin_memory", "generator")
        return iter(DataLoader(self.dataset, None, sampler=keys, **{name: getattr(self, name) for name in shared}))

    def deliver_to(self, device: torch.device) -> None:
        """The training loop asks for this. Whoever else reads a datamodule's loader gets batches on the host."""
        if self.pin_memory and device != self.device:
            self.device, self._stream = device, None

    def close(self) -> None:
        """End the workers. They start again when another batch is asked for."""
        self._stream = None

    def seek(self, epoch: int, batch: int) -> None:
        place = (epoch, batch) if batch < len(self) else (epoch + 1, 0)
        if place != self._reached:
            self._stream = None
        self._sought = self._reached = place
        if self._shuffler is not None:
            self._shuffler.set_epoch(place[0])

    def state_dict(self) -> dict[str, int]:
        return dict(zip(("epoch", "position"), self._reached, strict=True))

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seek(state["epoch"], state["position"])
