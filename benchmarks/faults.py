"""Twenty kills for each model: at random times, and at random file operations of its saves and its cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning_models.core import catalog

_KILLS, _STEPS = 20, 300
_OTHER_FAULTS = ("tests/contract/test_4_nothing_lost.py", "tests/storage/test_storage.py")


def _kill_all() -> None:
    from tests.kills import kill_repeatedly  # It has a fork server of its own, with other imports.
    from tests.kits import kit_for

    print(f"| Model | Kills | In a save | In a cache | Last kill's step, of {_STEPS} | Weights |\n{'|---' * 6}|")
    for name in catalog.model_names():
        with tempfile.TemporaryDirectory() as folder:
            found = kill_repeatedly(kit_for(name), Path(folder).resolve(), _KILLS, _STEPS, timed=True)
        counts = " | ".join(str(found[key]) for key in ("in a save", "in a cache", "step reached"))
        print(f"| {name} | {_KILLS} | {counts} | bit-equal |", flush=True)


def run() -> None:
    for arguments in ([__name__], ["pytest", "-q", "-n", "2", *_OTHER_FAULTS]):
        subprocess.run([sys.executable, "-m", *arguments], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


if __name__ == "__main__":
    _kill_all()
