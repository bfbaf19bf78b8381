"""Where a run stands between two updates. This is the only module that touches the private parts of Lightning's loops.

Lightning resumes differently according to the hook in which a checkpoint was saved, and in some cases repeats or skips
batches. So a checkpoint carries a `Position`, and the counters are rebuilt from that, the same way every time.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import Optimizer

from lightning_models.core.framework import (
    BatchSizeFinder,
    CombinedLoader,
    GradientAccumulationScheduler,
    Trainer,
    _MultiProcessingLauncher,
    is_overridden,
    sized_len,
)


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
    def after_batch(cls, trainer: Trainer, batch_idx: int) -> "Position":
        total = trainer.fit_loop.epoch_loop.total_batch_idx + 1
        position = cls(
            step=trainer.global_step,
            epoch=trainer.current_epoch,
            batch=batch_idx + 1,
            total_batches=total,
            epoch_length=trainer.num_training_batches,
            ranks=trainer.world_size,
        )
        return replace(position, epoch=position.epoch + 1, batch=0) if ends_epoch(trainer, batch_idx) else position


def ends_epoch(trainer: Trainer, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


def starts_update(trainer: Trainer, batch_idx: int) -> bool:
    return batch_idx % trainer.accumulate_grad_batches == 0


def ends_update(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or ends_epoch(trainer, batch_idx)


def is_logged_step(trainer: Trainer) -> bool:
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return bool(interval) and trainer.global_step % interval == 0


def callbacks_of(trainer: Trainer, kind: type | tuple[type, ...]) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def accumulation(trainer: Trainer, epoch: int) -> int:
    """The batches in an update in that epoch."""
    for scheduler in callbacks_of(trainer, GradientAccumulationScheduler):
        return int(scheduler.get_accumulate_grad_batches(epoch))
    return trainer.accumulate_grad_batches


def total_steps(trainer: Trainer) -> float:
    """The updates in the whole run. Lightning's estimate knows nothing of an accumulation that changes."""
    epochs, batches = trainer.max_epochs, trainer.num_training_batches
    if epochs is None or epochs < 1 or batches == math.inf:
        steps = math.inf
    elif callbacks_of(trainer, GradientAccumulationScheduler):
        steps = sum(math.ceil(batches / accumulation(trainer, epoch)) for epoch in range(epochs))
    else:
        steps = math.ceil(batches / trainer.accumulate_grad_batches) * epochs
    return steps if trainer.max_steps < 0 else min(steps, trainer.max_steps)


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


