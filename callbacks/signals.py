"""Stopping at SIGTERM or Ctrl-C without losing an update, or saving half of one."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_models.errors import RunInterrupted
from lightning_models.framework import Callback, LightningModule, Trainer
from lightning_models.kernels import to_device
from lightning_models.loops import is_dry_run, starts_update, training_loaders
from lightning_models.reporting import say


@dataclass(frozen=True)
class OutliveSignals:
    """A `worker_init_fn`. Ctrl-C and a scheduler's SIGTERM reach workers too, which must serve until the save."""

    then: Callable[[int], object] | None = None

    def __call__(self, worker_id: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if sys.platform == "linux":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

            def obey_parent_only() -> None:
                while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
                    pass
                os._exit(0)

            threading.Thread(target=obey_parent_only, daemon=True).start()
        if self.then is not None:
            self.then(worker_id)


class SafeStop(Callback):
    """Turns SIGTERM and Ctrl-C into a flag. The ranks agree on it before the next update, save, and exit.

    The file is `last.ckpt` in the folder of the Trainer's `ModelCheckpoint`, and the status is 128 plus the signal's
    number. Lightning's `save_on_exception` would save wherever the signal falls, inside an update too.
    """

    def __init__(self) -> None:
        self._signal = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signal = 0
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):  # Lightning puts the earlier handlers back at the end.
                signal.signal(number, self._note_signal)
        self._shield_workers(trainer)

    def _note_signal(self, number: int, frame: object) -> None:
        if number == self._signal == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self._signal = number

    def _shield_workers(self, trainer: Trainer) -> None:
        for loader in training_loaders(trainer).flattened:
            if isinstance(loader, DataLoader) and not isinstance(loader.worker_init_fn, OutliveSignals):
                loader.worker_init_fn = OutliveSignals(loader.worker_init_fn)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """This comes before the module's own hook, which a run that resumes here will call."""
        self._shield_workers(trainer)
        self.between_updates(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx and starts_update(trainer, batch_idx):
            self.between_updates(trainer)

    def agree(self, trainer: Trainer, *flags: float, on_device: torch.Tensor | None = None) -> list[int]:
        """The largest, over the ranks, of the signal's number, of each flag, and of the scalar `on_device`."""
        flags = (self._signal or trainer.received_sigterm * signal.SIGTERM, *flags)
        if trainer.world_size == 1:
            return [*map(int, flags), *([] if on_device is None else [int(on_device)])]
        values = to_device(torch.tensor(flags, dtype=torch.float32), trainer.strategy.root_device)
        values = values if on_device is None else torch.cat([values, on_device[None].float()])
        return list(map(int, trainer.strategy.reduce(values, reduce_op="max").tolist()))

    def between_updates(self, trainer: Trainer) -> None:
        if number := self.agree(trainer)[0]:
            self.stop(trainer, number)

    def stop(self, trainer: Trainer, number: int) -> None:
        say(f"Stopped by {signal.Signals(number).name} at step {trainer.global_step}. {self.save(trainer)}")
        raise RunInterrupted(128 + number)

    def save(self, trainer: Trainer) -> str:
        """Gives a sentence on how to go on."""
        if (folder := getattr(trainer.checkpoint_callback, "dirpath", None)) is None or is_dry_run(trainer):
            return "Checkpointing is off, so nothing is saved."
        path = f"{folder}/last.ckpt"
        if trainer.is_global_zero and Path(path).is_symlink():  # Under `save_last="link"`, it is another checkpoint.
            Path(path).unlink()
        trainer.save_checkpoint(path, weights_only=False)
        return f'It is saved: go on with fit(..., ckpt_path="{path}").'
