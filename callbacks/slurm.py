"""SLURM's requeueing, by Lightning's convention and with its `SLURMEnvironment`'s settings."""

import os
import signal
import subprocess

from lightning_models.core.framework import SLURMEnvironment, Trainer
from lightning_models.core.loops import cluster_environment


def warning_signal(trainer: Trainer) -> int | None:
    """The one by which a scheduler announces the time limit."""
    environment = cluster_environment(trainer)
    return environment.requeue_signal if isinstance(environment, SLURMEnvironment) else getattr(signal, "SIGUSR1", None)


def requeues_at(trainer: Trainer, number: int) -> bool:
    environment = cluster_environment(trainer)
    return isinstance(environment, SLURMEnvironment) and environment.auto_requeue and number == warning_signal(trainer)


def requeue() -> str:
    """Gives a sentence on how it went."""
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
