"""Stopping at a signal without losing an update, or saving half of one."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from lightning_models.core.distributed import from_all_ranks, largest_over_ranks
from lightning_models.core.framework import Callback, LightningModule, SLURMEnvironment, Trainer
from lightning_models.core.loops import (
    cluster_environment,
    handler_before_fit,
    is_dry_run,
    requeue_checkpoint,
    starts_update,
    training_loaders,
)
from lightning_models.core.reporting import say
from lightning_models.errors import RunInterrupted


@dataclass(frozen=True)
class OutliveSignals:
    """A `worker_init_fn`. A terminal's and a scheduler's signals reach workers too, which must serve until the save."""

    then: Callable[[int], object] | None = None

    def __call__(self, worker_id: int) -> None:
        for name in ("SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
        # Under `forkserver` this is the process that asked for the worker, and `os.getppid` is the server.
        parent = multiprocessing.parent_process()
        if sys.platform == "linux" and parent is not None:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

            def obey_parent_only() -> None:
                while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
                    pass
                os._exit(0)

            def end_with_parent() -> None:  # Torch watches only the server, which in turn waits for its workers.
                parent.join()
                os._exit(0)

            for watch in (obey_parent_only, end_with_parent):
                threading.Thread(target=watch, daemon=True).start()
        if self.then is not None:
            self.then(worker_id)


def warning_signal(trainer: Trainer) -> int | None:
    """The one by which a scheduler announces the time limit."""
    environment = cluster_environment(trainer)
    return environment.requeue_signal if isinstance(environment, SLURMEnvironment) else getattr(signal, "SIGUSR1", None)


def requeues_at(trainer: Trainer, number: int) -> bool:
    environment = cluster_environment(trainer)
    return isinstance(environment, SLURMEnvironment) and environment.auto_requeue and number == warning_signal(trainer)


def requeue() -> str:
    """By Lightning's convention for SLURM. It gives a sentence on how it went."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # The array's own number would requeue all of its tasks.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"Job {job} is not requeued, since scontrol cannot be run ({error.strerror}). Submit it again."
    if done.returncode:
        return f"Job {job} is not requeued ({done.stderr.strip()}). Submit it again."
    return f"Job {job} is requeued."


class SafeStop(Callback):
    """Turns SIGTERM, Ctrl-C, SIGHUP and SIGUSR1 into a flag. The ranks agree on it between updates, save, and exit.

    The file is `last.ckpt` in the folder of the Trainer's `ModelCheckpoint`, and the status is 128 plus the signal's
    number. Under SLURM, SIGUSR1 also requeues the job. Lightning's own handler of that, like its `save_on_exception`,
    would save wherever the signal falls, inside an update too.
    """

    def __init__(self) -> None:
        self._signal = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signal = 0
        if threading.current_thread() is threading.main_thread():
            others = filter(None, [getattr(signal, "SIGHUP", None), warning_signal(trainer)])
            # `nohup` and a program's own handlers keep their signals.
            free = [number for number in others if handler_before_fit(trainer, number) == signal.SIG_DFL]
            for number in (signal.SIGTERM, signal.SIGINT, *free):  # Lightning puts the earlier handlers back.
                signal.signal(number, self._note_signal)
        self._shield_workers(trainer)

    def _note_signal(self, number: int, frame: object) -> None:
        if number == self._signal == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self._signal = number if number == signal.SIGINT else self._signal or number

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

    def agree(self, trainer: Trainer, *flags: int) -> list[int]:
        """The largest, over the ranks, of the signal's number and of each flag."""
        return largest_over_ranks(self._signal or trainer.received_sigterm * signal.SIGTERM, *flags)

    def between_updates(self, trainer: Trainer) -> None:
        if number := self.agree(trainer)[0]:
            self.stop(trainer, number)

    def stop(self, trainer: Trainer, number: int) -> None:
        if requeues_at(trainer, number) and not is_dry_run(trainer):
            self.save_for_requeue(trainer)
            # A rank that left before this is done could have SLURM end the job.
            outcome = "It is saved. " + from_all_ranks(requeue() if trainer.is_global_zero else "")[0]
        else:
            outcome = self.save(trainer)
        say(f"Stopped by {signal.Signals(number).name} at step {trainer.global_step}. {outcome}")
        raise RunInterrupted(128 + number)

    def save_for_requeue(self, trainer: Trainer) -> None:
        """A script for a stock Trainer may give no `ckpt_path`, and count on Lightning to find this file."""
        self.save(trainer)
        trainer.save_checkpoint(requeue_checkpoint(trainer), weights_only=False)

    def save(self, trainer: Trainer) -> str:
        """Gives a sentence on how to go on."""
        if (folder := getattr(trainer.checkpoint_callback, "dirpath", None)) is None or is_dry_run(trainer):
            return "Checkpointing is off, so nothing is saved."
        path = f"{folder}/last.ckpt"
        if trainer.is_global_zero and Path(path).is_symlink():  # Under `save_last="link"`, it is another checkpoint.
            Path(path).unlink()
        trainer.save_checkpoint(path, weights_only=False)
        return f'It is saved: go on with fit(..., ckpt_path="{path}").'