def move_to(trainer: Trainer, position: Position) -> int:
    """Point the loop at `position` and give its batch: at the same share of the epoch, if its length has changed."""
    batch, length = position.batch, trainer.num_training_batches
    if batch and length != position.epoch_length and max(length, position.epoch_length) < math.inf:
        batch = int(batch * length // position.epoch_length)
    if batch < length:
        batch -= batch % accumulation(trainer, position.epoch)
    trainer.fit_loop.epoch_loop.batch_progress.current.load_state_dict(_counters(batch))
    return batch


def end_restart(trainer: Trainer) -> None:
    """Lightning would keep an epoch that it resumed in from its accumulation schedule and its plateau scheduler."""
    trainer.accumulate_grad_batches = accumulation(trainer, trainer.current_epoch)
    trainer.fit_loop._restarting = False


def processed_batches(trainer: Trainer) -> int:
    total: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return int(total.processed)


def logged_step(trainer: Trainer) -> int:
    """The step under which the next update is logged. Unlike `global_step`, it counts several optimisers as one."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def set_logged_step(trainer: Trainer, step: int) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def training_loaders(trainer: Trainer) -> CombinedLoader:
    assert trainer.fit_loop._combined_loader is not None
    return trainer.fit_loop._combined_loader


def has_own_transfer(trainer: Trainer) -> bool:
    """Whether a hook of the user's expects its batches on the host."""
    owners = trainer.lightning_module, getattr(trainer, "datamodule", None)
    return any(
        is_overridden(hook, one) for hook in ("on_before_batch_transfer", "transfer_batch_to_device") for one in owners
    )


def has_length(trainer: Trainer) -> bool:
    """Whether each training loader has one. The others may be good for one pass only, which Lightning has begun."""
    return all(sized_len(loader) is not None for loader in training_loaders(trainer).flattened)


def fetch_through(trainer: Trainer, wrap: Callable[[CombinedLoader], Iterable[Any]]) -> None:
    """Have the loop draw its batches from a wrapper, while `trainer.train_dataloader` stays the user's own object."""
    fetcher = trainer.fit_loop._data_fetcher
    if fetcher is not None and fetcher.combined_loader is training_loaders(trainer):
        fetcher.setup(wrap(fetcher.combined_loader))  # type: ignore[arg-type]
        iter(fetcher)


def skip_batches(trainer: Trainer, count: int) -> None:
    """Draw so many from the pass that Lightning has begun."""
    if (fetcher := trainer.fit_loop._data_fetcher) is not None:
        fetched = fetcher.fetched  # The loop adds the batches of a resumed epoch to this by itself.
        for _ in itertools.islice(iter(fetcher.__next__, None), count):
            pass
        fetcher.fetched = fetched


def loader_states(trainer: Trainer) -> list[dict[str, Any]]:
    return training_loaders(trainer)._state_dicts()


def store_loader_states(checkpoint: dict[str, Any], states: list[dict[str, Any]]) -> None:
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states


def run_sanity_check(trainer: Trainer) -> None:
    """Run the `num_sanity_val_steps`, which Lightning leaves out on a resume. Call this before the loop is restored."""
    trainer._run_sanity_check()


def validate_now(trainer: Trainer) -> None:
    """Run a validation within `fit`, as the loop would after an update."""
    if trainer.enable_validation:
        is_first = trainer._logger_connector._first_loop_iter
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True
        trainer._logger_connector._first_loop_iter = is_first


def validate_after_update(trainer: Trainer, updates: int) -> None:
    """On a resume: the validation that follows the latest update, and what the loop does after it."""
    loop = trainer.fit_loop.epoch_loop
    set_logged_step(trainer, updates - 1)
    validate_now(trainer)
    loop.update_lr_schedulers("step", update_plateau_schedulers=True)
    set_logged_step(trainer, updates)
    if rests_at_epoch_end(trainer):
        loop.val_loop._has_run = True
        end_restart(trainer)


def end_empty_epoch(trainer: Trainer, updates: int) -> None:
    """Only a batch would tell Lightning that the restart is over."""
    trainer.fit_loop.epoch_loop.on_iteration_done()
    set_logged_step(trainer, updates)


def rests_at_epoch_end(trainer: Trainer) -> bool:
    """Whether a run is resumed with all of the current epoch's batches done, but not its end."""
    current: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return trainer.fit_loop.restarted_mid_epoch and bool(current.processed >= trainer.num_training_batches)


def move_limits(trainer: Trainer, steps: int, epochs: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps += steps
    trainer.fit_loop.max_epochs += epochs  # type: ignore[operator]


def resumed_from(trainer: Trainer) -> str | None:
    """The Trainer's `ckpt_path`, unless that is only the file with which the Tuner has undone its trials."""
    path = trainer.ckpt_path and str(trainer.ckpt_path)
    return None if not path or re.search(r"[/\\]\.(lr_find|scale_batch_size)_[\w-]+\.ckpt$", path) else path


def scaled_setting(trainer: Trainer) -> str | None:
    """The name of the setting that the Tuner is about to scale, if it is."""
    return next((finder._batch_arg_name for finder in callbacks_of(trainer, BatchSizeFinder)), None)


def cluster_environment(trainer: Trainer) -> object:
    """A strategy for one device has none of its own."""
    return trainer._accelerator_connector.cluster_environment


def handler_before_fit(trainer: Trainer, number: int) -> object:
    """That of a signal, before Lightning set its own."""
    return trainer._signal_connector._original_handlers.get(number)


def requeue_checkpoint(trainer: Trainer) -> str:
    """A new file of the kind that Lightning resumes from by itself under SLURM."""
    return trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir)


def is_running(trainer: Trainer | None) -> bool:
    """A module and a datamodule keep their Trainer after it has finished."""
    return trainer is not None and trainer.state.status == "running"


def is_dry_run(trainer: Trainer) -> bool:
    """Whether `fast_dev_run` is on, under which nothing is written."""
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def has_loss_scaler(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def leave_unscaling_to_lightning(optimizer: Optimizer) -> None:
    """For a fused optimiser Lightning neither unscales nor clips gradients, even where no scaler is at work."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]


def skip_overflows_on_the_device(optimizer: Optimizer) -> None:
    """For its next step, the loss scaler tells a fused optimiser of an overflow, and does not read that on the host."""
    if vars(optimizer).get("_step_supports_amp_scaling") is False:
        optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]


def syncs_batch_norm(trainer: Trainer) -> bool:
    """Whether `sync_batchnorm` is on. Lightning itself converts only torch's own batch norms."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def start_method(trainer: Trainer) -> str | None:
    """`spawn` or `fork`, if the ranks are children that hand only a `state_dict` back to the user's process."""
    launcher = trainer.strategy.launcher
    return launcher._start_method if isinstance(launcher, _MultiProcessingLauncher) else None
