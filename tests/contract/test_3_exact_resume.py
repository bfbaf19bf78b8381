import csv
import math
import shutil

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.commands import assert_same_weights, load
from tests.faults import FAULT_FLAGS, fault
from tests.kits import on

pytestmark = pytest.mark.slow

STEPS = 16
FLAGS = [
    *FAULT_FLAGS,
    *("--trainer.val_check_interval", 5, "--checkpoint.every_n_steps", 3),
    *("--averaging.mode", "ema", "--averaging.decay", 0.8),
]


@pytest.fixture
def undisturbed(kit, finished):
    def with_ranks(ranks):
        folder = finished(*FLAGS, *kit.accumulating(2), steps=STEPS, ranks=ranks)
        assert load(folder)["epoch"] >= 2
        return folder

    return with_ranks


def _table(folder):
    with (folder / "metrics.csv").open() as stream:
        rows = csv.DictReader(stream)
        return [{name: value for name, value in row.items() if value and "speed" not in name} for row in rows]


def _curve(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars("train/loss")]


def _assert_same_run(folder, expected):
    for name in ("last", "best"):
        assert_same_weights(load(folder, name), load(expected, name))
    torch.testing.assert_close(
        load(folder)["training_state_dict"], load(expected)["training_state_dict"], rtol=0, atol=0
    )
    assert _table(folder) == _table(expected)
    assert _curve(folder) == _curve(expected)


_SIGNALS = [("SIGTERM", 3), ("SIGINT", 9), ("SIGTERM-validating", 15), ("SIGTERM", 18)]
_KILLS = [("SIGKILL", 2), ("SIGKILL", 9), ("kill-saving", 14), ("SIGKILL", 23)]
_ON_EITHER_RANK = [("SIGTERM", 3, 1), ("SIGINT", 8, 0), ("SIGKILL", 17, 1)]


@pytest.mark.parametrize(
    ("kit", "ranks", "workers", "faults"),
    [
        ("transformer", 1, 0, _SIGNALS),
        ("transformer", 2, 0, _ON_EITHER_RANK),
        ("waveglow", 1, 2, _SIGNALS),
        ("postnet", 1, 0, _KILLS),
        ("rawnet2", 1, 2, _SIGNALS),
        ("biggan", 1, 0, _SIGNALS),
        ("biggan", 2, 0, _ON_EITHER_RANK),
    ],
    indirect=["kit"],
)
def test_a_disturbed_run_ends_like_an_undisturbed_one(kit, fit, undisturbed, tmp_path, ranks, workers, faults):
    folder, flags = tmp_path / "run", [*FLAGS, *kit.accumulating(2), "--data.num_workers", workers]
    for number, (kind, batch, *rank) in enumerate(faults):
        # Where one batch is a whole update, the run has fewer, and the faults come sooner.
        strike = kind, batch if kit.batches_per_update == 2 else math.ceil(batch * 2 / 3), *rank
        result = fit(folder, *flags, steps=STEPS, ranks=ranks, **fault(*strike))
        assert all(result.codes), result.err
        if "KILL" not in strike[0].upper():
            assert result.codes == [130 if strike[0] == "SIGINT" else 143] * ranks, result.err
            assert "Traceback" not in result.err
        folder = shutil.move(folder, tmp_path / f"moved {number}")
    fit(folder, *flags, steps=STEPS, ranks=ranks).succeeded()
    _assert_same_run(folder, undisturbed(ranks))
    assert not list(folder.rglob("checkpoints/*.partial"))


@on("postnet")
def test_a_larger_max_steps_extends_a_finished_run(kit, fit, undisturbed, tmp_path):
    for steps in (4, 4, 5, STEPS):
        fit(tmp_path, *FLAGS, *kit.accumulating(2), steps=steps).succeeded()
    assert_same_weights(load(tmp_path), load(undisturbed(1)))


@pytest.mark.parametrize("limit", [{"max_steps": 9}, {"max_epochs": 3}], ids=str)
@on("transformer", "biggan")
def test_a_stock_trainer_resumes_from_every_checkpoint_of_its_own(kit, data, tmp_path, limit):
    def train(callbacks=(), ckpt_path=None):
        model, datamodule = kit.build(data)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = Trainer(
            accelerator="cpu",
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            limit_train_batches=5 if kit.batches_per_update == 2 else 3,
            limit_val_batches=1,
            accumulate_grad_batches=kit.batches_per_update,
            num_sanity_val_steps=0,
            **quiet,
            **limit,
        )
        trainer.fit(model, datamodule, ckpt_path=ckpt_path)
        return {"global_step": trainer.global_step, "state_dict": model.state_dict()}

    by_step = ModelCheckpoint(tmp_path, "batch-{step}", every_n_train_steps=1, save_top_k=-1)
    by_epoch = ModelCheckpoint(tmp_path, "epoch-{step}", save_top_k=-1)
    expected = train([by_step, by_epoch])
    assert len(paths := sorted(tmp_path.glob("*.ckpt"))) == 12
    for path in paths:
        assert_same_weights(train(ckpt_path=path), expected)
