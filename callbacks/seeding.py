"""Deriving all randomness in training from one seed and the place in the run."""

import random
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from lightning_models.core.distributed import from_all_ranks
from lightning_models.core.framework import CombinedLoader, Trainer
from lightning_models.core.loops import has_own_transfer
from lightning_models.core.randomness import derive_seed, seed_generators
from lightning_models.core.reporting import progress_bar


@runtime_checkable
class Seekable(Protocol):
    def seek(self, epoch: int, batch: int) -> None: ...


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


@runtime_checkable
class Prefetching(Protocol):
    def deliver_to(self, device: torch.device) -> None: ...

    def close(self) -> None: ...


def seed_everything_for(seed: int, device: torch.device) -> int:
    """Torch, NumPy and `random`."""
    seed_generators(seed, device)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    return seed


class SeededLoader:
    """Draws each of an epoch's batches under a seed of its own, and starts the first epoch at batch `start`.

    The seeds are the same on all ranks, since samplers that share an epoch out rely on drawing alike.
    """

    def __init__(self, loaders: CombinedLoader, trainer: Trainer, reseed: Callable[..., int], start: int) -> None:
        self.loaders, self.trainer, self.reseed, self.start = loaders, trainer, reseed, start

    def __len__(self) -> int:
        return len(self.loaders)

    def reset(self) -> None:
        """Lightning calls this when training ends, also on an error. It ends only a `DataLoader`'s workers."""
        self.loaders.reset()
        for loader in self.loaders.flattened:
            if isinstance(loader, Prefetching):
                loader.close()

    def __iter__(self) -> Iterator[Any]:
        # As a generator, this starts at the first batch, by when Lightning has told the samplers the epoch.
        epoch, start, self.start = self.trainer.current_epoch, self.start, 0
        loaders, seed = self.loaders.flattened, self.reseed("order", epoch)
        for number, loader in enumerate(loaders):
            sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
            for generator in (getattr(owner, "generator", None) for owner in (loader, sampler)):
                if isinstance(generator, torch.Generator) and not isinstance(loader, Stateful):
                    are_alike = len(set(from_all_ranks(generator.initial_seed()))) == 1  # If so, they stay alike.
                    generator.manual_seed(derive_seed(seed, number, 0 if are_alike else self.trainer.global_rank))
        knows_its_place = all(isinstance(loader, Seekable | Stateful) for loader in loaders)
        for loader in loaders:
            if isinstance(loader, Seekable):
                loader.seek(epoch, start if knows_its_place else 0)
            if isinstance(loader, Prefetching) and not has_own_transfer(self.trainer):
                loader.deliver_to(self.trainer.strategy.root_device)
        batches = self._seeded(iter(self.loaders), epoch, start if knows_its_place else 0)
        if start and not knows_its_place:  # Only drawing them again brings samplers and workers to where they were.
            with progress_bar("Finding the place in the epoch", start, "batches") as bar:
                for _ in zip(range(start), batches, strict=False):
                    bar.update()
        yield from batches

    def _seeded(self, batches: Iterator[Any], epoch: int, number: int) -> Iterator[Any]:
        while True:
            self.reseed("load", epoch, number)
            if (batch := next(batches, None)) is None:
                return
            yield batch
            number += 1
