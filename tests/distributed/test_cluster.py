"""What a scheduler, a lost node and a device that runs behind the host do to a run."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins import MixedPrecision

from lightning_models.callbacks import trainer_arguments
from lightning_models.callbacks.logs import throughput
from lightning_models.cli import main
from lightning_models.core.distributed import all_ranks_together, from_all_ranks, host_group
from lightning_models.errors import RankLostError
from tests.commands import assert_same_weights, call, load, run
from tests.faults import FAULT_FLAGS, Fault, fault
from tests.kits import kit_for

KIT = kit_for("waveglow")
JOB = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "train", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}
JOB |= {"SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    KIT.write_data(folder := tmp_path_factory.mktemp("cluster") / "data")
    return folder


@pytest.fixture
def fit(data):
    limits = "--trainer.max_steps=4", "--trainer.limit_val_batches=0", "--trainer.default_root_dir=run"
    return ["fit", *KIT.flags(data), *limits, *FAULT_FLAGS]


@pytest.fixture
def scontrol(tmp_path):
    """The environment in which a stand-in notes its arguments and the checkpoints that exist by then."""
    (program := tmp_path / "bin/scontrol").parent.mkdir()
    program.write_text("#!/bin/sh\necho \"$@\" $(find . -name '*.ckpt' | sort) >> requeued\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGHUP"])
def test_outside_slurm_these_signals_save_as_sigterm_does(fit, name, scontrol):
    result = run(*fit, "--data.num_workers=1", env=fault(name, 2)["env"] | scontrol)
    assert result.codes == [128 + getattr(signal, name)] and "Traceback" not in result.err, result.err
    assert load("run")["global_step"] == 2 and not Path("requeued").exists()


def _as_task(args):
    os.environ |= {"SLURM_PROCID": os.environ["LOCAL_RANK"], "SLURM_LOCALID": os.environ["LOCAL_RANK"]}
    main([*map(str, args), "--trainer.accelerator=cpu", "--trainer.devices=2"])


@pytest.mark.slow
def test_slurms_warning_to_one_rank_saves_between_updates_and_requeues_once(fit, scontrol):
    job = (
        JOB
        | scontrol
        | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "3"}
    )
    flags = [*fit, "--trainer.accumulate_grad_batches=2"]
    result = call(_as_task, flags, ranks=2, env=job | fault("SIGUSR1", 3, rank=1)["env"])
    assert result.codes == [138, 138] and "5_3" in result.err, result.err
    assert Path("requeued").read_text() == "requeue 5_3 ./run/checkpoints/best.ckpt ./run/checkpoints/last.ckpt\n"
    call(_as_task, flags, ranks=2, env=job).succeeded()
    run(*flags, "--trainer.default_root_dir=whole", ranks=2).succeeded()
    assert_same_weights(load("run"), load("whole"))


@pytest.mark.slow
def test_a_requeue_that_fails_says_so_and_the_run_is_saved(fit):
    result = run(*fit, env=JOB | fault("SIGUSR1", 2)["env"] | {"PATH": "/usr/bin:/bin"})
    assert "scontrol" in result.err and load("run")["global_step"] == 2


def _stock_script(data, folder):
    torch.manual_seed(0)
    model, datamodule = KIT.build(data)
    options = {"accelerator": "cpu", "max_steps": 4, "limit_val_batches": 0, "logger": False}
    trainer = Trainer(**options, default_root_dir=folder, callbacks=Fault())
    trainer.fit(model, datamodule)
    trainer.save_checkpoint(f"{folder}/checkpoints/end.ckpt")


@pytest.mark.slow
def test_a_stock_trainers_script_goes_on_by_itself_after_a_requeue(data, scontrol):
    job = JOB | scontrol | fault("SIGUSR1", 2)["env"]
    assert call(_stock_script, data, "run", env=job).codes == [138]
    call(_stock_script, data, "run", env=job).succeeded()  # From the start, it would meet the signal again.
    call(_stock_script, data, "whole").succeeded()
    assert_same_weights(load("run", "end"), load("whole", "end"))


def _under_nohup(args):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    main([*map(str, args), "--trainer.accelerator=cpu"])


@pytest.mark.slow
def test_under_nohup_a_closed_terminal_does_not_stop_the_run(fit):
    call(_under_nohup, fit, **fault("SIGHUP", 2)).succeeded()
    assert load("run")["global_step"] == 4


@pytest.mark.slow
def test_nodes_with_disks_of_their_own_agree_on_a_best_score_that_is_not_beaten(fit):
    apart = [*fit, "--trainer.default_root_dir=node{rank}", "--trainer.limit_val_batches=1"]
    run(*apart, "--trainer.max_steps=2", ranks=2).succeeded()
    checkpoint = load("node0")
    (state,) = (state for state in checkpoint["callbacks"].values() if "best_model_score" in state)
    state["best_model_score"] = torch.tensor(-1e9)
    for node in ("node0", "node1"):
        Path(node, "checkpoints").mkdir(parents=True, exist_ok=True)
        torch.save(checkpoint, f"{node}/checkpoints/last.ckpt")
    run(*apart, ranks=2).succeeded()
    assert (load("node0")["global_step"], load("node0", "best")["global_step"]) == (4, 2)


def _join(seconds):
    rank = int(os.environ["LOCAL_RANK"])
    Path(f"ready{rank}").touch()
    while not Path(f"ready{1 - rank}").exists():
        time.sleep(0.05)
    dist.init_process_group("gloo", rank=rank, world_size=2, timeout=timedelta(seconds=seconds))
    return rank


def _meet_a_frozen_rank(is_preparing):
    rank = _join(3)
    other = from_all_ranks(os.getpid())[1]
    with all_ranks_together():
        pass
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)  # Its connections stay open, as those of a node without power do.
    try:
        with pytest.raises(RankLostError, match="timeout"), all_ranks_together() if is_preparing else torch.no_grad():
            is_preparing or from_all_ranks(0)
    finally:
        os.kill(other, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("is_preparing", [False, True])
def test_a_node_that_stops_answering_ends_the_wait_at_the_strategys_timeout(is_preparing):
    result = call(_meet_a_frozen_rank, is_preparing, ranks=2)
    assert result.codes == [0, -signal.SIGKILL], result.err


def _fail_on_one_rank():
    rank = _join(200)
    with pytest.raises(ZeroDivisionError if rank else RankLostError), all_ranks_together():
        print(1 / (1 - rank))
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    with pytest.raises(RankLostError, match="GLOO_SOCKET_IFNAME"):
        host_group()


@pytest.mark.slow
def test_a_crash_while_preparing_and_a_wrong_interface_are_explained():
    call(_fail_on_one_rank, ranks=2).succeeded()


@pytest.mark.slow
@pytest.mark.parametrize("late", [["--trainer.log_every_n_steps=5"], ["--checkpoint.every_n_steps=5"], []])
def test_on_a_device_a_bad_loss_is_found_late_and_never_saved(fit, late):
    run(*fit, "--trainer.max_steps=1", device="simulated").succeeded()
    flags = [*fit, "--trainer.max_steps=7", "--trainer.log_every_n_steps=50", *late]
    run(*flags, device="simulated", **fault("nan-loss", 3)).refused("step 3", "step 1")
    assert load("run")["global_step"] == 1


@pytest.mark.parametrize("name", ["waveglow", "biggan"])
def test_in_fp16_fused_adam_skips_overflows_unasked_and_clips_like_the_plain_one(name, tmp_path, monkeypatch):
    (kit := kit_for(name)).write_data(tmp_path / "data")

    def weights():
        torch.manual_seed(0)
        model, datamodule = kit.build(tmp_path / "data", optimizer={"name": "adam", "lr": 1e-3, "eps": 1e-2})
        clipping = {"gradient_clip_val": 0.5} if model.automatic_optimization else {}
        model.gradient_clip_val = 0.5
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-6)
        options = {"accelerator": "cpu", "max_steps": 6, "limit_val_batches": 0, "logger": False, **clipping}
        trainer = Trainer(**options, plugins=MixedPrecision("16-mixed", "cpu", scaler), enable_checkpointing=False)
        trainer.fit(model, datamodule)
        assert 0 < max(state["step"] for state in trainer.optimizers[0].state.values()) < 6
        return model.state_dict()

    with monkeypatch.context() as patch:
        patch.setattr("lightning_models.kernels.has_fused_optimizers", lambda device: False)
        expected = weights()
    monkeypatch.delattr(torch.amp.GradScaler, "_maybe_opt_step")  # Where the host would read the flag.
    torch.testing.assert_close(weights(), expected, rtol=0, atol=2e-4)


def test_a_long_wait_for_data_is_said_once_with_its_cure(data, messages, monkeypatch):
    class SlowDisk(Callback):
        def on_train_batch_start(self, trainer, *_):
            trainer.train_dataloader.seconds_waited += 100

    monkeypatch.setattr(throughput, "_JUDGED_SECONDS", 0)
    monkeypatch.setattr(throughput, "runs_behind_host", lambda device: True)
    model, datamodule = KIT.build(data)
    options = {"accelerator": "cpu", "max_steps": 3, "log_every_n_steps": 1, "limit_val_batches": 0}
    Trainer(**trainer_arguments(model, "run", callbacks=SlowDisk(), **options)).fit(model, datamodule)
    assert sum("--data.num_workers" in message for message in messages) == 1
