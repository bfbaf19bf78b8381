"""Letting forked ranks, as those of `ddp_notebook`, use several threads."""

import ctypes
import os
from functools import cache, partial

import torch

_OMP_PAUSE_SOFT = 1


@cache
def rest_threads_at_forks() -> None:
    """End OpenMP's idle threads before each fork. It starts new ones when it needs them.

    GNU OpenMP in a child waits for ever for its parent's threads. Lightning has no hook that runs before it forks.
    """
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(pause, _OMP_PAUSE_SOFT))
