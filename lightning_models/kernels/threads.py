"""Running two jobs at once on a CPU, each on half of torch's threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_WORKERS = 2  # They share Python's lock, so more would mostly wait for it.
_LEAST_JOBS = 4  # With fewer, the worker that ends first idles for too much of the time.


def map_in_threads(work: Callable[[_Job], _Result], jobs: Sequence[_Job], device: torch.device) -> list[_Result]:
    """`work` on each job, in inference mode. This pays where most operators are too small for torch to split.

    It is not for use within training: setting the number of threads also ends MKL's own choice of it, so the updates
    after it could round otherwise than those of a run that was resumed there.
    """
    threads, infer = torch.get_num_threads(), torch.inference_mode()(work)
    # Autocast holds for the calling thread alone.
    if device.type != "cpu" or threads % _WORKERS or len(jobs) < _LEAST_JOBS or torch.is_autocast_enabled("cpu"):
        return [infer(job) for job in jobs]
    try:
        with ThreadPoolExecutor(_WORKERS, initializer=torch.set_num_threads, initargs=(threads // _WORKERS,)) as pool:
            return list(pool.map(infer, jobs))
    finally:
        torch.set_num_threads(threads)  # New threads start with the number that was set last.
