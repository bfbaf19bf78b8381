"""What a release has promised. `format_N/` holds run folders as they were first written: never write them again."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_models import RawNet2, Transformer, load_recipe
from lightning_models.core import catalog
from lightning_models.rawnet2 import Enrolments
from tests.commands import load, run
from tests.kits import slow
from tests.kits.sound import hum

MODELS = ["transformer", "waveglow", "postnet", "rawnet2", "biggan"]
FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = FORMAT_1.with_name("format_2")


@pytest.fixture(params=sorted(FORMAT_1.parent.glob("format_*")), ids=lambda path: path.name)
def frozen(request):
    return request.param


before_format_3 = pytest.mark.parametrize("frozen", [FORMAT_1, FORMAT_2], ids=lambda path: path.name)


def outputs(model):
    """A few numbers that depend on all that a checkpoint holds."""
    if model.name == "transformer":
        (best,) = model.generate(model.vocabulary.encode(["nine hundred twelve"], "source"))[0]
        return [*best.tokens, *best.positional_scores]
    if model.name == "rawnet2":
        return [*model.embed(hum(1, 3000)).tolist(), model.threshold]
    if model.name == "biggan":
        return model.sample(["3", "8"], seed=1).flatten()[::101].tolist()
    return model.vocode(model.mel(hum(1, 3000)))[::41].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_its_recorded_outputs(frozen, name):
    expected = json.loads((frozen / name / "outputs.json").read_text())
    for path in [frozen / name / "checkpoints" / "last.ckpt", *(frozen / name).glob("*model.safetensors")]:
        found = outputs(catalog.model_class(name).load_from_checkpoint(path))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", [slow(name) if name == "rawnet2" else name for name in MODELS])
def test_a_run_folder_goes_on(frozen, name, tmp_path):
    folder = shutil.copytree(frozen / name, tmp_path / "run")
    said = run("fit", "--config", folder / "config.yaml", "--trainer.max_steps", 7).succeeded().err
    assert re.findall(r"([\w.]+): \S+ -> ", said) == ["trainer.max_steps"]  # No other setting has changed.
    old, new = (list(csv.DictReader((one / "metrics.csv").read_text().splitlines())) for one in (frozen / name, folder))
    assert all(row.items() <= kept.items() for row, kept in zip(old, new[: len(old)], strict=True))
    steps = [state["step"] for state in load(folder)["optimizer_states"][0]["state"].values() if "step" in state]
    assert set(map(int, steps)) == {7}


def test_enrolments_open(frozen):
    model = RawNet2.load_from_checkpoint(frozen / "rawnet2" / "checkpoints" / "last.ckpt")
    known = Enrolments.load(frozen / "rawnet2" / "enrolments.safetensors", model)
    # Format 3's threshold is set for noisy strangers, so after six steps it accepts nobody.
    settings = {} if frozen in (FORMAT_1, FORMAT_2) else {"threshold": 0}
    assert known.identify(hum(2, 3000), **settings).name == "second"


@pytest.mark.slow
@before_format_3
def test_an_earlier_run_keeps_its_own_settings_under_a_shipped_recipe(frozen):
    shutil.copytree(frozen / "rawnet2", "run")
    for steps in (7, 8):
        flags = "--trainer.default_root_dir=run", f"--trainer.max_steps={steps}"
        run("fit", "--config=rawnet2/small", *flags).succeeded()
        assert load("run")["global_step"] == steps
    assert load(frozen / "rawnet2")["hyper_parameters"].items() <= load("run")["hyper_parameters"].items()
    assert not load("run")["hyper_parameters"]["trim_silence"]


@before_format_3
@pytest.mark.parametrize(
    ("recipe", "setting"), [("transformer/demo", "beam_margin"), ("biggan/photos_small", "vision_aid")]
)
def test_an_earlier_run_does_not_take_a_newer_setting_from_its_recipe(frozen, recipe, setting):
    shutil.copytree(frozen / recipe.split("/")[0], "run")
    run("fit", "--config", recipe, "--trainer.default_root_dir=run", "--trainer.max_steps=7").succeeded()
    assert not load("run")["hyper_parameters"][setting]


@pytest.mark.slow
@before_format_3
def test_a_run_that_monitored_rawnet2s_loss_keeps_its_best_score(frozen):
    """The stored run is made to have steered by that name, with a score that no later one beats."""
    config = shutil.copytree(frozen / "rawnet2", Path("run")) / "config.yaml"
    config.write_text(config.read_text().replace("monitor: val/eer", "monitor: val/loss"))
    states = (checkpoint := load("run"))["callbacks"]
    checkpoint["hyper_parameters"]["monitor"] = "val/loss"
    (key,) = (key for key in states if key.startswith("BestCheckpoint"))
    states[key.replace("val/eer", "val/loss")] = states.pop(key) | {"best_model_score": torch.tensor(-1.0)}
    states["Stopping"] |= {"monitor": "val/loss", "best": -1.0}
    states["RunReport"]["best"] = {"step": 6, "scores": {"val/loss": -1.0}}
    for name in ("last", "best"):
        torch.save(checkpoint, f"run/checkpoints/{name}.ckpt")
    assert RawNet2(**load_recipe(config)["model"]).monitor == "val/gaussian_eer"
    run("fit", "--config", config, "--trainer.max_steps=7").succeeded()
    assert load("run", "best")["global_step"] == 6 and load("run")["callbacks"]["Stopping"]["misses"] == 1
    assert json.loads(Path("run/summary.json").read_text())["best_scores"] == {"val/gaussian_eer": -1}


def test_a_stored_if_merged_splits_sentences():
    folder = shutil.copytree(FORMAT_2 / "transformer", Path("run"))
    (checkpoint := load(folder))["hyper_parameters"]["documents"]["split_sentences"] = "if_merged"
    torch.save(checkpoint, "old.ckpt")
    text = (folder / "config.yaml").read_text().replace("split_sentences: true", "split_sentences: if_merged")
    Path("old.yaml").write_text(text)
    for model in (Transformer.load_from_checkpoint("old.ckpt"), Transformer(**load_recipe("old.yaml")["model"])):
        assert model.documents.split_sentences is True


def test_learned_positions_are_found_under_their_earlier_name():
    checkpoint = load(FORMAT_2 / "transformer")
    for settings in (checkpoint["hyper_parameters"], sizes := checkpoint["lightning_models"]["architecture"]):
        settings["positions"] = "learned"
    table = torch.randn(sizes["max_positions"] + 2, sizes["dim"])
    checkpoint["state_dict"] |= {f"network.{stack}.embedding.positions": table for stack in ("encoder", "decoder")}
    torch.save(checkpoint, "old.ckpt")
    assert torch.equal(Transformer.load_from_checkpoint("old.ckpt").network.decoder.embedding.positions.weight, table)
