import pytest
import torch

from lightning_models import Transformer
from lightning_models.transformer import Architecture, TransformerNetwork

TINY = {"dim": 16, "ffn_dim": 32, "heads": 2, "encoder_layers": 2, "decoder_layers": 2}


def tiny_network(ids=23, seed=0, **changes):
    torch.manual_seed(seed)
    return TransformerNetwork(Architecture(**TINY | changes), ids, ids).eval()


@pytest.fixture(scope="session")
def fairseq_folder(reference):
    return reference / "parity" / "transformer"


@pytest.fixture(scope="session")
def nvidia_folder(reference):
    return reference / "parity" / "transformer_nvidia"


@pytest.fixture(scope="session")
def nvidia_model(nvidia_folder):
    return Transformer.from_original(nvidia_folder / "checkpoint.pt")


@pytest.fixture(params=["fairseq", "nvidia"])
def original(request):
    """Each fixture's folder, and its model."""
    return request.getfixturevalue(f"{request.param}_folder"), request.getfixturevalue(f"{request.param}_model")


@pytest.fixture(scope="session")
def fairseq_model(fairseq_folder):
    return Transformer.from_original(fairseq_folder / "checkpoint.pt")
