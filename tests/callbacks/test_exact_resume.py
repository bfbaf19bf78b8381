"""Exact resume for a LightningModule that is none of ours."""

import csv
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from lightning_models.callbacks import ExactResume, trainer_arguments
from lightning_models.errors import InputError, RunInterrupted
from tests.callbacks.plain import Noisy, Regression, TakingTurns
from tests.commands import assert_same_weights, load, run
from tests.faults import FAULT_FLAGS, fault

pytestmark = pytest.mark.filterwarnings('ignore:.*ckpt_path="last"')


class StopAfter(Callback):
    def __init__(self, batches):
        self.batches = batches

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == self.batches:
            os.kill(os.getpid(), signal.SIGTERM)


class Counting:
    """A loader with a state of its own, as torchdata's has."""

    def __init__(self):
        self.batches, self.served = [(part, part.sum(1)) for part in Noisy(20).points.split(4)], 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while True:
            self.served += 1
            yield self.batches[self.served**2 % len(self)]

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(20))


def _shuffled(**options):
    return DataLoader(Noisy(), 4, drop_last=True, **({} if "sampler" in options else {"shuffle": True}) | options)


CASES = {
    "shuffled": {},
    "workers": {"loader": lambda: _shuffled(num_workers=2)},
    "own generator": {"loader": lambda: _shuffled(generator=torch.Generator().manual_seed(3))},
    "weighted": {"loader": lambda: _shuffled(sampler=WeightedRandomSampler(torch.arange(22.0), 20))},
    "stateful": {"loader": Counting},
    "plateau": {"module": lambda: Regression(5, schedule="plateau")},
    "one cycle": {"module": lambda: Regression(5, schedule="cycle"), "loader": lambda: _shuffled(num_workers=1)},
    "two optimisers": {"module": lambda: TakingTurns(5)},
    "accumulation": {"accumulate_grad_batches": 2, "averaging": {"mode": "ema", "decay": 0.5}},
    "changing accumulation": {"own": lambda: [GradientAccumulationScheduler({1: 2, 2: 3})]},
    "reloading": {"reload_dataloaders_every_n_epochs": 1, "val_check_interval": 2},
}


def fit(folder, seed, stop=None, module=lambda: Regression(5), loader=_shuffled, own=list, **options):
    torch.manual_seed(0)
    loader, model = loader(), module()
    torch.manual_seed(seed)
    options = {"max_epochs": 4, "log_every_n_steps": 1, "callbacks": [*own(), StopAfter(stop)]} | options
    trainer = Trainer(**trainer_arguments(model, folder, accelerator="cpu", **options))
    trainer.fit(model, loader, DataLoader(Noisy(8), 4), ckpt_path="last")


def _table(folder):
    with Path(folder, "metrics.csv").open() as stream:
        return [{name: x for name, x in row.items() if x and "speed" not in name} for row in csv.DictReader(stream)]


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_is_stopped_within_epochs_and_between_them_ends_like_a_straight_one(case):
    fit("whole", 1, **CASES[case])
    for seed, stop in enumerate((2, 5, 7, 13), 1):  # A resumed program need not be seeded as the first one was.
        with pytest.raises(RunInterrupted):
            fit("parts", seed, stop, **CASES[case])
    fit("parts", 9, **CASES[case])
    assert_same_weights(load("parts"), load("whole"))
    assert load("whole")["state_dict"]["epochs_begun"] == 4 or case == "accumulation"
    assert _table("parts") == _table("whole")


def test_each_epoch_has_every_item_in_an_order_that_follows_the_seed():
    def orders(seed):
        seen = []

        class Watch(Regression):
            def training_step(self, batch, batch_idx):
                seen.extend(batch[1].tolist() * self.training)
                return super().training_step(batch, batch_idx)

        fit(
            f"run {seed}",
            seed,
            module=lambda: Watch(5),
            loader=lambda: DataLoader(Noisy(), 11, shuffle=True),
            max_epochs=2,
        )
        return seen[:22], seen[22:]

    (first, second), (other, _) = orders(1), orders(2)
    assert sorted(first) == sorted(second) == sorted(other) and len(set(first)) == 22
    assert first != second and first != other


