"""The loader that every datamodule uses: it shards itself over the ranks, and resumes at any batch."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar, runtime_checkable

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_models.callbacks.signals import OutliveSignals
from lightning_models.core.randomness import derive_seed
from lightning_models.kernels import copy_ahead

_Batch = TypeVar("_Batch", covariant=True)
_Request = tuple[Any, int]  # An entry of the plan, and the seed for loading it.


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


class _Loading(Dataset[Any]):
    def __init__(self, load: Callable[[Any, np.random.Generator], Any]) -> None:
        self.load = load

    def __getitem__(self, request: _Request) -> Any:
        return self.load(request[0], np.random.default_rng(request[1]))


def _unchanged(batch: Any) -> Any:
    return batch


def _requests(
    batches: Batches[Any], seed: int, epochs: Iterable[int], first: int, rank: int, ranks: int
) -> Iterator[_Request]:
    for epoch in epochs:
        plan = batches.plan(np.random.default_rng(derive_seed(seed, "plan", epoch)))
        for place in range(first * ranks + rank, math.ceil(len(batches) / ranks) * ranks, ranks):
            yield plan[place % len(plan)], derive_seed(seed, "batch", epoch, place % len(plan))
        first = 0


class ResumableLoader(Generic[_Batch]):
    """Serves this rank's share of `batches`. Order and content follow from the seed, the epoch and the position.

    Every rank gets the same number of batches: where they do not divide evenly, the epoch's first ones come again.
    With `training` off, each pass is the same and starts at the beginning. With it on, the workers load on into the
    next epoch, until `close`.
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`.

    def __init__(
        self,
        batches: Batches[_Batch],
        *,
        training: bool,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        num_workers: int = 0,
        pin_memory: bool = False,
    ) -> None:
        self.batches, self.training, self.seed = batches, training, seed
        self.rank, self.world_size = rank, world_size
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self.device: torch.device | None = None
        self.epoch = self.position = 0
        self.seconds_waited = 0.0
        self._stream: Iterator[Any] | None = None
        self._stream_place: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    def __len__(self) -> int:
        return math.ceil(len(self.batches) / self.world_size)

    def __iter__(self) -> Iterator[_Batch]:
        # As a generator, this starts at the first batch, by when Lightning has restored and announced the epoch.
        asked = time.perf_counter()
        if not self.training:
            self.seek(0, 0)
        elif self.position >= len(self):
            self.seek(self.epoch + 1, 0)
        finisher = self._finisher()
        while self.position < len(self):
            if self._stream is None or self._stream_place != (self.epoch, self.position):
                self._stream = self._start(self.batches.load if finisher is None else finisher.load_raw)
            stream, self._stream = self._stream, None  # One that fails is not used again.
            batch = next(stream)
            self.position += 1  # Counts batches handed out; the workers run ahead of it.
            if self.position < len(self) or (self.training and self.num_workers):
                self._stream = stream
                self._stream_place = (self.epoch + self.position // len(self), self.position % len(self))
            self.seconds_waited += time.perf_counter() - asked
            batch = batch if self.device is None else copy_ahead(batch, self.device)
            yield batch if finisher is None else finisher.finish(batch)
            asked = time.perf_counter()

    def _finisher(self) -> FinishedOnDevice | None:
        if self.device is None or not isinstance(self.batches, FinishedOnDevice):
            return None
        return self.batches if self.batches.can_finish_on(self.device) else None

    def _start(self, load: Callable[[Any, np.random.Generator], Any]) -> Iterator[Any]:
        epochs = itertools.count(self.epoch) if self.training else [self.epoch]
        loader = DataLoader(
            _Loading(load),
            batch_size=None,
            sampler=_requests(self.batches, self.seed, epochs, self.position, self.rank, self.world_size),
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            worker_init_fn=OutliveSignals(),
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Without one, starting the loader draws from the global generator.
        )
        return iter(loader)

    def deliver_to(self, device: torch.device) -> None:
        """The training loop asks for this. Whoever else reads a datamodule's loader gets batches on the host."""
        if self.pin_memory and device != self.device:
            self.device, self._stream = device, None

    def close(self) -> None:
        """End the workers. They start again when another batch is asked for."""
        self._stream = None

    @property
    def dataset(self) -> range | None:
        """The Tuner stops doubling the batch size once it has reached this length."""
        limit = getattr(self.batches, "doubling_limit", None)
        return None if limit is None else range(limit)

    def seek(self, epoch: int, batch: int) -> None:
        self.epoch, self.position = epoch, batch

    @property
    def sampler(self) -> Self:
        """Lightning announces each epoch to `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.seek(epoch, 0)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seek(state["epoch"], state["position"])
