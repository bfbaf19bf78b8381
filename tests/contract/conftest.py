"""A test that takes `kit` runs for every model that the catalog lists, unless it is marked to run `on` some."""

import functools
import tempfile
from pathlib import Path

import pytest

from lightning_models.core import catalog
from tests.commands import run
from tests.kits import kit_for


@pytest.fixture(params=catalog.model_names())
def kit(request):
    return kit_for(request.param)


@functools.cache
def _data(kit, root):
    kit.write_data(folder := Path(tempfile.mkdtemp(dir=root), "data"))
    return folder


def _fit(kit, run_dir, *flags, data_dir, steps=6, **options):
    limits = ["--trainer.max_steps", steps, "--trainer.limit_val_batches", 1, "--trainer.log_every_n_steps", 1]
    return run("fit", *kit.flags(data_dir), *limits, "--trainer.default_root_dir", run_dir, *flags, **options)


@functools.cache
def _finished(kit, root, *flags, **options):
    _fit(kit, folder := Path(tempfile.mkdtemp(dir=root)), *flags, data_dir=_data(kit, root), **options).succeeded()
    return folder


@pytest.fixture
def data(kit, tmp_path_factory):
    return _data(kit, tmp_path_factory.getbasetemp())


@pytest.fixture
def fit(kit, data):
    """Run the tiny model's `fit` into a folder."""
    return functools.partial(_fit, kit, data_dir=data)


@pytest.fixture
def finished(kit, tmp_path_factory):
    """Like `fit`, but it gives the folder. Each run is made once, and tests must not change it."""
    return functools.partial(_finished, kit, tmp_path_factory.getbasetemp())


@pytest.fixture
def trained(finished):
    return finished(steps=120)


@pytest.fixture
def best(trained):
    return trained / "checkpoints" / "best.ckpt"
