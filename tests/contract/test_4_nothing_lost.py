import json

import pytest
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import MixedPrecision

from lightning_models import TrainingDivergedError
from lightning_models.callbacks import trainer_arguments
from tests.commands import assert_same_weights, load, run, snapshot
from tests.faults import FAULT_FLAGS, Fault, fault

EVERY_STEP = [*FAULT_FLAGS, "--checkpoint.every_minutes", 0]


@pytest.mark.parametrize(
    ("kind", "words", "kept"),
    [
        ("disk", ["last.ckpt", "File too large"], 3),
        ("memory", ["Out of memory"], 3),
        ("nan-loss", ["loss is not finite at step 4", "step 3"], 3),
        ("nan-gradients", None, 3),
    ],
)
def test_a_failure_is_explained_and_leaves_the_previous_checkpoint(kit, fit, tmp_path, kind, words, kept):
    words = words or [kit.nan_gradient_words]
    fit(tmp_path / "run", *EVERY_STEP, **fault(kind, 4)).refused(*words)
    fit(tmp_path / "expected", steps=kept).succeeded()
    assert_same_weights(load(tmp_path / "run"), load(tmp_path / "expected"))
    fit(tmp_path / "run", *EVERY_STEP).succeeded()


def test_a_non_finite_loss_on_one_rank_stops_both(fit, tmp_path):
    fit(tmp_path, *EVERY_STEP, ranks=2, **fault("nan-loss", 3, rank=1)).refused("not finite")
    assert load(tmp_path)["global_step"] == 2


def test_a_long_series_of_skipped_fp16_updates_stops_the_run(kit, data, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", fault("nan-gradients", 12)["env"]["FAULT"])
    model, datamodule = kit.build(data)
    options = {"plugins": MixedPrecision("16-mixed", "cpu"), "callbacks": Fault(), "checkpoint": {"every_minutes": 0}}
    trainer = Trainer(
        **trainer_arguments(model, tmp_path, accelerator="cpu", max_steps=99, limit_val_batches=0, **options)
    )
    with pytest.raises(TrainingDivergedError, match="40 updates in a row"):
        trainer.fit(model, datamodule)
    assert load(tmp_path)["global_step"] == 11


def test_a_run_stopped_before_its_first_validation_is_usable(kit, fit, tmp_path):
    assert fit(tmp_path, *FAULT_FLAGS, **fault("SIGTERM", 2)).codes == [143]
    kit.write_inputs(tmp_path / "in", range(3))
    for name in ("last", "best"):
        checkpoint = tmp_path / "checkpoints" / f"{name}.ckpt"
        run("predict", "--ckpt_path", checkpoint, "--input", "in", "--output", name).succeeded()
        assert len(kit.read_outputs(tmp_path / name)) == 3


def test_a_run_folder_is_complete_and_repeating_the_command_changes_nothing(fit, tmp_path):
    fit(tmp_path, "--checkpoint.every_n_steps", 1, "--checkpoint.keep_last", 2).succeeded()
    before = snapshot(tmp_path)
    names = {path.name for path in before}
    assert {"config.yaml", "metrics.csv", "summary.json", "best.ckpt", "last.ckpt"} <= names
    assert sorted(name for name in names if name.startswith("step")) == ["step-00000005.ckpt", "step-00000006.ckpt"]
    assert any(tmp_path.glob("tensorboard/events*")) and any(tmp_path.glob("samples/*"))
    assert "speed/items_per_second" in (tmp_path / "metrics.csv").read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["best_step"] == 6
    fit(tmp_path).succeeded()
    assert snapshot(tmp_path) == before


def test_a_damaged_last_checkpoint_is_refused_and_the_way_on_works(fit, tmp_path):
    fit(tmp_path).succeeded()
    last = tmp_path / "checkpoints" / "last.ckpt"
    last.write_bytes(last.read_bytes()[:5000])
    before = snapshot(tmp_path)
    fit(tmp_path, steps=8).refused(last, "damaged", "best.ckpt")
    assert snapshot(tmp_path) == before
    last.unlink()
    assert "Resuming at step 6" in fit(tmp_path, steps=8).succeeded().err


def test_sigterm_ends_a_prediction_and_leaves_no_half_result(kit, best, tmp_path):
    kit.write_inputs(tmp_path / "in", range(3))
    result = run(
        "predict", "--ckpt_path", best, "--input", "in", "--output", "out", *FAULT_FLAGS, **fault("SIGTERM", 1)
    )
    assert result.codes == [143]
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
