"""How a rank's process ends. These start whole interpreters, since forked processes skip Python's shutdown."""

import sys

import pytest

from tests.commands import finish, free_port, start
from tests.kits import kit_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Threads are listed through /proc.")]

# The handler that is registered first runs last.
_COUNT_THREADS = """
import atexit, os, pathlib, subprocess, sys, time

def has_gloo_threads():
    return subprocess.run(f"grep -qs gloo /proc/{os.getpid()}/task/*/comm", shell=True).returncode == 0

@atexit.register
def report():
    deadline = time.monotonic() + 10  # A thread that was joined is listed for a moment longer.
    while has_gloo_threads() and time.monotonic() < deadline:
        time.sleep(0.05)
    sys.stderr.write(f"Gloo has threads: {has_gloo_threads()}\\n")
"""
_COMMAND = """
from lightning_models.cli import main
main()
"""
_STOCK_TRAINER = """
from pytorch_lightning import Trainer
from tests.kits import kit_for
model, datamodule = kit_for("waveglow").build(pathlib.Path("data"))
trainer = Trainer(accelerator="cpu", devices=2, max_steps=1, limit_val_batches=0, logger=False)
trainer.fit(model, datamodule)
"""
_OWN_GROUP = """
import torch.distributed as dist
from lightning_models.core.distributed import from_all_ranks
dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
atexit.register(dist.destroy_process_group)
assert from_all_ranks(dist.get_rank()) == [0, 1]
"""
_OTHER_BACKEND = """
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg
atexit.register(lambda: sys.stderr.write(f"Still open: {dist.is_initialized()}\\n"))
from lightning_models.core.distributed import from_all_ranks
rank = int(os.environ["LOCAL_RANK"])
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0)
dist.init_process_group("fake", rank=rank, world_size=2, store=store)
assert from_all_ranks(rank) == [0, 1]
"""


def _end_without_gloo_threads(program, *args):
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    program = f"{_COUNT_THREADS}{program}assert has_gloo_threads()"
    said = finish(*(start("-c", program, *args, LOCAL_RANK=rank, **cluster) for rank in "01"))
    assert said.count("Gloo has threads: False") == 2 and "Traceback" not in said, said
    return said


@pytest.mark.parametrize("program", [_COMMAND, _STOCK_TRAINER], ids=["command", "stock trainer"])
def test_no_gloo_thread_is_left_to_abort_a_rank_that_has_trained(program, tmp_path):
    (kit := kit_for("waveglow")).write_data(tmp_path / "data")
    limits = "--trainer.max_steps=1", "--trainer.limit_val_batches=0", "--trainer.default_root_dir=run"
    ranks = "--trainer.accelerator=cpu", "--trainer.devices=2"
    _end_without_gloo_threads(program, "fit", *kit.flags(tmp_path / "data"), *limits, *ranks)


def test_a_program_may_close_its_own_group_at_exit():
    _end_without_gloo_threads(_OWN_GROUP)


def test_a_devices_group_is_left_to_its_owner():
    assert _end_without_gloo_threads(_OTHER_BACKEND).count("Still open: True") == 2


_OPEN_LOADER = """
import multiprocessing, os
from lightning_models.datamodules.loader import BatchDataset, ResumableLoader
from lightning_models.datamodules.shuffled import ShuffledBatches

batches = ShuffledBatches(9, 1)
batches.load = slice  # A worker could not import a function from this script.
multiprocessing.set_start_method("forkserver")
loader = ResumableLoader.of(BatchDataset(batches), training=True, num_workers=1)
next(iter(loader))
"""


@pytest.mark.parametrize("ending", ["", "os._exit(0)"], ids=["by itself", "abruptly"])
def test_a_script_that_leaves_its_loader_open_ends_with_its_workers_under_forkserver(ending):
    finish(start("-c", _OPEN_LOADER + ending))  # This waits for all who share the script's standard error.
