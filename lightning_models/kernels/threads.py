"""Running two jobs at once on a CPU, each on half of torch's threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_WORKERS = 2  # They share Python's lock, so more would mostly wait for it.
_LEAST_JOBS = 4  # With fewer, the worker that ends first idles for too much of the time.
_local = threading.local()


@contextmanager
def side_by_side(enabled: bool) -> Iterator[None]:
    """A block of inference in which `map_in_threads` may use threads.

    It is not for use within training: setting the number of threads also ends MKL's own choice of it, so the updates
    after it could round otherwise than those of a run that was resumed there.
    """
    before, _local.enabled = getattr(_local, "enabled", False), enabled
    try:
        yield
    finally:
        _local.enabled = before


def map_in_threads(work: Callable[[_Job], _Result], jobs: Sequence[_Job], device: torch.device) -> list[_Result]:
    """`work` on each job. Threads pay where most operators are too small for torch to split."""
    threads = torch.get_num_threads()
    is_allowed = getattr(_local, "enabled", False) and not torch.is_grad_enabled() and device.type == "cpu"
    # Autocast holds for the calling thread alone.
    if not is_allowed or threads % _WORKERS or len(jobs) < _LEAST_JOBS or torch.is_autocast_enabled("cpu"):
        return [work(job) for job in jobs]
    try:
        with ThreadPoolExecutor(_WORKERS, initializer=torch.set_num_threads, initargs=(threads // _WORKERS,)) as pool:
            return list(pool.map(torch.inference_mode()(work), jobs))
    finally:
        torch.set_num_threads(threads)  # New threads start with the number that was set last.
