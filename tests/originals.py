"""Checkpoints as each original saves them, made from the recorded ones."""

import pickle
import shutil

import torch
from safetensors.torch import load_file

from tests.biggan.test_checkpoint_import import write_run
from tests.rawnet2.parity import UNRECORDED

KINDS = ("transformer", "transformer_nvidia", "waveglow", "postnet", "postnet_parakeet", "rawnet2", "biggan")


def write_original(kind, reference, folder):
    """Fill the new `folder`. Gives the path to import, and the settings that it needs."""
    recorded = reference / "parity" / kind.replace("_parakeet", "/parakeet")
    if kind == "biggan":
        return write_run(recorded, folder), {}
    shutil.copytree(recorded, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    if kind == "rawnet2":
        torch.save({"epoch": 1, "model": load_file(folder / "weights.safetensors")}, folder / "model.pt")
        return folder / "model.pt", UNRECORDED
    if kind == "postnet_parakeet":
        arrays = {name: x.numpy() for name, x in load_file(folder / "weights.safetensors").items()}
        (folder / "500.pdparams").write_bytes(pickle.dumps(arrays, 2))
        return folder / "500.pdparams", {}
    return next(folder.glob("checkpoint.*")), {}
