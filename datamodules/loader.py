"""The loader that every datamodule uses: it shards itself over the ranks, and resumes at any batch."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_models.callbacks.signals import OutliveSignals
from lightning_models.randomness import derive_seed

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


class _Loading(Dataset[_Batch]):
    def __init__(self, batches: Batches[_Batch]) -> None:
        self.batches = batches

    def __getitem__(self, request: _Request) -> _Batch:
        return self.batches.load(request[0], np.random.default_rng(request[1]))


def _unchanged(batch: Any) -> Any:
    return batch


class ResumableLoader(Generic[_Batch]):
    """Serves this rank's share of `batches`. Order and content follow from the seed, the epoch and the position.

    Every rank gets the same number of batches: where they do not divide evenly, the epoch's first ones come again.
    With `training` off, each pass is the same and starts at the beginning.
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
        self.epoch = self.position = 0
        self.seconds_waited = 0.0

    def __len__(self) -> int:
        return math.ceil(len(self.batches) / self.world_size)

    def __iter__(self) -> Iterator[_Batch]:
        # As a generator, this starts at the first batch, by when Lightning has restored and announced the epoch.
        asked = time.perf_counter()
        if not self.training:
            self.seek(0, 0)
        elif self.position >= len(self):
            self.seek(self.epoch + 1, 0)
        plan = self.batches.plan(np.random.default_rng(derive_seed(self.seed, "plan", self.epoch)))
        places = range(self.position * self.world_size + self.rank, len(self) * self.world_size, self.world_size)
        requests = ((plan[i % len(plan)], derive_seed(self.seed, "batch", self.epoch, i % len(plan))) for i in places)
        loader = DataLoader(
            _Loading(self.batches),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            num_workers=self.num_workers,
            worker_init_fn=OutliveSignals(),
            pin_memory=self.pin_memory,
            generator=torch.Generator(),  # Without one, starting the loader draws from the global generator.
        )
        for batch in loader:
            self.position += 1  # Counts batches handed out; the workers run ahead of it.
            self.seconds_waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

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
