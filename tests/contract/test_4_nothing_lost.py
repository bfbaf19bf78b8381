import ctypes
import errno
import json
import os
import shlex
import shutil

import pytest
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import MixedPrecision

from lightning_models import TrainingDivergedError
from lightning_models.callbacks import trainer_arguments
from lightning_models.cli import main
from tests.commands import assert_same_weights, call, load, run, snapshot
from tests.faults import FAULT_FLAGS, Fault, fault, never_again
from tests.kills import kill_repeatedly
from tests.kits import on, on_each_datamodule, slow

EVERY_STEP = [*FAULT_FLAGS, "--checkpoint.every_minutes", 0]


_BAD_LOSS, _BAD_GRADIENTS = ("nan-loss", ["loss", "step 4", "step 3"]), ("nan-gradients", ["finite", "step 4"])


@pytest.mark.parametrize(
    ("kit", "kind", "words"),
    [
        ("toy", "disk", ["last.ckpt", os.strerror(errno.EFBIG)]),
        ("toy", "memory", ["memory"]),
        ("toy", *_BAD_LOSS),
        ("toy", *_BAD_GRADIENTS),
        slow("transformer", *_BAD_LOSS),
        slow("transformer", *_BAD_GRADIENTS),
        slow("biggan", *_BAD_LOSS),
        slow("biggan", *_BAD_GRADIENTS),
    ],
    indirect=["kit"],
)
def test_a_failure_is_explained_and_leaves_the_previous_checkpoint(fit, finished, tmp_path, kind, words):
    fit(tmp_path / "run", *EVERY_STEP, **fault(kind, 4)).refused(*words)
    assert_same_weights(load(tmp_path / "run"), load(finished(steps=3)))
    fit(tmp_path / "run", *EVERY_STEP).succeeded()


@on("toy", slow("biggan"))
def test_a_non_finite_loss_on_one_rank_stops_both(fit, tmp_path):
    fit(tmp_path, *EVERY_STEP, ranks=2, **fault("nan-loss", 3, rank=1)).refused("step 3")
    assert load(tmp_path)["global_step"] == 2


