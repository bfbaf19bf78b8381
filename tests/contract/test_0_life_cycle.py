"""Each model from its data to its export, in the test's own process."""

import json
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer

from lightning_models.callbacks import trainer_arguments
from lightning_models.cli import CLI
from lightning_models.core import catalog
from lightning_models.errors import RunInterrupted
from tests.callbacks.test_exact_resume import StopAfter
from tests.commands import assert_same_weights, load

pytestmark = pytest.mark.filterwarnings('ignore:.*ckpt_path="last"')


def test_a_model_trains_scores_predicts_exports_and_fine_tunes(kit, data):
    kind, best, cpu = catalog.model_class(kit.name), "run/checkpoints/best.ckpt", "--trainer.accelerator=cpu"
    fit = ["fit", *kit.flags(str(data)), cpu, "--trainer.max_steps=4", "--trainer.limit_val_batches=1"]
    monitor = CLI(args=[*fit, "--trainer.default_root_dir=run"]).model.monitor
    CLI(args=["test", cpu, "--ckpt_path", best, "--trainer.default_root_dir=run"])
    assert monitor.replace("val/", "test/") in json.loads(Path("run/test.json").read_text())

    kit.write_inputs(Path("in"), [2, 1])
    CLI(args=["predict", cpu, "--ckpt_path", best, "--input=in", "--output=out"])
    kind.load_from_checkpoint(best).export("model.safetensors", "safetensors")
    assert kit.read_outputs(Path("out")) == kit.infer(kind.load_from_checkpoint("model.safetensors"), [2, 1])

    CLI(args=[*fit, "--trainer.default_root_dir=tuned", "--model.init_from=model.safetensors"])
    before, after = (json.loads(Path(folder, "summary.json").read_text()) for folder in ("run", "tuned"))
    assert after["start_scores"][monitor] == pytest.approx(before["best_scores"][monitor])


def test_a_stopped_run_ends_like_a_straight_one(kit, data):
    def fit(folder, stop=None):
        torch.manual_seed(0)
        model, datamodule = kit.build(data)
        options = {"max_steps": 7, "limit_train_batches": 4, "val_check_interval": 3, "limit_val_batches": 1}
        arguments = trainer_arguments(model, folder, accelerator="cpu", callbacks=StopAfter(stop), **options)
        Trainer(**arguments).fit(model, datamodule, ckpt_path="last")

    fit("whole")
    for stop in (2, 5):
        with pytest.raises(RunInterrupted):
            fit("parts", stop)
    fit("parts")
    for name in ("last", "best"):
        assert_same_weights(load("parts", name), load("whole", name))
