"""Where a run stands between two updates. This is the only module that touches Lightning's private loop counters.

Lightning resumes differently according to the hook in which a checkpoint was saved, and in some cases repeats or skips
batches. So a checkpoint carries a `Position`, and the counters are rebuilt from that, the same way every time.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from pytorch_lightning import Trainer
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher


@runtime_checkable
class Seekable(Protocol):
    def seek(self, epoch: int, batch: int) -> None: ...


@dataclass(frozen=True)
class Position:
    """The next batch to train on. Batches are counted per rank."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    total_batches: int = 0
    epoch_length: float = 0
    ranks: int = 0

    @classmethod
    def after_update(cls, trainer: Trainer, batch_idx: int) -> "Position":
        """Where the run will stand once the current batch has made its update."""
        total = trainer.fit_loop.epoch_loop.total_batch_idx + 1
        sizes = trainer.num_training_batches, trainer.world_size
        position = cls(trainer.global_step + 1, trainer.current_epoch, batch_idx + 1, total, *sizes)
        return replace(position, epoch=position.epoch + 1, batch=0) if _ends_epoch(trainer, batch_idx) else position


def _ends_epoch(trainer: Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


def starts_update(trainer: Trainer, batch_idx: int) -> bool:
    return batch_idx % trainer.accumulate_grad_batches == 0


def ends_update(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or _ends_epoch(trainer, batch_idx)


def _counters(count: int, begun: int = 0) -> dict[str, int]:
    return {"ready": count + begun, "started": count + begun, "processed": count, "completed": count}


def rebuild_loop_state(checkpoint: dict[str, Any], trainer: Trainer, position: Position) -> None:
    """Make `checkpoint` resume at `position`, with any validation due there already done."""
    saved = checkpoint.get("loops", {}).get("fit_loop", {})
    state = trainer.fit_loop.state_dict()
    epochs = _counters(position.epoch, begun=int(position.batch > 0))
    state["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    state["epoch_loop.batch_progress"] = {
        "total": _counters(position.total_batches),
        "current": _counters(position.batch),
        "is_last_batch": False,
    }
    steps = {"ready": position.step, "completed": position.step}
    state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"] = steps
    state["epoch_loop.manual_optimization.optim_step_progress"]["total"] = dict(steps)
    state["state_dict"] = saved.get("state_dict", {})  # The state of the user's own loader, if it has one.
    checkpoint["loops"] = {"fit_loop": state}


def move_to(trainer: Trainer, position: Position) -> None:
    """Point the loop and the loader at `position`: at the same share of the epoch, if its length has changed."""
    batch, length = position.batch, trainer.num_training_batches
    if batch and length != position.epoch_length and max(length, position.epoch_length) < float("inf"):
        batch = int(batch * length // position.epoch_length)
    batch -= batch % trainer.accumulate_grad_batches
    trainer.fit_loop.epoch_loop.batch_progress.current.load_state_dict(_counters(batch))
    if isinstance(trainer.train_dataloader, Seekable):
        trainer.train_dataloader.seek(position.epoch, batch)


def align_logged_step(trainer: Trainer) -> None:
    """Lightning counts one logged step too many when it resumes where a validation was due."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def run_sanity_check(trainer: Trainer) -> None:
    """Run the `num_sanity_val_steps`, which Lightning leaves out on a resume. Call this before the loop is restored."""
    trainer._run_sanity_check()


def is_dry_run(trainer: Trainer) -> bool:
    """Whether `fast_dev_run` is on, under which nothing is written."""
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def syncs_batch_norm(trainer: Trainer) -> bool:
    """Whether `sync_batchnorm` is on. Lightning itself converts only torch's own batch norms."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def runs_in_child_processes(trainer: Trainer) -> bool:
    """Whether the strategy spawns or forks, and then hands only the model's `state_dict` back to the user's process."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)
