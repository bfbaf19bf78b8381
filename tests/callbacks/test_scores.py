"""Which model is the best, and why a run has ended, on the toy model."""

import errno
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import Timer

from lightning_models import InputError
from lightning_models.callbacks import checkpoints, trainer_arguments
from lightning_models.errors import RunInterrupted
from tests.callbacks.plain import Regression
from tests.callbacks.test_run_folder import Counting, Toy, fit
from tests.commands import load, snapshot

pytestmark = pytest.mark.filterwarnings('ignore:.*ckpt_path="last"')


class Harder(Toy):
    """On its validation set, every score is worse than any on the first."""

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", 100.0 - self.global_step, batch_size=1)


def _summary():
    return json.loads(Path("run/summary.json").read_text())


@pytest.mark.parametrize("mode", [None, "highest"])
def test_a_monitors_direction_is_never_guessed(mode):
    for module in (Regression(5), Toy()):
        module.monitor = "val/accuracy"
        if mode:
            module.monitor_mode = mode
        with pytest.raises(InputError, match="monitor_mode"):
            trainer_arguments(module, "run")


def test_a_direction_that_is_known_to_be_wrong_is_refused():
    (module := Toy()).monitor_mode = "max"
    with pytest.raises(InputError, match="val/loss"):
        trainer_arguments(module, "run")


def test_a_monitor_that_is_not_logged_ends_the_run_at_its_first_validation_and_can_be_mended():
    module = Toy()
    module.monitor, module.monitor_mode = "val/los", "min"
    with pytest.raises(InputError, match=r"val/los\b.*val/loss"):
        fit(module, checkpoint={"every_n_steps": 1})
    assert module.global_step == 2
    fit(max_steps=6)
    assert load("run", "best")["global_step"] == 4


def test_a_plateau_schedule_needs_its_loss():
    (module := Toy(name="plateau")).loss_name = "val/other"
    with pytest.raises(InputError, match="val/other"):
        fit(module)


def test_other_training_data_is_refused_until_it_is_asked_for():
    fit(max_steps=6)
    before = snapshot("run/checkpoints")
    for steps in (6, 8):
        with pytest.raises(InputError, match="allow_new_data"):
            fit(data=Counting("b"), max_steps=steps)
    assert snapshot("run/checkpoints") == before
    fit(Harder(), data=Counting("b"), max_steps=8, allow_new_data=True)
    assert (load("run", "best")["global_step"], load("run", "best.1")["global_step"]) == (8, 4)
    assert fit(data=Counting("b"), max_steps=9).global_step == 9


@pytest.mark.parametrize("limit", [{"max_steps": 6}, {"max_steps": -1, "max_epochs": 2}])
@pytest.mark.parametrize("change", [{"data": Counting(validation="b")}, {"limit_val_batches": 1}])
def test_a_finished_run_is_scored_afresh_on_another_validation_set(limit, change):
    fit(**limit)
    for _ in range(2):
        assert fit(Harder(), **limit, **change).global_step == 6
        assert load("run", "best")["global_step"] == 6 and _summary()["best_scores"] == {"val/loss": 94}
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.1.ckpt", "best.ckpt", "last.ckpt"]


def test_the_old_sets_scores_neither_stop_a_run_nor_lower_its_rate():
    options = {"stopping": {"patience": 1}, "max_steps": 12}
    assert fit(Toy(name="plateau", patience=1), **options).global_step == 6
    trainer = fit(Harder(name="plateau", patience=1), data=Counting(validation="b"), **options)
    assert trainer.lightning_module.weight.item() == trainer.global_step == 12


def test_a_signal_does_not_cost_the_fresh_score():
    class Stop(Callback):
        def on_validation_batch_end(self, *_):
            os.kill(os.getpid(), signal.SIGTERM)

    fit(max_steps=6)
    with pytest.raises(RunInterrupted):
        fit(Harder(), data=Counting(validation="b"), max_steps=6, callbacks=Stop())
    fit(Harder(), data=Counting(validation="b"), max_steps=6)
    assert _summary()["best_scores"] == {"val/loss": 94}


def test_a_restored_best_score_never_goes_to_the_device():
    fit(max_steps=4)
    trainer = fit(max_steps=4)

    class OnDevice(torch.Tensor):
        """It stands for a score on a device that has no float64."""

        device = torch.device("meta")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    trainer.callback_metrics["val/loss"] = torch.tensor(1.0).as_subclass(OnDevice)
    trainer.early_stopping_callback._run_early_stopping_check(trainer)
    assert float(trainer.early_stopping_callback.best_score) == 1


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_disk_that_fills_at_the_best_checkpoint_is_made_up_for(monkeypatch, earlier):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if earlier:
        fit(max_steps=earlier, limit_val_batches=0)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "copy_file", fill)
        with pytest.raises(OSError, match="No space"):
            fit(max_steps=4, limit_val_batches=0)
    fit(max_steps=4, limit_val_batches=0)
    assert load("run", "best")["global_step"] == 4


def test_max_time_runs_on_over_a_stop_and_starts_again_once_it_has_ended_a_run():
    class Slow(Callback):
        """Each step takes an hour."""

        def __init__(self, stop=None):
            self.stop = stop

        def on_train_batch_start(self, trainer, *_):
            (timer,) = (one for one in trainer.callbacks if isinstance(one, Timer))
            timer._offset += 3600
            if trainer.global_step + 1 == self.stop:
                os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(RunInterrupted):
        fit(max_time={"hours": 3}, callbacks=Slow(stop=2))
    for step, limit in ((3, "max_time"), (6, "max_time"), (8, "max_steps"), (8, "max_steps")):
        assert fit(max_time={"hours": 3}, max_steps=8, callbacks=Slow()).global_step == step
        assert limit in _summary()["stopped_because"]
    fit(max_steps=-1, max_epochs=4)
    assert "max_epochs" in _summary()["stopped_because"]


def test_an_average_of_16_bit_weights_is_refused():
    with pytest.raises(InputError, match="averaging"):
        fit(precision="bf16-true", averaging={"mode": "ema"})
