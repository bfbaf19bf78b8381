"""What a command does about signals and closed standard streams."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def exit_at_signals() -> dict[signal.Signals, object]:
    """Turn SIGTERM and SIGHUP into an exit, which removes half-written files. It gives the handlers before."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    hangup = getattr(signal, "SIGHUP", None)
    is_free = hangup is not None and signal.getsignal(hangup) == signal.SIG_DFL  # `nohup` ignores it.
    numbers = [signal.SIGTERM, *([hangup] if hangup and is_free else [])]
    return {number: signal.signal(number, lambda number, _: sys.exit(128 + number)) for number in numbers}


@contextmanager
def exiting_at_signals() -> Iterator[None]:
    before = exit_at_signals()
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)  # type: ignore[arg-type]


def stand_in_for_closed_streams() -> None:
    """Libraries write to standard error unchecked, and the next file to be opened would take a closed one's number."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.open(os.devnull, os.O_RDWR)
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
