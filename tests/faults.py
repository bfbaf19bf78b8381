"""Faults that strike a run at a chosen batch."""

import multiprocessing
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import torch
from pytorch_lightning import Callback

from lightning_models.callbacks import folder as run_folder
from lightning_models.cli import main


def fault(kind, batch, rank=0):
    """Keyword arguments for `commands.run`, whose command must include `FAULT_FLAGS`. Batches count from 1."""
    return {"env": {"FAULT": f"{kind} {batch} {rank}"}}


def never_again(batch):
    """Like `fault`. A run that has gone on after that batch does not meet it, and one that has started over dies."""
    return fault("SIGKILL", batch)


FAULT_FLAGS = ["--trainer.callbacks+=tests.faults.Fault"]


def _signal_group(name):
    """From outside and to the loader workers too, as a terminal or a scheduler does it."""
    subprocess.run(f"kill -s {name.removeprefix('SIG')} -- -{os.getpgrp()}", shell=True, start_new_session=True)


def _start_second_run(folder):
    """In the same folder. What it says goes to our standard error."""
    if (child := os.fork()) == 0:
        run_folder._LOCK_WAIT_SECONDS = 0
        try:
            main(["fit", "--config", f"{folder}/config.yaml"])
        finally:
            os._exit(0)
    os.waitpid(child, 0)


class Fault(Callback):
    _struck = False

    def _strikes(self, trainer):
        kind, batch, rank = os.environ.get("FAULT", "none 0 0").split()
        is_now = trainer.fit_loop.total_batch_idx + 1 == int(batch) and trainer.global_rank == int(rank)
        return kind if is_now else None

    def on_before_backward(self, trainer, pl_module, loss):
        kind = None if self._struck else self._strikes(trainer)  # A GAN has several backward passes in a batch.
        self._struck = self._struck or kind is not None
        match kind:
            case "SIGTERM" | "SIGINT" | "SIGKILL" | "SIGHUP" | "SIGUSR1" as name:
                _signal_group(name)
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "worker":
                os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
                time.sleep(30)  # The death is noticed through a signal, which ends this wait.
            case "rival":
                _start_second_run(trainer.default_root_dir)
            case "disk" | "no-room":
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                said = os.fstat(2).st_size  # The limit holds for the file that takes standard error too.
                for log in Path(trainer.default_root_dir).rglob("*tfevents*") if kind == "no-room" else ():
                    os.truncate(log, said + 5000)
                resource.setrlimit(resource.RLIMIT_FSIZE, (50_000 if kind == "disk" else said + 5000,) * 2)
            case "memory":
                torch.empty(1 << 60, dtype=torch.uint8)
            case "kill-saving":
                os.fsync = lambda _: os.killpg(0, signal.SIGKILL)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if self._strikes(trainer) == "nan-loss":
            step = pl_module.training_step
            pl_module.training_step = lambda batch, batch_idx: step(batch, batch_idx) * torch.nan
        if self._strikes(trainer) == "nan-gradients":
            for parameter in filter(lambda weight: weight.requires_grad, pl_module.parameters()):
                parameter.register_hook(lambda gradient: gradient * torch.nan)

    def on_predict_batch_start(self, trainer, pl_module, batch, batch_idx, dataloader_idx=0):
        name, number, _ = os.environ.get("FAULT", "none 0 0").split()
        if name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGKILL") and batch_idx + 1 == int(number):
            _signal_group(name)

    def setup(self, *_, **__):
        if os.environ.get("FAULT", "").startswith("SIGINT-preparing"):
            _signal_group("SIGINT")

    def on_validation_batch_end(self, trainer, *_, **__):
        if self._strikes(trainer) == "SIGTERM-validating":
            _signal_group("SIGTERM")
