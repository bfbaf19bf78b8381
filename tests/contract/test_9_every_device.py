"""Runs on the CPU, on the simulated NPU, and on whatever real GPU or NPU the machine has."""

import csv
import itertools
import json
import re

import pytest
import torch

from lightning_models.accelerators import NPUAccelerator
from lightning_models.checkpoints.weights import only_weights
from tests.commands import assert_same_weights, load, run
from tests.kits import on
from tests.waits import LAST_STEP, WAIT_FLAGS

pytestmark = pytest.mark.slow

_COUNTS = {
    "cpu": 2,
    "simulated": 2,
    "cuda": torch.cuda.device_count(),
    "npu": NPUAccelerator.auto_device_count() if NPUAccelerator.is_available() else 0,
}
STEPS = 8
UNLOGGED = "--trainer.log_every_n_steps=50", "--trainer.limit_val_batches=0"
# Lightning turns `16-mixed` into bfloat16 on a CPU, unless it is given the plugin.
HALF_ON_CPU = "--trainer.plugins+={class_path: MixedPrecision, init_args: {precision: 16-mixed, device: cpu}}"


def _on(device, ranks=1, *rest):
    absent = pytest.mark.skipif(_COUNTS[device] < ranks, reason=f"this machine has no {ranks} x {device}")
    return pytest.param(
        device, ranks, *rest, marks=[absent, *([pytest.mark.hardware] if device in ("cuda", "npu") else [])]
    )