@on("postnet", "biggan")
def test_a_long_series_of_skipped_fp16_updates_stops_the_run(kit, data, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", fault("nan-gradients", 12)["env"]["FAULT"])
    model, datamodule = kit.build(data)
    options = {"plugins": MixedPrecision("16-mixed", "cpu"), "callbacks": Fault(), "checkpoint": {"every_minutes": 0}}
    trainer = Trainer(
        **trainer_arguments(model, tmp_path, accelerator="cpu", max_steps=99, limit_val_batches=0, **options)
    )
    with pytest.raises(TrainingDivergedError, match=r"40.*fp16"):
        trainer.fit(model, datamodule)
    assert load(tmp_path)["global_step"] == 11


@pytest.mark.slow
@on("rawnet2", "biggan")
def test_a_run_stopped_before_its_first_validation_is_usable(kit, fit, tmp_path):
    assert fit(tmp_path, *FAULT_FLAGS, **fault("SIGTERM", 2)).codes == [143]
    kit.write_inputs(tmp_path / "in", range(3))
    for name in ("last", "best"):
        checkpoint = tmp_path / "checkpoints" / f"{name}.ckpt"
        run("predict", "--ckpt_path", checkpoint, "--input", "in", "--output", name).succeeded()
        assert len(kit.read_outputs(tmp_path / name)) == 3


@pytest.mark.slow
def test_a_run_folder_is_complete_and_repeating_the_command_changes_nothing(fit, tmp_path):
    shown = "--model.previews", 1
    fit(tmp_path, "--checkpoint.every_n_steps", 1, "--checkpoint.keep_last", 2, *shown).succeeded()
    before = snapshot(tmp_path)
    names = {path.name for path in before}
    assert {"config.yaml", "metrics.csv", "summary.json", "best.ckpt", "last.ckpt"} <= names
    assert sorted(name for name in names if name.startswith("step")) == ["step-00000005.ckpt", "step-00000006.ckpt"]
    assert any(tmp_path.glob("tensorboard/events*")) and any(tmp_path.glob("samples/*"))
    assert "speed/items_per_second" in (tmp_path / "metrics.csv").read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["best_step"] == 6
    fit(tmp_path, *shown).succeeded()
    assert snapshot(tmp_path) == before


@on("toy")
def test_a_damaged_last_checkpoint_is_refused_and_the_way_on_works(fit, tmp_path):
    fit(tmp_path, "--checkpoint.every_n_steps", 2, *FAULT_FLAGS).succeeded()
    saves = tmp_path / "checkpoints"
    for path in (saves / "best.ckpt", saves / "step-00000006.ckpt", saves / "last.ckpt"):
        path.write_bytes(path.read_bytes()[:5000])
    (saves / "step-00000002.ckpt").touch()  # As copying the folder may do.
    before = snapshot(tmp_path)
    said = (
        fit(tmp_path, *FAULT_FLAGS, steps=8).refused(saves / "last.ckpt", "damaged", saves / "step-00000004.ckpt").err
    )
    assert snapshot(tmp_path) == before
    move, again = map(shlex.split, said.splitlines()[-1].split(" && "))
    shutil.move(*move[1:])
    run(*again[1:], **never_again(4)).succeeded()
    assert load(tmp_path)["global_step"] == 8


@pytest.mark.slow
@on("transformer")
def test_kills_during_saves_and_cache_building_change_nothing(kit, tmp_path):
    found = kill_repeatedly(kit, tmp_path, kills=6, steps=40, timed=False)
    assert found["step reached"] > 0 and found["in a cache"] >= 3


@on("postnet")
def test_a_dying_worker_is_explained_and_the_run_goes_on_exactly(fit, finished, tmp_path):
    fit(tmp_path / "run", *EVERY_STEP, "--data.num_workers", 1, **fault("worker", 2)).refused("worker")
    fit(tmp_path / "run", *EVERY_STEP, "--data.num_workers", 1).succeeded()
    assert_same_weights(load(tmp_path / "run"), load(finished()))


@on("toy")
def test_a_second_run_in_the_folder_is_refused_and_the_first_goes_on(fit, finished, tmp_path):
    assert "Error: " in fit(tmp_path / "run", *EVERY_STEP, **fault("rival", 3)).succeeded().err
    assert_same_weights(load(tmp_path / "run"), load(finished()))


@pytest.mark.slow
@on("transformer", "rawnet2")
def test_data_that_changed_since_the_stop_is_refused(kit, fit, tmp_path):
    kit.write_data(tmp_path / "data")
    fit(tmp_path / "run", data_dir=tmp_path / "data", steps=2).succeeded()
    shutil.rmtree(tmp_path / "data")
    kit.write_data(tmp_path / "data", flavour=1)
    before = snapshot(tmp_path / "run")
    fit(tmp_path / "run", data_dir=tmp_path / "data").refused("init_from")
    assert snapshot(tmp_path / "run") == before
    result = fit(tmp_path / "run", "--allow_new_data", data_dir=tmp_path / "data")
    if kit.name == "rawnet2":  # The new data has speakers whom the network has no rows for.
        result.refused("init_from")
    else:
        assert result.succeeded() and load(tmp_path / "run")["global_step"] == 6


def _without_roots_powers(data, args):
    if os.getuid() == 0:  # Version 3 of the kernel's interface, and no capability.
        assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
    with pytest.raises(PermissionError):
        (data / "probe").touch()
    main(args)


@pytest.mark.slow
@on_each_datamodule
def test_a_read_only_data_folder_serves(kit, tmp_path):
    kit.write_data(data := tmp_path / "data")
    for path in (data, *data.rglob("*")):
        path.chmod(0o555)
    limits = "--trainer.max_steps=2", "--trainer.limit_val_batches=1", "--trainer.accelerator=cpu"
    args = ["fit", *kit.flags(str(data)), *limits, "--data.cache_dir=cache", "--trainer.default_root_dir=run"]
    call(_without_roots_powers, data, args).succeeded()
    assert load(tmp_path / "run")["global_step"] == 2


@pytest.mark.slow
@on("transformer", "postnet")
def test_sigterm_ends_a_prediction_and_leaves_no_half_result(kit, best, tmp_path):
    kit.write_inputs(tmp_path / "in", range(3))
    result = run(
        "predict", "--ckpt_path", best, "--input", "in", "--output", "out", *FAULT_FLAGS, **fault("SIGTERM", 1)
    )
    assert result.codes == [143]
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
