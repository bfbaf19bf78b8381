import pytest
import torch

from lightning_models import BigGAN

TINY = {"resolution": 32, "g_channels": 2, "d_channels": 2, "z_size": 8, "embedding_size": 4, "previews": 0}
TINY |= {"extractor": "pixels"}
QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def tiny(**settings):
    torch.manual_seed(0)
    return BigGAN(**TINY | {"classes": ["cat", "dog", "1"]} | settings)


@pytest.fixture
def model():
    return tiny()
