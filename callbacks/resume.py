"""Resuming any LightningModule at the very batch where it stopped."""

import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

from lightning_models import loops
from lightning_models.callbacks.seeding import SeededLoader, Seeding, Seekable, Stateful
from lightning_models.distributed import copy_from_first_rank_, from_all_ranks
from lightning_models.errors import InputError
from lightning_models.framework import LightningModule, Trainer
from lightning_models.loops import Position
from lightning_models.reporting import say, warn
from lightning_models.storage.checkpoint import RECORD, TRAINING_WEIGHTS, record_in

_OWES_VALIDATION = "owes_validation"


@runtime_checkable
class _EncodesOnDemand(Protocol):
    def training_batches(self) -> object: ...

    def train_dataloader(self) -> object: ...


class ExactResume(Seeding):
    """Makes a run that is stopped and resumed end like one that was not, from any checkpoint that its Trainer saves.

    It seeds every batch, stores the position after the latest update, and takes the loop and the loader back there.
    """

    def __init__(self) -> None:
        super().__init__()
        self._position, self._updates, self._is_resuming = Position(), 0, False
        self._next: Position | None = None
        self._loader_states: list[dict[str, Any]] | None = None
        self._watches_loaders, self._stored_seed = False, None
        self._owes_validation = self._has_extra_step = self.repays_validation = False

    def position(self, trainer: Trainer) -> Position:
        """After the latest finished update. Other callbacks may ask, or save, before this one has seen its end."""
        if self._next is not None and loops.processed_batches(trainer) >= self._next.total_batches:
            self._position, self._next = replace(self._next, step=trainer.global_step), None
            self._updates += 1
            self._loader_states = loops.loader_states(trainer) if self._watches_loaders else None
        return self._position

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_resuming = self._owes_validation = False

    def is_between_updates(self, trainer: Trainer) -> bool:
        return self.position(trainer).total_batches == loops.processed_batches(trainer)

    def owe_validation(self, trainer: Trainer) -> None:
        self._owes_validation = trainer.global_step > 0  # That before the first step comes again by itself.

    def repay_validation(self, trainer: Trainer) -> None:
        if self._owes_validation:
            self._owes_validation = False
            self._seed_what_follows(trainer, trainer.lightning_module, "update")
            loops.validate_after_update(trainer, self._updates)

    def _seed_what_follows(self, trainer: Trainer, module: LightningModule, event: str) -> None:
        """A validation that is made up for has no batch before it, and must draw the same numbers all the same."""
        self.reseed(module, event, trainer.global_rank, loops.processed_batches(trainer))

    def _loop_position(self) -> Position:
        """If a validation is owed, so is the end of its epoch."""
        position = self._position
        if not self._owes_validation or position.batch or position.epoch_length == math.inf:
            return position
        return replace(position, epoch=position.epoch - 1, batch=int(position.epoch_length))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        record_in(checkpoint, pl_module).update(position=asdict(self.position(trainer)), logged_step=self._updates)
        if self._owes_validation:
            checkpoint[RECORD][_OWES_VALIDATION] = True
        if self._loader_states is not None:  # By now the loader may have handed out the next batch.
            loops.store_loader_states(checkpoint, self._loader_states)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or "position" not in (record := checkpoint.get(RECORD, {})):
            return
        self._position, self._next, self._is_resuming = Position(**record["position"]), None, True
        self._updates, self._stored_seed = record.get("logged_step", self._position.step), record.get("seed")
        self._owes_validation = self.repays_validation and record.get(_OWES_VALIDATION, False)
        loops.rebuild_loop_state(checkpoint, trainer, self._loop_position())
        if TRAINING_WEIGHTS in checkpoint:
            pl_module.load_state_dict(checkpoint[TRAINING_WEIGHTS], strict=pl_module.strict_loading)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Nodes with disks of their own could otherwise start from different states, and hang or train wrongly.
        start = (self._position.step, self._stored_seed) if self._is_resuming else None
        if len(set(starts := from_all_ranks(start))) > 1:
            found = ", ".join("none" if start is None else f"step {start[0]}" for start in starts)
            raise InputError(
                f"The ranks found different checkpoints to resume from ({found}). The run folder must be shared by all "
                "nodes, or rank 0's checkpoints/last.ckpt be copied into each node's run folder."
            )
        if isinstance(datamodule := getattr(trainer, "datamodule", None), _EncodesOnDemand):
            datamodule.train_dataloader()  # Encode now: a moment later, Lightning makes the process deaf to SIGTERM.
        self._has_extra_step = self._owes_validation and self._position.step == trainer.max_steps
        loops.change_step_limit(trainer, self._has_extra_step)  # Or Lightning would not even start the loop.
        # An imported run resumes, but this is its first start.
        if self._is_resuming and not self._position.ranks and loops.resumed_from(trainer):
            loops.run_sanity_check(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start, ranks, self._next, self._loader_states = 0, self._position.ranks, None, None
        loops.change_step_limit(trainer, -self._has_extra_step)
        if self._is_resuming:
            start = loops.move_to(trainer, self._loop_position())
            loops.set_logged_step(trainer, self._updates)
            if ranks not in (0, trainer.world_size):
                say(
                    f"This run had {ranks} ranks and now has {trainer.world_size}. It goes on at the "
                    "same point of its epoch, with another total batch and other random numbers."
                )
        else:
            self._position, self._updates = (
                Position(trainer.global_step, trainer.current_epoch),
                loops.logged_step(trainer),
            )
        self._seed_loaders(trainer, pl_module, 0 if loops.rests_at_epoch_end(trainer) else start)

    def _seed_loaders(self, trainer: Trainer, module: LightningModule, start: int) -> None:
        loaders = loops.training_loaders(trainer).flattened
        self._watches_loaders = any(isinstance(one, Stateful) and not isinstance(one, Seekable) for one in loaders)
        if loops.has_length(trainer):
            loops.fetch_through(
                trainer, lambda given: SeededLoader(given, trainer, partial(self.reseed, module), start)
            )
        elif start:
            warn("The training loader has no length, so it may not go on where it stopped, and resuming is not exact.")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        self._seed_loaders(trainer, pl_module, 0)  # Lightning may have reloaded them.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        if self._is_resuming:
            self._is_resuming = False
            loops.end_restart(trainer)
            loops.set_logged_step(trainer, self._updates)  # Lightning counts one too many if a validation was due.
        if loops.ends_update(trainer, batch_idx):
            self._next = Position.after_batch(trainer, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self.position(trainer)
        self._seed_what_follows(trainer, pl_module, "update")  # Validation's workers start before any hook of its.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_resuming:  # The epoch had no batch left.
            loops.end_empty_epoch(trainer, self._updates)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._seed_what_follows(trainer, pl_module, "validation")

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Each rank has batch norm statistics of its own, and the checkpoint will hold the first rank's.
        if trainer.state.fn == "fit":
            copy_from_first_rank_([buffer for buffer in pl_module.buffers() if buffer.is_floating_point()])
