"""A stop signal does not wait for a validation, and the run that goes on ends like an undisturbed one."""

import csv
import os
import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback, Trainer, seed_everything
from pytorch_lightning.callbacks import EMAWeightAveraging
from torch.utils.data import DataLoader

from lightning_models.callbacks import trainer_arguments
from lightning_models.errors import RunInterrupted
from tests.callbacks.plain import Noisy, Points, Regression
from tests.commands import assert_same_weights, load


class _Counting(Regression):
    monitor, monitor_mode = "error", "min"

    def on_train_epoch_end(self):
        self.epochs_begun += 100

    def on_train_batch_end(self, *_):
        if not self.trainer.datamodule.num_workers:  # Workers would take their seeds after this.
            torch.rand(1)  # As a hook that draws samples does.

    def validation_step(self, batch, batch_idx):
        self.log("error", (self.layers(batch[0] + 0.1 * torch.randn(3))[:, 0] - batch[1]).square().mean())
        self.log("worsening", float(self.current_epoch))


class _Signal(Callback):
    def __init__(self, step):
        self.step, self.batches = step, 0

    def on_validation_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            self.batches += 1
            os.kill(os.getpid(), signal.SIGTERM)


class _Negating(Callback):
    """Like a user's own weight average."""

    @torch.no_grad()
    def on_validation_start(self, trainer, pl_module):
        pl_module.layers[0].weight.neg_()

    on_validation_end = on_validation_start


class _Points(Points):
    def val_dataloader(self):
        return DataLoader(Noisy(8), batch_size=4, num_workers=self.num_workers)


def _fit(folder, schedule, *callbacks, workers=0, **options):
    seed_everything(0, verbose=False)
    model = _Counting(4, schedule=schedule)
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "log_every_n_steps": 1}
    Trainer(**trainer_arguments(model, folder, callbacks=list(callbacks), **quiet, **options)).fit(
        model, _Points(num_workers=workers), ckpt_path="last"
    )


def _scores(folder):
    rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    return [(row["step"], row["epoch"], row["error"]) for row in rows if row["error"]]


@pytest.mark.parametrize(
    ("step", "schedule", "options"),
    [
        (10, "plateau", {"max_epochs": 4}),
        (5, "step", {"max_epochs": 3, "averaging": {"mode": "ema", "decay": 0.5}}),
        (7, "cycle", {"max_steps": 12, "val_check_interval": 2}),
        (6, "plateau", {"max_epochs": 4, "accumulate_grad_batches": 2}),
        (10, "step", {"max_epochs": 2}),
        (5, "step", {"max_epochs": 2, "workers": 1}),
        (8, "step", {"max_steps": 8}),
        (5, "stock average", {"max_epochs": 2}),
    ],
)
def test_the_validation_is_left_at_once_and_made_up_for(step, schedule, options):
    def own():
        return [EMAWeightAveraging(decay=0.5)] if schedule == "stock average" else []

    _fit("whole", schedule, *own(), **options)
    for _ in range(2):  # The second time, the signal falls into the validation that is made up for.
        with pytest.raises(RunInterrupted):
            _fit("run", schedule, stop := _Signal(step), *own(), **options)
        assert stop.batches == 1
    _fit("run", schedule, *own(), **options)
    assert _scores("run") == _scores("whole")
    for name in ("last", "best"):
        found, expected = load("run", name), load("whole", name)
        if step == options.get("max_steps"):  # Lightning ends the epoch that a step limit cuts, and a resumed run not.
            expected["state_dict"]["epochs_begun"] = found["state_dict"]["epochs_begun"]
        assert_same_weights(found, expected)


@pytest.mark.parametrize(
    ("step", "kinds", "options"),
    [(5, [_Negating], {}), (1, [], {"accumulate_grad_batches": 2, "val_check_interval": 3})],
)
def test_the_signal_waits_where_weights_are_swapped_or_an_update_is_half_done(step, kinds, options):
    def fit(folder, *more):
        _fit(folder, "step", *(kind() for kind in kinds), *more, max_epochs=2, **options)

    fit("whole")
    with pytest.raises(RunInterrupted):
        fit("run", stop := _Signal(step))
    assert stop.batches == 2
    fit("run")
    assert_same_weights(load("run"), load("whole"))
