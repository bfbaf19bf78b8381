"""Compilation, TensorFloat-32, bfloat16 where it is emulated, and pinned batches."""

import functools

import pytest
import torch
from pytorch_lightning import Trainer
from torch.utils.data._utils.pin_memory import pin_memory

from lightning_models import catalog, kernels
from lightning_models.callbacks import trainer_arguments
from tests.commands import load
from tests.kits import kit_for


@pytest.fixture(params=catalog.model_names())
def tiny(request, tmp_path):
    """Builds a tiny model, always from the same seed, and its datamodule."""
    (kit := kit_for(request.param)).write_data(tmp_path / "data")

    def build(**changes):
        torch.manual_seed(0)
        return kit.build(tmp_path / "data", **changes)

    return build


def _fit(model, datamodule, folder, **options):
    arguments = trainer_arguments(model, folder, accelerator="cpu", max_steps=2, limit_val_batches=0, **options)
    Trainer(**arguments).fit(model, datamodule)
    return load(folder)["state_dict"]


def test_a_compiled_run_gives_the_keys_and_weights_of_an_eager_one(tiny, tmp_path, monkeypatch):
    graphs = []  # Tracing is what our code must allow. Generating C++ from the graphs would take minutes.
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(kernels, "dropout", lambda values, *_: values)  # Compiled code draws other numbers.
    torch.compiler.reset()
    sgd = {"optimizer": {"name": "sgd", "lr": 0.01}}
    eager, compiled = (_fit(*tiny(**sgd), tmp_path / str(flag), compile=flag) for flag in (False, True))
    assert graphs and list(compiled) == list(eager)
    torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-4)


def test_every_tensor_of_a_training_batch_gets_pinned(tiny, monkeypatch):
    model, datamodule = tiny()
    Trainer(accelerator="cpu", max_steps=0, logger=False, enable_checkpointing=False).fit(model, datamodule)
    datamodule.setup("fit")
    batch, pinned = next(iter(datamodule.train_dataloader())), []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor) or tensor)
    assert type(pin_memory(batch)) is type(batch)
    assert len(pinned) == sum(map(torch.is_tensor, batch)) >= 2


@pytest.mark.parametrize("is_native", [False, True])
def test_asking_for_emulated_bfloat16_warns(is_native, tmp_path, monkeypatch, messages):
    monkeypatch.setattr(kernels, "has_bfloat16", lambda device: is_native)
    (kit := kit_for("transformer")).write_data(tmp_path / "data")
    _fit(*kit.build(tmp_path / "data"), tmp_path / "run", precision="bf16-mixed")
    assert any("only emulates bfloat16" in message for message in messages) != is_native


@pytest.mark.parametrize("enabled", [False, True])
def test_tensor_float32_holds_inside_its_block_alone(enabled):
    def allowed():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = allowed()
    with kernels.tensor_float32(torch.device("cuda"), enabled):
        assert allowed() == (enabled, enabled)
    assert allowed() == before
