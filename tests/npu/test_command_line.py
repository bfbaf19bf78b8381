import importlib.metadata
import json
import shlex

import numpy as np
import pytest
import torch

from lightning_models.accelerators import runtime
from tests.commands import load, run
from tests.kits import kit_for
from tests.npu import rig

pytestmark = pytest.mark.slow

KIT = kit_for("transformer")


@pytest.fixture
def fit(tmp_path):
    KIT.write_data(tmp_path / "data", items=40)
    base = ["fit", *KIT.flags("data"), "--trainer.default_root_dir", "run", "--trainer.max_steps", 2]
    return lambda *flags, **options: run(*base, *flags, **options)


def test_auto_finds_the_npu_with_a_device_list_a_fixed_scale_and_huaweis_adam(fit, tmp_path):
    flags = ["--trainer.devices=[1]", "--trainer.precision=16-mixed", "--loss_scale=128"]
    adam = ["--model.optimizer.name=adam", "--model.optimizer.npu_fused=true"]
    assert "1 x npu, precision 16-mixed" in fit(*flags, *adam, device="auto", env=rig.simulated()).succeeded().err
    assert load("run")["MixedPrecision"]["scale"] == 128
    assert "peak_memory_mb" in (tmp_path / "run/metrics.csv").read_text()
    said = fit(*adam, "--trainer.max_steps=3", "--trainer.precision=32").succeeded().err
    assert "Warning: npu_fused" in said and "Warning: loss_scale" in said


def test_a_missing_package_or_device_is_named(fit, tmp_path):
    if not runtime.is_installed():
        fit(device="npu").refused("torch-npu")
    no_device = {"SIMULATED_NPU_COUNT": "0", "ASCEND_RT_VISIBLE_DEVICES": "1,0"}
    fit(device="simulated", env=no_device).refused("npu-smi")
    assert not (tmp_path / "run").exists()
    assert "Warning" in fit(device="auto", env=rig.simulated() | no_device).succeeded().err


@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_one_flag_traces_a_few_steps_and_writes_nothing_else(fit, tmp_path, device):
    fit("--profile", "--trainer.accumulate_grad_batches=2", "--data.max_tokens=20", device=device).succeeded()
    (path,) = (path for path in (tmp_path / "run").rglob("*") if path.is_file())
    trace = json.loads(path.read_text())
    assert sum("Optimizer.step" in event["name"] for event in trace["traceEvents"]) == 5
    assert ("simulated_npu_activities" in trace) == (device == "simulated")


def test_doctor_checks_every_model_and_a_collective_and_names_fallbacks():
    report = run("doctor", env=rig.simulated() | {"GLOO_SOCKET_IFNAME": "lo"}).succeeded().out
    lines = {line.split()[0]: line for line in report.splitlines() if line}
    assert "2 x Simulated910B" in lines["npu"] and "bf16-mixed" in lines["precisions"] and "ok" in lines["collective"]
    assert " ok: " in lines["transformer"] and "native_layer_norm" in lines["transformer"]
    assert "empty_strided" not in lines["transformer"]


def test_doctor_spots_a_version_mismatch(tmp_path):
    (tmp_path / "torch_npu-2.1.0.dist-info").mkdir()
    (tmp_path / "torch_npu-2.1.0.dist-info/METADATA").write_text("Name: torch-npu\nVersion: 2.1.0\n")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('undefined symbol')")
    result = run("doctor", "--accelerator", "npu", env={"PYTHONPATH": str(tmp_path)})
    assert result.codes == [1] and "torch-npu 2.1.0 does not go with torch" in result.out


@pytest.mark.parametrize("theirs", [None, "2.1.0"])
def test_the_advised_install_command_holds_torch_at_the_installed_version(theirs, monkeypatch):
    def version(package):
        if (found := {"torch": "2.13.1+cpu", "torch-npu": theirs}[package]) is None:
            raise importlib.metadata.PackageNotFoundError
        return found

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(runtime, "is_installed", lambda: theirs is not None)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "torch==2.13.1+cpu" in shlex.split(runtime._import_problem.__wrapped__().partition("pip install")[2])


def test_score_takes_the_npu():
    np.savez("a.npz", np.random.default_rng(0).integers(256, size=(5, 3, 8, 8), dtype=np.uint8))
    run("score", "a.npz", "a.npz", "--extractor=pixels", "--device=npu:1", env=rig.simulated()).succeeded()
