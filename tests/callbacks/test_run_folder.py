"""The run folder from Python, on a toy model: the callbacks know nothing of any real one."""

import csv
import json

import pytest
import torch
from filelock import FileLock
from pytorch_lightning import Callback, Trainer

from lightning_models import BaseModule, InputError
from lightning_models.callbacks import folder as run_folder
from lightning_models.callbacks import trainer_arguments
from lightning_models.datamodules.base import BaseDataModule
from lightning_models.optim import OptimizerSettings, ScheduleSettings
from tests.commands import load

LOSSES = [5.0, 3.0, 4.0, 2.0, 2.5, 2.5, 2.5, 1.0, 1.0, 1.0]  # By validation, which comes every two steps.


class Toy(BaseModule):
    """Its weight goes up by the learning rate at each step, and its validation loss follows a script."""

    def __init__(self, **schedule):
        super().__init__(OptimizerSettings("sgd", lr=1.0), ScheduleSettings(**schedule), monitor="val/loss")
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        return -self.weight.sum()

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", LOSSES[(self.global_step - 1) // 2], batch_size=1)

    def on_validation_epoch_end(self):
        self.validated_weight = self.weight.item()


class Counting(BaseDataModule):
    def __init__(self, training="a", validation="a"):
        super().__init__(data_dir=None, cache_dir=None, batch_size=1, num_workers=0)
        self.fingerprint, self.validation_fingerprint = training, validation

    def __len__(self):
        return 3

    def plan(self, random):
        return range(3)

    def load(self, entry, random):
        return entry

    def train_dataloader(self):
        return self.loader(self, training=True)

    def val_dataloader(self):
        return self.loader(self)


def fit(model=None, ckpt_path="last", data=None, **options):
    model = model or Toy()
    defaults = {"max_steps": 20, "val_check_interval": 2, "check_val_every_n_epoch": None, "log_every_n_steps": 1}
    trainer = Trainer(**trainer_arguments(model, "run", accelerator="cpu", **defaults | options))
    trainer.fit(model, data or Counting(), ckpt_path=ckpt_path)
    return trainer


pytestmark = pytest.mark.filterwarnings('ignore:.*ckpt_path="last"')


@pytest.mark.parametrize(("stopping", "step"), [({"target": 3.0}, 4), ({"patience": 2}, 12), ({"min_lr": 0.02}, 10)])
def test_stopping_survives_a_resume_and_a_stopped_run_stays_stopped(stopping, step):
    schedule = {"name": "plateau", "warmup_steps": 3}
    for max_steps in (2, 6, 10, 20, 20):
        assert fit(Toy(**schedule), stopping=stopping, max_steps=max_steps).global_step == min(max_steps, step)
    assert load("run")["global_step"] == step
    assert fit(Toy(**schedule), stopping={"patience": 99}).global_step == 20


def test_the_best_checkpoint_outlasts_worse_ones_across_a_resume(tmp_path):
    for max_steps, best in ((6, 4), (10, 8), (14, 8), (20, 20)):
        trainer = fit(max_steps=max_steps)
        assert load("run", "best")["global_step"] == best
        assert json.loads((tmp_path / "run/summary.json").read_text())["best_step"] == best
    assert trainer.validate(datamodule=Counting(), ckpt_path="best", verbose=False)


@pytest.mark.parametrize("limit", [{"max_steps": 3}, {"max_steps": -1, "max_epochs": 1}])
def test_the_last_step_is_validated(limit):
    fit(**limit)
    assert load("run", "best")["global_step"] == 3


@pytest.mark.parametrize(
    ("averaging", "expected"),
    [
        ({"mode": "mean", "start_step": 2, "every_n_steps": 2}, 3.0),
        ({"mode": "ema", "decay": 0.5}, ((1.5 + 3) / 2 + 4) / 2),
        ({"mode": "ema", "start_step": 9}, 4.0),
    ],
)
def test_the_average_is_validated_saved_and_left_in_the_model(averaging, expected):
    fit(max_steps=3, averaging=averaging)
    model = fit(max_steps=4, averaging=averaging).lightning_module
    assert model.weight.item() == load("run", "best")["state_dict"]["weight"].item() == expected
    assert model.validated_weight == expected
    assert fit(max_steps=5).lightning_module.weight.item() == 5


def test_numbered_copies_by_epoch(tmp_path):
    fit(checkpoint={"every_n_epochs": 2, "keep_last": -1})
    assert sorted(path.stem[-2:] for path in tmp_path.glob("run/checkpoints/step-*")) == ["06", "12", "18"]


def test_metrics_are_cut_back_to_the_checkpoint_even_after_a_torn_line(tmp_path):
    fit(max_steps=4)
    with (tmp_path / "run/metrics.csv").open("a") as stream:
        stream.write("4,1,0.5\n5,1,0.5\n1")
    fit(max_steps=7)
    with (tmp_path / "run/metrics.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert [(int(row["step"]), float(row["train/loss"])) for row in rows if row["train/loss"]] == [
        (n, -n) for n in range(7)
    ]
    assert [row["step"] for row in rows if row["val/loss"]] == ["1", "3", "5", "6"]


def test_a_folder_is_never_started_over_or_shared(monkeypatch):
    fit(max_steps=2)
    with pytest.raises(InputError, match=r"last.ckpt"):
        fit(ckpt_path=None)
    monkeypatch.setattr(run_folder, "_LOCK_WAIT_SECONDS", 0)
    with FileLock("run/.lock"), pytest.raises(InputError, match="default_root_dir"):
        fit()
    assert fit(max_steps=3).global_step == 3


def test_a_time_limit_ends_with_a_checkpoint():
    class Expire(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.fit_loop.total_batch_idx == 4  # As `max_time` does, inside a window.

    fit(callbacks=Expire(), accumulate_grad_batches=3)
    assert load("run")["global_step"] == 1
    assert fit(accumulate_grad_batches=3, max_steps=4).lightning_module.weight.item() == 4


def test_a_dry_run_writes_no_checkpoint(tmp_path):
    fit(fast_dev_run=True, ckpt_path=None)
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_minimum_rate_works_with_a_schedule_that_follows_the_runs_length():
    for _ in range(2):
        assert fit(Toy(name="linear"), stopping={"min_lr": 0.48}).global_step == 11
