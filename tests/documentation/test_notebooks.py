import re
from itertools import chain
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from lightning_models.core import catalog
from tests.commands import ROOT, assert_same_weights, load

pytestmark = pytest.mark.slow

_SHOWN = {"transformer": {"image/png"}, "biggan": {"image/png"}}  # The others also show audio players.


def _example(name):
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", 4)
    notebook.cells[1].source, count = re.subn(r'(RUN, STEPS = ".*"), \d+', r"\1, 20", notebook.cells[1].source)
    assert count == 1
    return notebook


def _execute(notebook, **options):
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(Path.cwd())}}, **options).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def _kinds(outputs):
    return {kind for output in outputs for kind in output.get("data", ())}


@pytest.mark.parametrize("name", catalog.model_names())
def test_an_example_trains_and_shows_its_results(name, tmp_path):
    """Each notebook also asserts that its loss by hand is the model's."""
    _, batch, _, *results = _execute(_example(name))
    assert load(tmp_path / "runs" / name, "best")["global_step"] == 20
    assert batch and all(results) and _SHOWN.get(name, {"image/png", "text/html"}) <= _kinds(chain(batch, *results))


_SETUP = """
import os, signal, torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback
from lightning_models.callbacks import trainer_arguments
from tests.kits import kit_for
from pathlib import Path

def new(name):
    if not Path(name).exists():
        kit_for(name).write_data(Path(name))
    torch.manual_seed(0)
    return kit_for(name).build(name)

def fit(model, data, folder, steps, **options):
    arguments = trainer_arguments(model, folder, accelerator="cpu", max_steps=steps, limit_val_batches=1, **options)
    Trainer(**arguments).fit(model, data, ckpt_path="last")

stop = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.global_step == 3 and os.kill(os.getpid(), 2))
"""


def _session(*sources):
    cells = [f"import sys; sys.path.append({str(ROOT)!r})", _SETUP, *sources]
    outputs = _execute(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), allow_errors=True)
    return [[output for output in cell if output.output_type == "error"] for cell in outputs]


def test_one_kernel_fits_twice_and_goes_on_after_an_interrupted_cell(tmp_path):
    cells = []
    for name in catalog.model_names():
        cells.append(f"fit(*new('{name}'), '{name} whole', 8); both = new('{name}')")
        cells.append(f"fit(*both, '{name} parts', 8, callbacks=stop)")
        cells.append(f"fit(*both, '{name} parts', 5); fit(*both, '{name} parts', 8)")
    errors = _session(*cells)[2:]
    assert [[error.ename for error in cell] for cell in errors] == [[], ["RunInterrupted"], []] * 5, errors
    for name in catalog.model_names():
        assert_same_weights(load(tmp_path / f"{name} parts"), load(tmp_path / f"{name} whole"))


def test_ddp_notebook_works_after_the_kernel_has_used_its_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    cells = ["torch.randn(1_000_000).exp()"]
    for name in catalog.model_names():
        cells.append(f"""
model, data = new('{name}')
fit(model, data, '{name} run', 3, strategy='ddp_notebook', devices=2)
saved = type(model).load_from_checkpoint('{name} run/checkpoints/last.ckpt')
assert kit_for('{name}').infer(model, [1]) == kit_for('{name}').infer(saved, [1])
""")
    assert not any(errors := _session(*cells)), errors
