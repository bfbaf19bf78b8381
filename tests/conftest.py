import logging
import os
from pathlib import Path

import pytest

# Two test processes share two cores, and results must not depend on how many threads a process was given.
os.environ["OMP_NUM_THREADS"] = "1"

from lightning_models.core.reporting import LOGGER


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    import torch

    torch.set_num_threads(1)
    os.environ["LIGHTNING_MODELS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def two_threads():
    import torch

    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _scratch_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def reference():
    """The folder of recorded outputs and real data."""
    folder = os.environ.get("LIGHTNING_MODELS_REFERENCE")
    if not folder:
        pytest.skip("LIGHTNING_MODELS_REFERENCE is not set, so the originals' recorded outputs are not at hand")
    return Path(__file__).parents[1].joinpath(folder)


@pytest.fixture
def messages():
    """What the package says during the test, as a list of strings."""
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    LOGGER.addHandler(handler)
    yield said
    LOGGER.removeHandler(handler)