@pytest.fixture
def train(kit, fit, finished, tmp_path):
    """The same updates of two batches, by plain SGD and with no random numbers drawn on the device."""
    sgd = ["--model.optimizer.name=sgd", f"--model.optimizer.lr={kit.sgd_rate}", "--model.schedule.warmup_steps=0"]

    def train(device, ranks, precision, steps=STEPS):
        is_plugin = (device, precision) == ("cpu", "16-mixed")
        chosen = HALF_ON_CPU if is_plugin else f"--trainer.precision={precision}"
        limits = [*kit.accumulating(2 // ranks), f"--trainer.limit_train_batches={4 // ranks}"]
        flags = [*kit.deterministic, *sgd, *limits, chosen, f"{kit.clipping}=1"]
        if (device, precision) == ("cpu", "32-true"):  # Many tests compare with it.
            return finished(*flags, steps=steps, ranks=ranks)
        if precision == "16-mixed" and kit.loss_scale:
            fit(tmp_path, *flags, steps=0, device=device, ranks=ranks).succeeded()
            (checkpoint := load(tmp_path))["MixedPrecision"]["scale"] = kit.loss_scale
            torch.save(checkpoint, tmp_path / "checkpoints/last.ckpt")
        said = fit(tmp_path, *flags, steps=steps, device=device, ranks=ranks).succeeded().err
        assert f"{ranks} x {device.replace('simulated', 'npu')}" in said and precision in said
        return tmp_path

    return train


def _weights(folder):
    return torch.cat([tensor.flatten().float() for tensor in only_weights(load(folder)["state_dict"]).values()])


def _losses(folder):
    with (folder / "metrics.csv").open() as stream:
        return [float(row["train/loss"]) for row in csv.DictReader(stream) if row["train/loss"]]


@pytest.mark.parametrize(("device", "ranks"), [_on(device, ranks) for device in _COUNTS for ranks in (1, 2)][1:])
def test_float32_equals_one_cpu_on_the_combined_batch(kit, train, device, ranks):
    tolerance = 1e-5 if device in ("cpu", "simulated") else 2e-3  # Hardware may multiply in a shorter format.
    expected = train("cpu", 1 if kit.splits_batches else ranks, "32-true")
    folder = train(device, ranks, "32-true")
    torch.testing.assert_close(_weights(folder), _weights(expected), rtol=0, atol=tolerance)
    assert _losses(folder) == pytest.approx(_losses(expected), abs=10 * tolerance)


@pytest.mark.parametrize(
    ("device", "ranks", "precision"),
    [
        _on("cpu", 1, "16-mixed"),
        _on("cpu", 2, "bf16-mixed"),
        _on("simulated", 1, "bf16-mixed"),
        _on("simulated", 2, "16-mixed"),
        *itertools.starmap(_on, itertools.product(("cuda", "npu"), (1, 2), ("bf16-mixed", "16-mixed"))),
    ],
)
def test_mixed_precision_is_really_on_and_follows_float32(kit, train, device, ranks, precision):
    start, exact = (_weights(train("cpu", 1 if kit.splits_batches else ranks, "32-true", n)) for n in (0, STEPS))
    folder = train(device, ranks, precision)
    assert 1e-5 < (_weights(folder) - exact).norm() / (exact - start).norm() < 0.25
    assert ("MixedPrecision" in load(folder)) == (precision == "16-mixed")


@pytest.mark.parametrize(("device", "ranks"), [_on(device) for device in _COUNTS][1:])
def test_a_checkpoint_scores_and_predicts_as_on_the_cpu(kit, best, tmp_path, device, ranks):
    kit.write_inputs(tmp_path / "in", range(3))
    for name in ("cpu", device):
        run("test", "--ckpt_path", best, "--trainer.default_root_dir", name, device=name).succeeded()
        run("predict", "--ckpt_path", best, "--input", "in", "--output", f"{name}/out", device=name).succeeded()
    ours, theirs = (json.loads((tmp_path / name / "test.json").read_text()) for name in (device, "cpu"))
    assert ours == {name: pytest.approx(x, rel=1e-3) if isinstance(x, float) else x for name, x in theirs.items()}
    assert kit.read_outputs(tmp_path / device / "out") == kit.read_outputs(tmp_path / "cpu" / "out")


@pytest.mark.parametrize(("device", "ranks"), [_on(device) for device in _COUNTS][1:])
@on("postnet", "biggan")
def test_a_run_moves_between_devices_with_its_loss_scale(fit, tmp_path, device, ranks):
    half = {"cpu": HALF_ON_CPU, device: "--trainer.precision=16-mixed"}
    for steps, name in enumerate(("cpu", device, "cpu"), 1):
        fit(tmp_path, "--trainer.precision=null", half[name], steps=steps, device=name).succeeded()
        checkpoint = load(tmp_path)
        assert checkpoint["global_step"] == steps
        scale = checkpoint["MixedPrecision"]["scale"]
        assert scale in (2**16, 2**15, 2**14) if steps == 1 else scale == 4  # Each optimiser's overflow halves it.
        checkpoint["MixedPrecision"]["scale"] = 4.0
        torch.save(checkpoint, tmp_path / "checkpoints/last.ckpt")


def test_resuming_is_exact_with_random_numbers_drawn_on_the_device(fit, tmp_path):
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        fit(tmp_path / folder, steps=steps, device="simulated").succeeded()
    assert_same_weights(load(tmp_path / "parts"), load(tmp_path / "whole"))


@on("transformer")
def test_a_run_goes_on_with_another_number_of_ranks_and_says_so(fit, tmp_path):
    fit(tmp_path, ranks=2, steps=2).succeeded()
    assert re.search("2 ranks.*1", fit(tmp_path, steps=5).succeeded().err)
    assert re.search("1 ranks.*2", fit(tmp_path, ranks=2, steps=9).succeeded().err)
    assert load(tmp_path)["global_step"] == 9


@pytest.mark.parametrize(("device", "ranks"), [_on(device) for device in _COUNTS][1:])
def test_the_host_does_not_wait_for_the_device_between_logged_steps(fit, tmp_path, device, ranks):
    fit(tmp_path / "run", *WAIT_FLAGS, *UNLOGGED, steps=LAST_STEP, device=device).succeeded()
    assert json.loads((tmp_path / "waits.json").read_text()) == []
