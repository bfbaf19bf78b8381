"""Where we know that a result would be wrong, we get it right or refuse."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from pytorch_lightning import Trainer

from lightning_models import load_recipe
from lightning_models.callbacks import trainer_arguments
from lightning_models.core import catalog
from lightning_models.core.modes import inference
from lightning_models.core.settings import plain
from tests.commands import load, run, snapshot
from tests.faults import FAULT_FLAGS, fault
from tests.kits import merged, on, on_each_datamodule


@pytest.mark.parametrize("training", [True, False])
def test_threads_get_the_results_of_one_and_change_nothing(kit, best, training):
    model = catalog.model_class(kit.name).load_from_checkpoint(best).train(training)
    modes, weights = [part.training for part in model.modules()], load(best.parents[1], "best")["state_dict"]
    jobs = [[number, number + 1] for number in range(11)]
    expected = [kit.infer(model, job) for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda job: kit.infer(model, job), jobs)) == expected
    assert [part.training for part in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_thread_that_ends_first_leaves_the_other_in_eval_mode(kit, best):
    model, entered, leave = (
        catalog.model_class(kit.name).load_from_checkpoint(best),
        threading.Event(),
        threading.Event(),
    )

    def infer():
        with inference(model):
            entered.set()
            leave.wait()

    (first := threading.Thread(target=infer)).start()
    assert entered.wait(60)
    with inference(model):
        leave.set()
        first.join()
        assert not any(part.training for part in model.modules())
    assert model.training


def test_settings_from_hydra_make_the_same_model_and_a_checkpoint_that_opens(kit, data):
    kind, data_kind = catalog.model_class(kit.name), catalog.datamodule_class(kit.name)
    for recipe in (load_recipe(name) for name in catalog.recipe_names() if name.startswith(f"{kit.name}/")):
        assert plain(OmegaConf.create(recipe)) == recipe
    recipe = merged(load_recipe(f"{kit.name}/demo"), kit.tiny)
    recipe = merged(
        recipe, {"model": {"freeze": [], "optimizer": {"betas": [0.8, 0.9]}}, "data": {"data_dir": str(data)}}
    )
    for folder, settings in (("plain", recipe), ("hydra", OmegaConf.create(recipe))):
        torch.manual_seed(0)
        model, datamodule = kind(**settings["model"]), data_kind(**settings["data"])
        arguments = trainer_arguments(model, folder, accelerator="cpu", max_steps=2, limit_val_batches=0)
        Trainer(**arguments).fit(model, datamodule)
    for part in ("hyper_parameters", "datamodule_hyper_parameters"):
        assert load("hydra")[part] == load("plain")[part]
    loaded = [kind.load_from_checkpoint(f"{folder}/checkpoints/best.ckpt") for folder in ("plain", "hydra")]
    assert kit.infer(loaded[0], [1]) == kit.infer(loaded[1], [1])


@pytest.mark.slow
@on_each_datamodule
def test_moved_data_goes_on_and_other_data_is_refused(kit, fit, data):
    fit("run", steps=2).succeeded()
    fit("run", steps=3, data_dir=shutil.copytree(data, "moved", copy_function=shutil.copy)).succeeded()
    assert sorted(before := snapshot("run/checkpoints")) == [
        Path(f"run/checkpoints/{x}.ckpt") for x in ("best", "last")
    ]
    kit.write_data(other := Path("other"), flavour=1)
    fit("run", steps=3, data_dir=other).refused("--model.init_from", f"{kit.name}/finetune", "--allow_new_data")
    assert snapshot("run/checkpoints") == before


@pytest.mark.slow
@on_each_datamodule
def test_another_validation_set_is_scored_afresh(kit, fit, data):
    fit("run", steps=2, data_dir=(own := shutil.copytree(data, Path("own")))).succeeded()
    kit.write_data(other := Path("other"), flavour=1)
    for path in other.glob("val*"):
        (shutil.rmtree if (old := own / path.name).is_dir() else lambda file: file.unlink(missing_ok=True))(old)
        path.rename(old)
    fit("run", steps=2, data_dir=own).succeeded()
    old, new = (load("run", name)["callbacks"]["Scores"]["best"] for name in ("best.1", "best"))
    assert old["step"] == new["step"] and old["scores"] != new["scores"]


@pytest.mark.slow
@on_each_datamodule
def test_predict_replaces_an_output_only_on_request(kit, best):
    kit.write_inputs(Path("one"), [1, 2])
    kit.write_inputs(Path("two"), [3, 4])
    predict = "predict", "--ckpt_path", best, "--output=out", "--input"
    run(*predict, "one").succeeded()
    before = snapshot(".")
    for given in ("one", "two"):
        run(*predict, given).refused("out", "--overwrite")
    assert snapshot(".") == before
    run(*predict, "two", "--overwrite").succeeded()
    assert kit.read_outputs(Path("out")) == kit.infer(catalog.model_class(kit.name).load_from_checkpoint(best), [3, 4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kit", "stop", "ranks"),
    [("transformer", "SIGKILL", 2), ("postnet", "SIGKILL", 1), ("rawnet2", "SIGTERM", 1), ("biggan", "SIGTERM", 2)],
    indirect=["kit"],
)
def test_a_stopped_predict_goes_on_where_it_was(kit, best, stop, ranks):
    kit.write_inputs(Path("in"), [number % 10 for number in range(2 * kit.inputs_a_batch + 1)])
    predict = "predict", "--ckpt_path", best, *FAULT_FLAGS, "--input=in", "--output"
    run(*predict, "whole").succeeded()
    assert all(run(*predict, "parts", **fault(stop, 2)).codes)
    assert not Path("parts").is_file()
    said = run(*predict, "parts", ranks=ranks).succeeded().err
    assert 0 < int(re.search(r"([\d,]+) results", said)[1].replace(",", "")) <= kit.inputs_a_batch  # Those taken up.
    assert kit.read_outputs(Path("parts")) == kit.read_outputs(Path("whole"))
    assert not [*Path().rglob("*.partial*"), *Path().rglob("*.lock")]


@pytest.mark.slow
@on("transformer", "postnet")
def test_the_results_of_a_stopped_predict_serve_no_other_command(kit, best):
    kit.write_inputs(Path("in"), [number % 10 for number in range(2 * kit.inputs_a_batch + 1)])
    kit.write_inputs(Path("other"), [5, 3])
    predict = "predict", "--ckpt_path", best, *FAULT_FLAGS, "--output=out", "--input"
    assert all(run(*predict, "in", **fault("SIGTERM", 2)).codes)
    run(*predict, "other").refused("--overwrite")
    run(*predict, "other", "--overwrite").succeeded()
    assert kit.read_outputs(Path("out")) == kit.infer(catalog.model_class(kit.name).load_from_checkpoint(best), [5, 3])


@pytest.mark.slow
@on_each_datamodule
def test_a_tilde_is_the_home_folder_which_need_not_take_a_cache(kit, best, tmp_path):
    (home := tmp_path / "home").mkdir()
    kit.write_inputs(home / "in", [1])
    shutil.copy(best, home / "model.ckpt")
    (home / "own.yaml").write_text("ckpt_path: ~/model.ckpt")
    (home / ".cache").touch()  # Not even root can make a folder there.
    env = {"HOME": str(home), "LIGHTNING_MODELS_CACHE": "", "XDG_CACHE_HOME": ""}
    run("predict", "--config=~/own.yaml", "--input=~/in", "--output=~/out", env=env).succeeded()
    assert len(kit.read_outputs(home / "out")) == 1 and list(tmp_path.iterdir()) == [home]
