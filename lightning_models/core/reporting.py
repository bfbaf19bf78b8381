"""Messages and progress bars. They go to standard error, and from the first rank only."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from tqdm import auto, tqdm

from lightning_models.core.framework import ROOTS, mixing_advice, rank_zero_only
from lightning_models.core.settings import without_credentials

# Under Lightning's logger, messages show wherever Lightning's do, and importing us configures nothing.
LOGGER = logging.getLogger(f"{ROOTS[0]}.lightning_models")
_LOG_FILE_INTERVAL = 30.0


def _is_watched() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def _log(message: str, level: int) -> None:
    with tqdm.external_write_mode(file=sys.stderr) if _is_watched() else nullcontext():
        LOGGER.log(level, without_credentials(message))


@rank_zero_only
def say(message: str) -> None:
    _log(message, logging.INFO)


def warn_on_this_rank(message: str) -> None:
    """For what only this rank knows."""
    _log(f"Warning: {message}", logging.WARNING)


warn = rank_zero_only(warn_on_this_rank)


@contextmanager
def logging_at(levels: Mapping[str, int]) -> Iterator[None]:
    """A block in which the loggers of these names have other levels."""
    before = {name: logging.getLogger(name).level for name in levels}
    try:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        yield
    finally:
        for name, level in before.items():
            logging.getLogger(name).setLevel(level)


def warn_if_mixed() -> None:
    """Lightning's own error would say only that our classes are not its own."""
    if advice := mixing_advice(unless_stated=True):
        warnings.warn(advice, stacklevel=1)


def first_few(items: Sequence[object], limit: int = 10) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more


class _LoggedBar(tqdm):  # type: ignore[type-arg]
    """In a log file each state is a line of its own, and nothing is redrawn."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            with suppress(OSError):  # A full disk or a closed terminal must not stop the run before it is saved.
                print(self, file=sys.stderr, flush=True)

    def close(self) -> None:
        self.disable = True


def progress_bar(description: str, total: float | None, unit: str, **options: Any) -> "tqdm[Any]":
    """A bar that appears once the work proves long."""
    options = {"desc": description, "total": total, "unit": f" {unit}", "leave": False} | options
    options["disable"] = options.get("disable") or getattr(rank_zero_only, "rank", 0) != 0
    if _is_watched():
        return auto.tqdm(delay=1, dynamic_ncols=True, **options)
    return _LoggedBar(delay=_LOG_FILE_INTERVAL, mininterval=_LOG_FILE_INTERVAL, miniters=1, ascii=True, **options)
