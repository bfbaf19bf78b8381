"""Programs that say `import lightning`. The choice is made once in a process, so each has a new one."""

import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_models import Transformer
from lightning_models.core import framework
from tests.commands import ROOT

_PROGRAM = """
import sys
from pathlib import Path

import lightning as L

import lightning_models.accelerators as npu
from lightning_models.core import catalog
from lightning_models.callbacks import trainer_arguments
from lightning_models.cli import CLI
from tests.kits import kit_for

for name in catalog.model_names():
    (kit := kit_for(name)).write_data(Path(name))
    for steps in (1, 2):
        model, datamodule = kit.build(name)
        options = {"max_steps": steps, "limit_val_batches": 1, "callbacks": L.pytorch.callbacks.LearningRateMonitor()}
        trainer = L.Trainer(**trainer_arguments(model, f"runs/{name}", accelerator="cpu", **options))
        trainer.fit(model, datamodule, ckpt_path="last")
    assert isinstance(model, L.LightningModule) and isinstance(datamodule, L.LightningDataModule)
flags = ["--config=postnet/demo", "--trainer.callbacks+=lightning.pytorch.callbacks.LearningRateMonitor"]
assert isinstance(CLI(args=flags, run=False).trainer, L.Trainer)
assert "npu" in L.pytorch.accelerators.AcceleratorRegistry and issubclass(npu.NPUPrecision, L.pytorch.plugins.Precision)
assert "npu_ddp" in L.pytorch.strategies.StrategyRegistry
"""
_BASE = "from lightning_models import PostNet; print(PostNet(channels=8).__class__.__mro__[-6:])"


def _python(*args, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=environment)


def test_each_name_is_the_one_that_type_checkers_see():
    block = next(node for node in ast.parse(Path(framework.__file__).read_text()).body if isinstance(node, ast.If))
    for line in block.body:
        for name in (alias.name for alias in line.names):
            assert getattr(framework, name) is getattr(importlib.import_module(line.module), name), name


@pytest.mark.slow
def test_a_program_that_imports_lightning_first_works_and_its_files_open_in_the_default():
    result = _python("-c", _PROGRAM)
    assert result.returncode == 0, result.stderr
    assert Transformer.load_from_checkpoint("runs/transformer/checkpoints/last.ckpt").translate(["one"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "stated", "chosen", "cure"),
    [
        (f"import lightning, pytorch_lightning; {_BASE}", "", "pytorch_lightning", "PACKAGE=lightning"),
        (
            f"import lightning, lightning_models.postnet, pytorch_lightning; {_BASE}",
            "",
            "lightning",
            "PACKAGE=pytorch_",
        ),
        (f"import pytorch_lightning; {_BASE}", "lightning", "lightning", None),
    ],
)
def test_a_program_with_both_is_told_the_cure_unless_it_has_chosen(program, stated, chosen, cure):
    result = _python("-c", program, LIGHTNING_MODELS_PACKAGE=stated)
    assert f"'{chosen}." in result.stdout, result.stderr
    assert cure in result.stderr if cure else "LIGHTNING_MODELS_PACKAGE" not in result.stderr


@pytest.mark.slow
def test_the_command_line_names_the_cure_for_a_class_of_the_other_package(tmp_path):
    (tmp_path / "own.py").write_text("import lightning as L\nclass Own(L.LightningModule): ...")
    for flags in (["--model=own.Own"], ["-c=postnet/demo", "--trainer.callbacks+=lightning.pytorch.callbacks.Timer"]):
        assert "LIGHTNING_MODELS_PACKAGE=lightning" in _python("-m", "lightning_models", "fit", *flags).stderr
