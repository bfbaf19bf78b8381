"""Every test in this folder runs for every model that the catalog lists."""

import pytest

from lightning_models import catalog
from tests.commands import run
from tests.kits import kit_for


@pytest.fixture(scope="session", params=catalog.model_names())
def kit(request):
    return kit_for(request.param)


@pytest.fixture(scope="session")
def data(kit, tmp_path_factory):
    folder = tmp_path_factory.mktemp(kit.name) / "data"
    kit.write_data(folder)
    return folder


@pytest.fixture(scope="session")
def fit(kit, data):
    """Run the tiny model's `fit` into a folder."""

    def fit(run_dir, *flags, steps=6, data_dir=data, **options):
        limits = ["--trainer.max_steps", steps, "--trainer.limit_val_batches", 1, "--trainer.log_every_n_steps", 1]
        return run("fit", *kit.flags(data_dir), *limits, "--trainer.default_root_dir", run_dir, *flags, **options)

    return fit


@pytest.fixture(scope="session")
def trained(fit, tmp_path_factory):
    """A finished run's folder, which tests must not change."""
    folder = tmp_path_factory.mktemp("trained")
    fit(folder, steps=120).succeeded()
    return folder


@pytest.fixture(scope="session")
def best(trained):
    return trained / "checkpoints" / "best.ckpt"
