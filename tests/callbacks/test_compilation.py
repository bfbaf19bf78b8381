"""Compilation, TensorFloat-32, bfloat16 where it is emulated, and pinned batches."""

import pytest
import torch
from pytorch_lightning import Callback, Trainer

from lightning_models import kernels
from lightning_models.callbacks import trainer_arguments
from lightning_models.core import catalog
from tests.commands import call, load, run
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


@pytest.mark.slow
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


CUDA, CUDNN = torch.device("cuda"), torch.backends.cudnn


def _precisions():
    return [holder.fp32_precision for holder in (torch.backends.cuda.matmul, CUDNN.conv, CUDNN.rnn)]


@pytest.mark.slow
@pytest.mark.parametrize("enabled", [False, True])
def test_tensor_float32_holds_inside_its_block_alone_beside_the_programs_own_choice(enabled):
    call(_round_beside_the_programs_choice, enabled).succeeded()


def _round_beside_the_programs_choice(enabled):
    torch.backends.cuda.matmul.fp32_precision, CUDNN.conv.fp32_precision = "tf32", "ieee"
    before = _precisions()
    with kernels.tensor_float32(CUDA, enabled):
        assert _precisions() == ["tf32" if enabled else "ieee"] * 3
    assert _precisions() == before


def _on_a_gpu(switch):
    return lambda device, *rest: switch(CUDA, *rest)


@pytest.mark.parametrize(
    ("name", "options", "is_tuned"),
    [("waveglow", {}, True), ("waveglow", {"benchmark": False}, False), ("postnet", {}, False)],
)
def test_cudnn_rounds_and_times_its_algorithms_in_training_steps_alone(name, options, is_tuned, tmp_path, monkeypatch):
    for switch in ("tensor_float32", "exact_convolutions", "tuned_convolutions"):
        monkeypatch.setattr(kernels, switch, _on_a_gpu(getattr(kernels, switch)))
    seen, before = {}, _precisions()

    class Look(Callback):
        def on_before_backward(self, *_):
            seen["training"] = CUDNN.conv.fp32_precision, CUDNN.benchmark

        def on_validation_batch_start(self, *_, **__):
            seen["scoring"] = CUDNN.conv.fp32_precision, CUDNN.benchmark

    (kit := kit_for(name)).write_data(tmp_path / "data")
    model, datamodule = kit.build(tmp_path / "data")
    options = {"accelerator": "cpu", "max_steps": 1, "limit_val_batches": 1, "callbacks": Look(), **options}
    Trainer(**trainer_arguments(model, tmp_path / "run", **options)).fit(model, datamodule)
    assert seen == {"training": ("tf32", is_tuned), "scoring": ("ieee", False)}
    assert _precisions() == before
