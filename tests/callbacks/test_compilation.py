"""Compilation, TensorFloat-32, bfloat16 where it is emulated, and pinned batches."""

import pytest
import torch
from pytorch_lightning import Callback, Trainer

from lightning_models import catalog, kernels
from lightning_models.callbacks import trainer_arguments
from tests.commands import load, run
from tests.kits import kit_for


@pytest.fixture(params=catalog.model_names())
def tiny(request, tmp_path):
    """Builds a tiny model, always from the same seed, and its datamodule."""
    (kit := kit_for(request.param)).write_data(tmp_path / "data")

    def build(**changes):
        torch.manual_seed(0)
        undropped = {"dropout": 0} if kit.name == "transformer" else {}  # Compiled code draws other numbers.
        return kit.build(tmp_path / "data", **undropped | changes)

    return build


def _fit(model, datamodule, folder, **options):
    arguments = trainer_arguments(model, folder, accelerator="cpu", max_steps=2, limit_val_batches=0, **options)
    Trainer(**arguments).fit(model, datamodule)
    return load(folder)["state_dict"]


@pytest.mark.heavy
def test_a_compiled_run_gives_the_keys_and_weights_of_an_eager_one(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    torch.compiler.reset()
    sgd = {"optimizer": {"name": "sgd", "lr": 0.01}}
    eager, compiled = (_fit(*tiny(**sgd), tmp_path / str(flag), compile=flag) for flag in (False, True))
    assert any((tmp_path / "kernels").rglob("*.so")) and list(compiled) == list(eager)
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-4)


class CheckPinning(Callback):
    def on_train_start(self, trainer, pl_module):
        tensors = list(filter(torch.is_tensor, next(iter(trainer.train_dataloader))))
        assert len(tensors) >= 2 and all(tensor.is_pinned() for tensor in tensors)
        print("pinned")


@pytest.mark.parametrize("name", catalog.model_names())
def test_every_tensor_of_a_training_batch_gets_pinned(name, tmp_path):
    (kit := kit_for(name)).write_data(tmp_path / "data")
    flags = [f"--trainer.callbacks+={__name__}.CheckPinning", "--trainer.max_steps=1", "--trainer.limit_val_batches=0"]
    assert "pinned" in run("fit", *kit.flags("data"), *flags, device="simulated").succeeded().out


@pytest.mark.parametrize("is_native", [False, True])
def test_asking_for_emulated_bfloat16_warns(is_native, tmp_path, monkeypatch, messages):
    monkeypatch.setattr(kernels, "has_bfloat16", lambda device: is_native)
    (kit := kit_for("transformer")).write_data(tmp_path / "data")
    _fit(*kit.build(tmp_path / "data"), tmp_path / "run", precision="bf16-mixed")
    assert any("bfloat16" in message for message in messages) != is_native


@pytest.mark.parametrize("enabled", [False, True])
def test_tensor_float32_holds_inside_its_block_alone(enabled):
    def allowed():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = allowed()
    with kernels.tensor_float32(torch.device("cuda"), enabled):
        assert allowed() == (enabled, enabled)
    assert allowed() == before
