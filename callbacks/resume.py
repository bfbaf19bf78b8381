"""Resuming any LightningModule at the very batch where it stopped."""

import math
import shlex
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch

from lightning_models.callbacks.seeding import SeededLoader, Seekable, Stateful, seed_everything_for
from lightning_models.checkpoints.format import RECORD, TRAINING_WEIGHTS, record_in
from lightning_models.checkpoints.migrations import migrate
from lightning_models.core import loops
from lightning_models.core.distributed import copy_from_first_rank_, from_all_ranks
from lightning_models.core.framework import Callback, LightningModule, Trainer, is_param_in_hook_signature
from lightning_models.core.loops import Position
from lightning_models.core.randomness import derive_seed
from lightning_models.core.reporting import say, warn
from lightning_models.errors import InputError

_OWES_VALIDATION = "owes_validation"
_FINGERPRINTS = ("fingerprint", "label_fingerprint")


@runtime_checkable
class _EncodesOnDemand(Protocol):
    def training_batches(self) -> object: ...

    def train_dataloader(self) -> object: ...


def _has_other_data(trainer: Trainer, checkpoint: dict[str, Any]) -> bool:
    datamodule = getattr(trainer, "datamodule", None)
    now = {} if datamodule is None else datamodule.state_dict()
    # Lightning files a datamodule's state under its class's name, and that may have changed too.
    before = next((state for state in checkpoint.values() if isinstance(state, dict) and "fingerprint" in state), {})
    return any(now.get(name) and before.get(name) not in (None, now[name]) for name in _FINGERPRINTS)


def _other_data(trainer: Trainer, module: LightningModule) -> InputError:
    start, cure = str(trainer.ckpt_path), "To start from its weights, load them and train in a new run folder."
    if hasattr(module, "is_fine_tuned"):
        cure = (
            f"To fine-tune it on this data:\n  lightning-models fit --config {module.name}/finetune --model.init_from "
            f"{shlex.quote(start)} --data.data_dir DIR --trainer.default_root_dir NEW_FOLDER"
        )
    return InputError(
        f"{start} was trained on other data. For a new model, give another --trainer.default_root_dir. To continue "
        f"this run on this data, add --allow_new_data, or in Python allow_new_data=True. {cure}"
    )


def _witness(module: LightningModule) -> torch.Tensor:
    """It differs for other weights."""
    return torch.stack([weight.detach().sum().float() for weight in module.parameters()] or [torch.zeros(())])


class ExactResume(Callback):
    """Makes a run that is stopped and resumed end like one that was not, from any checkpoint that its Trainer saves.

    It seeds every batch, stores the position after the latest update, and takes the loop and the loader back there.
    The seed is the module's attribute `seed`, if it has one, and otherwise the one that torch was last given.
    It refuses other training data than the checkpoint's, unless you `allow_new_data`.
    """

    def __init__(self, allow_new_data: bool = False) -> None:
        self._seed: int | None = None
        self.allow_new_data, self.has_new_data = allow_new_data, False
        self._position, self._updates, self._is_resuming = Position(), 0, False
        self._next: Position | None = None
        self._loader_states: list[dict[str, Any]] | None = None
        self._watches_loaders, self._stored_seed = False, None
        self._owes_validation = self.repays_validation = False
        self._witness = torch.zeros(())
        self._extra = 0, 0  # The steps and epochs that are added to the limits until training starts.

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed = state_dict["seed"]

    def reseed(self, module: LightningModule, *place: int | str) -> int:
        own = getattr(module, "seed", None)
        return seed_everything_for(derive_seed(own if isinstance(own, int) else self._seed or 0, *place), module.device)

    def position(self, trainer: Trainer) -> Position:
        """After the latest finished update. Other callbacks may ask, or save, before this one has seen its end."""
        if self._next is not None and loops.processed_batches(trainer) >= self._next.total_batches:
            self._position, self._next = replace(self._next, step=trainer.global_step), None
            self._updates += 1
            self._loader_states = loops.loader_states(trainer) if self._watches_loaders else None
        return self._position

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._seed is None:
            self._seed = from_all_ranks(torch.initial_seed())[0]
        self._is_resuming = self._owes_validation = self.has_new_data = False
        if stage == "fit" and is_param_in_hook_signature(pl_module.training_step, "dataloader_iter", explicit=True):
            raise InputError(
                "A training_step that takes dataloader_iter cannot be resumed exactly, since only it knows which "
                "batches it has used. Have it take `batch`, and let the loader group what one step needs."
            )

    def is_between_updates(self, trainer: Trainer) -> bool:
        return self.position(trainer).total_batches == loops.processed_batches(trainer)

    def enter_loop(self, trainer: Trainer) -> None:
        """Have training start even in a run that is at its limit, since a validation is due."""
        if not any(self._extra):
            position = self._loop_position()
            self._extra = position.step == trainer.max_steps, position.epoch == trainer.max_epochs
            loops.move_limits(trainer, *self._extra)

    def owe_validation(self) -> None:
        self._owes_validation = True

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
        migrate(checkpoint, record)  # The callbacks' states are loaded after this hook.
        self.has_new_data = _has_other_data(trainer, checkpoint)
        if self.has_new_data and not self.allow_new_data:
            raise _other_data(trainer, pl_module)
        self._position, self._next, self._is_resuming = Position(**record["position"]), None, True
        self._updates, self._stored_seed = record["logged_step"], record.get("seed")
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
        if self._owes_validation:
            self.enter_loop(trainer)
        # An imported run resumes, but this is its first start.
        if self._is_resuming and not self._position.ranks and loops.resumed_from(trainer):
            loops.run_sanity_check(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start, ranks, self._next, self._loader_states = 0, self._position.ranks, None, None
        loops.move_limits(trainer, -self._extra[0], -self._extra[1])
        self._extra = 0, 0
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
        elif start and not self._watches_loaders:
            warn("The training loader has no length, so resuming is exact only if it gives the same batches again.")
            loops.skip_batches(trainer, start)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.reseed(pl_module, "epoch", trainer.current_epoch)
        self._seed_loaders(trainer, pl_module, 0)  # Lightning may have reloaded them.

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.reseed(pl_module, trainer.global_rank, trainer.current_epoch, batch_idx)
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
            self._witness = _witness(pl_module).cpu() if self.repays_validation else self._witness

    def has_training_weights(self, module: LightningModule) -> bool:
        """Within a validation: whether no callback has put other weights in their place."""
        return torch.equal(_witness(module).cpu(), self._witness)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Each rank has batch norm statistics of its own, and the checkpoint will hold the first rank's.
        if trainer.state.fn == "fit":
            copy_from_first_rank_([buffer for buffer in pl_module.buffers() if buffer.is_floating_point()])
