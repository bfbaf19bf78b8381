"""Launchers, several nodes on loopback, and ranks that differ."""

import os
import re
import time
from datetime import timedelta

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_models.callbacks import trainer_arguments
from lightning_models.datamodules.transformer.preparation import TrainingText
from tests.commands import assert_same_weights, call, finish, free_port, load, run, start
from tests.faults import FAULT_FLAGS, never_again
from tests.kits import kit_for

pytestmark = pytest.mark.slow

KIT = kit_for("transformer")
PROGRAM = ["-m", "lightning_models"]
TWO_NODES = ["--trainer.accelerator=cpu", "--trainer.num_nodes=2", "--trainer.devices=1"]


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """The arguments of a short run."""
    data = tmp_path_factory.mktemp("nodes") / "data"
    KIT.write_data(data, items=60)
    return ["fit", *KIT.flags(data), "--trainer.max_steps=4", "--trainer.default_root_dir=run"]


@pytest.fixture(scope="module")
def expected(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    run(*fit, "--trainer.default_root_dir", folder, ranks=2).succeeded()
    return load(folder)


def test_two_torchrun_nodes(fit, expected):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [start(*torchrun, f"--node-rank={node}", *PROGRAM, *fit, *TWO_NODES) for node in range(2)]
    assert finish(*nodes).count("on 2 x cpu") == 1
    assert_same_weights(load("run"), expected)


def test_two_tasks_in_slurms_environment(fit, expected):
    job = {"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "train", "SLURM_JOB_ID": "7", "SLURM_LOCALID": "0"}
    job |= {"SLURM_NTASKS_PER_NODE": "1", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    finish(*(start(*PROGRAM, *fit, *TWO_NODES, SLURM_PROCID=node, SLURM_NODEID=node, **job) for node in "01"))
    assert_same_weights(load("run"), expected)


def test_under_lightnings_launcher_a_killed_rank_ends_the_job_and_the_command_resumes_it(fit, expected):
    flags = [*fit, *FAULT_FLAGS, "--checkpoint.every_n_steps=1"]
    job = start(*PROGRAM, *flags, "--trainer.accelerator=cpu", "--trainer.devices=2", FAULT="die 3 1")
    said = job.communicate(timeout=300)[1]
    assert job.returncode != 0 and "Traceback" not in said, said
    run(*flags, ranks=2, **never_again(2)).succeeded()
    assert_same_weights(load("run"), expected)


def _fit_forked(data_dir):
    torch.manual_seed(0)
    model, datamodule = KIT.build(data_dir)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_notebook", "max_steps": 2}
    Trainer(**trainer_arguments(model, "run", **options)).fit(model, datamodule)
    torch.testing.assert_close(model.state_dict(), load("run")["state_dict"], rtol=0, atol=0)
    assert len(KIT.infer(model, [1])) == 1


def test_forked_ranks_hand_back_a_model_whose_network_they_built(tmp_path):
    KIT.write_data(tmp_path / "data", items=40)
    call(_fit_forked, tmp_path / "data", env={"GLOO_SOCKET_IFNAME": "lo"}).succeeded()


def test_only_rank_0_writes_and_nodes_that_share_no_run_folder_stop_at_once(fit, expected, tmp_path):
    apart = [*fit, "--trainer.default_root_dir=node{rank}", "--data.cache_dir=cache{rank}", "--save_predictions=true"]
    run(*apart, "--trainer.max_steps=2", ranks=2).succeeded()
    assert not (tmp_path / "node1").exists()
    run(*apart, ranks=2).refused("step 2", "last.ckpt")
    (tmp_path / "node1/checkpoints").mkdir(parents=True)
    (tmp_path / "node1/checkpoints/last.ckpt").write_bytes((tmp_path / "node0/checkpoints/last.ckpt").read_bytes())
    run(*apart, ranks=2).succeeded()
    assert_same_weights(load("node0"), expected)


def test_nodes_with_missing_or_different_data_stop_at_once(fit, tmp_path):
    KIT.write_data(tmp_path / "data0", items=40)
    run(*fit, "--data.data_dir=data{rank}", ranks=2).refused("rank 1", "data1")
    KIT.write_data(tmp_path / "data1", items=61)
    run(*fit, "--data.data_dir=data{rank}", ranks=2).refused("ranks", "data")


def _fit_with_one_slow_rank(data_dir):
    encode, calls = TrainingText.encode, []

    def encode_slowly(self, vocabulary):
        time.sleep(5 * (os.environ["LOCAL_RANK"] == "1"))
        return encode(self, vocabulary)

    class CountReductions(Callback):
        def on_train_start(self, trainer, pl_module):
            def hook(state, bucket):
                calls.append(trainer.fit_loop.batch_idx)
                return allreduce_hook(state, bucket)

            trainer.model.register_comm_hook(None, hook)

    TrainingText.encode = encode_slowly
    model, datamodule = KIT.build(data_dir)
    datamodule.max_tokens = 30
    options = {"accelerator": "cpu", "devices": 2, "max_steps": 2, "accumulate_grad_batches": 3}
    strategy = DDPStrategy(timeout=timedelta(seconds=3))
    Trainer(**trainer_arguments(model, "run", strategy=strategy, callbacks=CountReductions(), **options)).fit(
        model, datamodule
    )
    assert calls == [2, 5]


def test_preparation_may_outlast_the_timeout_and_gradients_are_reduced_once_an_update(tmp_path):
    KIT.write_data(tmp_path / "data", items=100)
    call(_fit_with_one_slow_rank, tmp_path / "data", ranks=2).succeeded()


def test_a_total_batch_other_than_the_originals_gets_a_warning(fit):
    flags = [*fit, "--original_batch=256", "--trainer.max_steps=1", "--trainer.limit_val_batches=0"]
    assert "Warning" not in run(*flags, "--trainer.default_root_dir=two", ranks=2).succeeded().err
    assert re.search("Warning.*256.*128", run(*flags).succeeded().err)
