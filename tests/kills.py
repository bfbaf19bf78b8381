"""Killing a run again and again, at drawn moments, and comparing its end with that of an undisturbed one."""

import os
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from fnmatch import fnmatchcase

from lightning_models.cli import main
from tests.commands import assert_same_weights, call, load

_FILE_EVENTS = ("open", "os.rename", "os.mkdir", "os.remove")


def _die():
    os.killpg(os.getpid(), signal.SIGKILL)  # It leads a group of its own.


def _fit_until(args, moment, amount):
    """`moment` is `seconds`, or a pattern of paths at whose `amount`th file operation the run dies."""
    if moment == "seconds":
        (timer := threading.Timer(amount, _die)).daemon = True
        timer.start()
    elif moment is not None:
        left = iter(range(amount))

        def watch(event, arguments):
            if event in _FILE_EVENTS and fnmatchcase(str(arguments[0]), moment) and next(left, None) is None:
                _die()

        sys.addaudithook(watch)
    main(args)


def kill_repeatedly(kit, folder, kills, steps, *, timed):
    """Counts what the kills left behind. Without `timed` ones, the moments are the same on every machine."""
    kit.write_data(folder / "data")

    def fit(name, moment=None, amount=0):
        places = f"--trainer.default_root_dir={folder / name}", f"--data.cache_dir={folder / name}.cache"
        limits = f"--trainer.max_steps={steps}", "--trainer.val_check_interval=7", "--trainer.limit_val_batches=1"
        saving = "--checkpoint.every_minutes=0", "--averaging.mode=ema", "--trainer.accelerator=cpu"
        return call(_fit_until, ["fit", *kit.flags(str(folder / "data")), *places, *limits, *saving], moment, amount)

    call(int)  # The fork server's own start is no part of a run.
    start = time.perf_counter()
    fit("whole").succeeded()
    share, draw, found = (time.perf_counter() - start) / kills, random.Random(kit.name), Counter()
    cache, saves = folder / "killed.cache", folder / "killed" / "checkpoints"
    in_build, in_save = "*/killed.cache/*.partial/*", "*/killed/checkpoints*"
    moments = [(in_build, 5), (in_save, 40), *[("seconds", 1 + 2 * share)] * 2 * timed]
    for number in range(kills):
        moment, most = moments[number % len(moments)]
        if moment == in_build:
            shutil.rmtree(cache, ignore_errors=True)
        result = fit("killed", moment, draw.uniform(0, most) if moment == "seconds" else draw.randrange(2, most))
        assert result.codes == [-signal.SIGKILL], result.err
        found["in a save"] += any(saves.glob(".*.partial")) and moment != in_build
        found["in a cache"] += any(cache.rglob(".*.partial"))
    found["step reached"] = load(folder / "killed")["global_step"]
    fit("killed").succeeded()
    for name in ("last", "best"):
        assert_same_weights(load(folder / "killed", name), load(folder / "whole", name))
    return found
