"""Running two jobs at once on a CPU, each on half of torch's threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import takewhile
from typing import TypeVar

import torch

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_WORKERS = 2  # They share Python's lock, so more would mostly wait for it.
_LEAST_JOBS = 4  # With fewer, the worker that ends first idles for too much of the time.
_local, _COUNTING = threading.local(), threading.Lock()


@contextmanager
def side_by_side(enabled: bool) -> Iterator[None]:
    """A block of inference in which the functions below may use threads.

    It is not for use within training: setting the number of threads also ends MKL's own choice of it, so the updates
    after it could round otherwise than those of a run that was resumed there.
    """
    before, _local.enabled = getattr(_local, "enabled", False), enabled
    try:
        yield
    finally:
        _local.enabled = before


def _shares_threads(jobs: int, device: torch.device) -> bool:
    is_allowed = getattr(_local, "enabled", False) and not torch.is_grad_enabled() and device.type == "cpu"
    is_worth_it = torch.get_num_threads() % _WORKERS == 0 and jobs >= _LEAST_JOBS
    return is_allowed and is_worth_it and not torch.is_autocast_enabled("cpu")  # It holds for this thread alone.


def _limit_new_thread(count: int) -> None:
    """Every new thread starts with the number that was set last, so a passing one sets the usual number again."""
    with _COUNTING:
        restoring = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(count)
        restoring.start()
        restoring.join()


def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_WORKERS, initializer=_limit_new_thread, initargs=(torch.get_num_threads() // _WORKERS,))


def map_in_threads(work: Callable[[_Job], _Result], jobs: Sequence[_Job], device: torch.device) -> list[_Result]:
    """`work` on each job. Threads pay where most operators are too small for torch to split."""
    if not _shares_threads(len(jobs), device):
        return [work(job) for job in jobs]
    with _workers() as pool:
        return list(pool.map(torch.inference_mode()(work), jobs))


def deal_to_threads(
    work: Callable[[Iterator[_Job]], _Result], jobs: Sequence[_Job], device: torch.device
) -> list[_Result]:
    """`work` once in each thread, on its share of the jobs. Shares are fixed, so that results repeat exactly."""
    if not _shares_threads(len(jobs), device):
        return [work(iter(jobs))]
    ended = threading.Event()
    shares = [takewhile(lambda _: not ended.is_set(), jobs[first::_WORKERS]) for first in range(_WORKERS)]
    with _workers() as pool:
        try:
            results = [pool.submit(torch.inference_mode()(work), share) for share in shares]
            wait(results, return_when=FIRST_EXCEPTION)
        finally:
            ended.set()  # After an error or Ctrl-C, no further job is begun.
    return [result.result() for result in results]
