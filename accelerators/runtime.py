"""Finding torch-npu, CANN and a device, and saying which of them is missing."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
from typing import Any

import torch

from lightning_models.errors import LightningModelsError


class NPUUnavailableError(LightningModelsError, RuntimeError):
    """An NPU was asked for, and torch-npu, CANN or the device is missing."""


def is_installed() -> bool:
    return importlib.util.find_spec("torch_npu") is not None


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _install_command() -> str:
    """torch-npu pins torch's patch version. With the installed torch named too, pip stops where it would replace it."""
    return f"pip install 'torch=={importlib.metadata.version('torch')}' 'torch-npu=={_series(torch.__version__)}.*'"


def version_mismatch() -> str | None:
    """What is wrong with the installed pair of torch and torch-npu, if anything."""
    try:
        theirs = importlib.metadata.version("torch-npu")
    except importlib.metadata.PackageNotFoundError:
        return None
    if _series(theirs) == _series(torch.__version__):
        return None
    return (
        f"torch-npu {theirs} does not go with torch {torch.__version__}. Their first two numbers must be equal: "
        f"{_install_command()}"
    )


@functools.cache  # A failed import is slow, and leaves modules half loaded.
def _import_problem() -> str | None:
    other_build = torch.version.cuda and (
        f"torch-npu needs the CPU build of torch, but {torch.__version__} is for CUDA. Use an environment with that."
    )
    if not is_installed():
        missing = f"torch-npu is not installed. Install the Ascend driver and CANN, and then: {_install_command()}"
        return other_build or missing
    if mismatch := version_mismatch():
        return mismatch
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # A bad CANN environment raises a bare Exception.
        reason = str(error).strip().partition("\n")[0]
        return other_build or (
            f"torch-npu is installed, but CANN does not load ({reason}). Install the CANN toolkit and kernels, and run "
            "`source /usr/local/Ascend/ascend-toolkit/set_env.sh` in this shell."
        )
    return None


def problem() -> str | None:
    """Why no NPU can be used, or None if one can. This does not start the device's runtime, so forking stays safe."""
    if found := _import_problem():
        return found
    if importlib.import_module("torch_npu").npu.device_count() > 0:
        return None
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    hint = "" if visible is None else f" ASCEND_RT_VISIBLE_DEVICES is {visible!r}; it must list cards in rising order."
    return (
        "torch-npu and CANN load, but there is no device. Check that `npu-smi info` lists one and, in a container, "
        f"that /dev/davinci* is mapped in.{hint}"
    )


def torch_npu() -> Any:
    """The `torch_npu` module, once it is known to have a device."""
    if found := problem():
        raise NPUUnavailableError(f"No Ascend NPU can be used: {found}")
    return importlib.import_module("torch_npu")
