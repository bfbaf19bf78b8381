"""What a release has promised. `format_N/` holds run folders as they were first written: never write them again."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_models import RawNet2, catalog
from lightning_models.rawnet2 import Enrolments
from lightning_models.storage.migrations import FORMAT_VERSION
from tests.commands import load, run
from tests.frozen.surface import PINNED, surface
from tests.kits import kit_for
from tests.kits.sound import hum

MODELS = ["transformer", "waveglow", "postnet", "rawnet2", "biggan"]
FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format_{}".format)
def frozen(request):
    return Path(__file__).with_name(f"format_{request.param}")


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), surface()
    assert sorted(pinned - found) == [], "Programs may rely on these."
    assert sorted(found - pinned) == [], "If these are to be public for good, run `python -m tests.frozen.surface`."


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


@pytest.mark.parametrize("name", MODELS)
def test_a_run_folder_goes_on(frozen, name, tmp_path):
    folder = shutil.copytree(frozen / name, tmp_path / "run")
    said = run("fit", "--config", folder / "config.yaml", "--trainer.max_steps", 7).succeeded().err
    assert "Resuming at step 6" in said and "applied: trainer.max_steps: 6 -> 7\n" in said
    old, new = (list(csv.DictReader((one / "metrics.csv").read_text().splitlines())) for one in (frozen / name, folder))
    assert all(row.items() <= kept.items() for row, kept in zip(old, new[: len(old)], strict=True))
    steps = [state["step"] for state in load(folder)["optimizer_states"][0]["state"].values() if "step" in state]
    assert set(map(int, steps)) == {7}


def test_enrolments_open(frozen):
    model = RawNet2.load_from_checkpoint(frozen / "rawnet2" / "checkpoints" / "last.ckpt")
    known = Enrolments.load(frozen / "rawnet2" / "enrolments.safetensors", model)
    assert known.identify(hum(2, 3000)).name == "second"


def test_a_run_of_format_1_keeps_to_the_recipe_that_started_it():
    kit_for("rawnet2").write_data(Path("data"))
    flags = ["--data.data_dir=data", "--data.batch_size=4", "--trainer.default_root_dir=run", "--trainer.max_steps"]
    run("fit", "--config", catalog.earlier_recipe("rawnet2/small", 1), *flags, 1).succeeded()
    checkpoint = load("run")
    record = checkpoint["lightning_models"]
    del record["first_format_version"], record["architecture"]["max_frequency"], record["architecture"]["energy_floor"]
    record["format_version"] = 1
    torch.save(checkpoint, "run/checkpoints/last.ckpt")
    for steps in (2, 3):
        said = run("fit", "--config=rawnet2/small", *flags, steps).succeeded().err
        assert f"applied: trainer.max_steps: {steps - 1} -> {steps}\n" in said
    assert not load("run")["hyper_parameters"]["trim_silence"]
