import json
import shutil

import pytest

from lightning_models.core import catalog
from tests.commands import assert_same_weights, load, run
from tests.kits import on_each_datamodule


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kit", "command"), [*((name, "test") for name in catalog.model_names()), ("rawnet2", "validate")], indirect=["kit"]
)
def test_one_and_two_ranks_report_the_same_scores(best, tmp_path, command):
    for ranks in (1, 2):
        run(command, "--ckpt_path", best, "--trainer.default_root_dir", f"on {ranks}", ranks=ranks).succeeded()
    one, two = (json.loads((tmp_path / f"on {ranks}" / f"{command}.json").read_text()) for ranks in (1, 2))
    assert one and one == two


def test_an_item_gets_the_same_result_in_any_batch(kit, best):
    model = catalog.model_class(kit.name).load_from_checkpoint(best)
    together = kit.infer(model, range(12))
    assert together[0] != together[1]
    assert together == [kit.infer(model, [number])[0] for number in range(12)]


@pytest.mark.slow
def test_two_ranks_predictions_come_in_input_order(kit, best, tmp_path):
    numbers = [5, 0, 3, 3, 9, 1, 7]
    kit.write_inputs(tmp_path / "in", numbers)
    run("predict", "--ckpt_path", best, "--input", "in", "--output", "out", ranks=2).succeeded()
    expected = kit.infer(catalog.model_class(kit.name).load_from_checkpoint(best), numbers)
    assert kit.read_outputs(tmp_path / "out") == expected


@pytest.mark.slow
@on_each_datamodule
def test_the_test_split_does_not_steer_training(kit, fit, data, tmp_path):
    kit.write_data(tmp_path / "other", flavour=1)
    mixed = shutil.copytree(data, tmp_path / "mixed")
    assert (replacements := list((tmp_path / "other").glob("test*")))
    for path in replacements:
        shutil.rmtree(mixed / path.name, ignore_errors=True)
        shutil.move(path, mixed / path.name)
    for name, data_dir in (("a", data), ("b", mixed)):
        fit(tmp_path / name, "--trainer.val_check_interval", 2, data_dir=data_dir).succeeded()
    assert_same_weights(load(tmp_path / "a", "best"), load(tmp_path / "b", "best"))


@pytest.mark.slow
def test_the_best_checkpoint_scores_what_the_run_reported(fit, tmp_path):
    fit(tmp_path, "--trainer.val_check_interval", 3, "--averaging.mode", "mean", steps=12).succeeded()
    flags = ["--trainer.limit_val_batches", 1, "--trainer.default_root_dir", tmp_path]
    run("validate", "--ckpt_path", tmp_path / "checkpoints/best.ckpt", *flags).succeeded()
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert json.loads((tmp_path / "validate.json").read_text()) == summary["best_scores"]
    assert load(tmp_path, "best")["global_step"] == summary["best_step"]
