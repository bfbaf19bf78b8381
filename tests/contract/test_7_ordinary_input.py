import pytest

from tests.commands import assert_same_weights, load, run, snapshot
from tests.kits import on_each_datamodule

pytestmark = pytest.mark.slow


@on_each_datamodule
def test_data_as_people_save_it_gives_the_clean_result(kit, fit, tmp_path):
    messy = tmp_path / "mes données (2)"
    kit.write_data(messy, messy=True)
    fit(tmp_path / "clean").succeeded()
    fit(tmp_path / "résultat [1]", data_dir=messy).succeeded()
    assert_same_weights(load(tmp_path / "clean"), load(tmp_path / "résultat [1]"))
    scores = [run("test", "--ckpt_path", f"{name}/checkpoints/best.ckpt").out for name in ("clean", "résultat [1]")]
    assert scores[0] and scores[0] == scores[1]


def test_the_demo_shrinks_to_a_few_dozen_items(kit, tmp_path):
    kit.write_data(tmp_path / "few", items=24)
    flags = ["--data.data_dir", "few", "--trainer.max_steps", 2, "--trainer.default_root_dir", "run"]
    run("fit", "--config", f"{kit.name}/demo", *flags).succeeded()
    assert load(tmp_path / "run", "best")["callbacks"]["Scores"]["best"]["step"] == 2


@on_each_datamodule
def test_broken_data_is_refused_before_anything_is_written(kit, fit, tmp_path):
    kit.write_data(tmp_path / "data")
    words = kit.break_data(tmp_path / "data")
    fit(tmp_path / "run", data_dir=tmp_path / "data").refused(*words)
    assert not snapshot(tmp_path / "run")


@on_each_datamodule
def test_missing_training_data_is_refused(kit, fit, tmp_path):
    fit(tmp_path / "run", data_dir=tmp_path / "absent").refused(tmp_path / "absent")
    kit.write_data(tmp_path / "data")
    kit.remove_training_split(tmp_path / "data")
    fit(tmp_path / "run", data_dir=tmp_path / "data").refused(tmp_path / "data", "training")
