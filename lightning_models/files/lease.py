"""A lock on a folder in a store that has no locks.

Each claimant writes a file of its own, and keeps changing it. Another's file that stays the same for a whole lease is
a dead run's. So no two clocks need to agree, and of two claimants at least one sees the other.
"""

import threading
import time
import uuid
from contextlib import suppress

from filelock import Timeout
from upath import UPath

from lightning_models.files.remote import make_folder, names_in, reaching

RENEW_SECONDS, LEASE_SECONDS = 5.0, 30.0
_PREFIX = ".lock-"


class Lease:
    def __init__(self, folder: UPath) -> None:
        # fsspec shares a file system between threads, and an upload's transaction would hold back the renewals.
        self._folder = UPath(str(folder), **folder.storage_options, skip_instance_cache=True)
        self._own = self._folder / f"{_PREFIX}{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._renewal = threading.Thread(target=self._renew, daemon=True)

    def _write(self) -> None:
        self._own.write_text(uuid.uuid4().hex)

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(Exception):  # The store may be back by the next time.
                if self.is_held():
                    self._write()

    def _others(self) -> dict[str, bytes]:
        found = {}
        for name in names_in(self._folder):
            if name.startswith(_PREFIX) and name != self._own.name:
                with suppress(FileNotFoundError):
                    found[name] = (self._folder / name).read_bytes()
        return found

    def acquire(self) -> None:
        """Raise `Timeout` if another run is alive. A dead one's lease is waited out."""
        with reaching(self._folder):
            make_folder(self._folder)
            self._write()
            self._renewal.start()
            first = others = self._others()
            deadline = time.monotonic() + LEASE_SECONDS
            while others and others.items() <= first.items() and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 5)
                others = self._others()
            if others.items() <= first.items():
                for name in others:
                    (self._folder / name).unlink(missing_ok=True)
                return
        raise Timeout(str(self._folder))

    def is_held(self) -> bool:
        """Not so if this process has slept through its lease, and another has taken over."""
        return self._own.name in names_in(self._folder)

    def release(self) -> None:
        self._released.set()
        if self._renewal.is_alive():
            self._renewal.join()
        with suppress(Exception):  # It expires anyway.
            self._own.unlink()