def test_the_callback_alone_serves_a_stock_trainer(tmp_path):
    def train(ckpt_path=None):
        torch.manual_seed(0)
        callbacks = [ExactResume(), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)]
        trainer = Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=callbacks)
        trainer.fit(model := Regression(5), _shuffled(), ckpt_path=ckpt_path)
        return model.state_dict()

    torch.testing.assert_close(train(), train(tmp_path / "step=6.ckpt"), rtol=0, atol=0)


def test_a_loader_without_a_length_goes_on_at_its_next_batch():
    class Ordered(IterableDataset):
        def __iter__(self):
            return ((point, point.sum()) for point in Noisy(20).points)

    fit("whole", 1, loader=lambda: DataLoader(Ordered(), 4))
    for stop in (2, 7):
        with pytest.raises(RunInterrupted):
            fit("parts", 1, stop, loader=lambda: DataLoader(Ordered(), 4))
    fit("parts", 1, loader=lambda: DataLoader(Ordered(), 4))
    assert_same_weights(load("parts"), load("whole"))


def test_a_step_that_takes_its_own_batches_is_refused():
    class Fetching(Regression):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

    with pytest.raises(InputError, match="dataloader_iter"):
        fit("run", 1, module=lambda: Fetching(5))


def test_a_loader_without_a_length_trains_and_says_that_its_resume_is_not_exact(messages):
    with pytest.raises(RunInterrupted):
        fit("run", 1, 2, loader=lambda: DataLoader(Stream(), 4))
    assert not any("Warning" in message for message in messages)
    fit("run", 1, loader=lambda: DataLoader(Stream(), 4))
    assert any("Warning" in message and "length" in message for message in messages)


def test_a_modules_monitor_picks_the_best_checkpoint_and_otherwise_the_latest_is_best():
    class Steered(Regression):
        monitor, monitor_mode = "worsening", "min"

    fit("steered", 1, module=lambda: Steered(5), stopping={"patience": 2})
    assert (load("steered", "best")["global_step"], load("steered")["global_step"]) == (5, 15)
    fit("plain", 1)
    assert load("plain", "best")["global_step"] == json.loads(Path("plain/summary.json").read_text())["best_step"] == 20


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), (2, 1)])
def test_the_command_line_does_the_same_given_class_paths(ranks, workers):
    flags = ["--model", "tests.callbacks.plain.Regression", "--model.width=5", "--data", "tests.callbacks.plain.Points"]
    flags += ["--data.batch_size=2", f"--data.num_workers={workers}", "--trainer.max_epochs=3", *FAULT_FLAGS]

    def command(folder, *more, **options):
        return run("fit", *flags, "--trainer.default_root_dir", folder, *more, ranks=ranks, **options)

    command("whole").succeeded()
    for kind, batch, code in (("SIGTERM", 3, 143), ("SIGINT", 7, 130)):
        assert command("parts", **fault(kind, batch)).codes == [code] * ranks
    command("parts", "--model.lr=0.5").refused("model.lr")
    run("fit", "--config", "parts/config.yaml", ranks=ranks).succeeded()
    assert_same_weights(load("parts"), load("whole"))
    assert Regression.load_from_checkpoint("parts/checkpoints/best.ckpt").hparams.width == 5

    checkpoint = "--ckpt_path", "parts/checkpoints/best.ckpt"
    run("validate", *checkpoint).refused("--model tests.callbacks.plain.Regression")
    assert "error" in run("validate", *checkpoint, *flags[:2], *flags[3:5]).succeeded().out
    run("predict", *checkpoint, "--config", "parts/config.yaml").succeeded()
    run("predict", *checkpoint, "--config", "parts/config.yaml", "--output", "out").refused("--output")
