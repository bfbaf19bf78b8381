import json
import shutil

import pytest
import torch

from lightning_models import load_recipe
from lightning_models.core import catalog
from tests.commands import load, run
from tests.kits import on

pytestmark = pytest.mark.slow


def _improvement(model, before, after):
    return (after[model.monitor] - before[model.monitor]) * (1 if model.monitor_mode == "max" else -1)


def _scores(folder):
    return json.loads((folder / "summary.json").read_text())["last_scores"]


def test_the_demo_improves_its_score(kit, tmp_path):
    scores = []
    for steps in (1, kit.learning_steps):
        run("fit", "--config", f"{kit.name}/demo", "--trainer.max_steps", steps).succeeded()
        scores.append(_scores(tmp_path / "runs" / kit.name / "demo"))
    assert (
        _improvement(catalog.model_class(kit.name)(**load_recipe(f"{kit.name}/demo")["model"]), *scores)
        > kit.learning_margin
    )


def test_fine_tuning_beats_a_fresh_start_and_outlives_its_source(kit, fit, best, tmp_path):
    other, start = tmp_path / "other", shutil.copy(best, tmp_path / "start.ckpt")
    kit.write_data(other, flavour=1)
    fit(tmp_path / "fresh", data_dir=other).succeeded()
    fit(tmp_path / "tuned", "--model.init_from", start, data_dir=other).succeeded()
    assert load(tmp_path / "tuned")["global_step"] == 6
    loss = kit.build(other)[0].loss_name
    early = _scores(tmp_path / "tuned")[loss]
    assert early < _scores(tmp_path / "fresh")[loss]

    start.unlink()
    fit(tmp_path / "tuned", "--model.init_from", start, data_dir=other, steps=60).succeeded()
    assert _scores(tmp_path / "tuned")[loss] < early
    catalog.model_class(kit.name).load_from_checkpoint(tmp_path / "tuned/checkpoints/best.ckpt")


@on("postnet", "biggan")
def test_frozen_parts_do_not_move(kit, fit, best, trained, tmp_path):
    names = [name for name, _ in catalog.model_class(kit.name).load_from_checkpoint(best).named_parameters()]
    fit(tmp_path, "--model.init_from", best, f"--model.freeze=[{names[0]}]").succeeded()
    before, after = load(trained, "best")["state_dict"], load(tmp_path)["state_dict"]
    assert [name for name in names if torch.equal(before[name], after[name])] == names[:1]
