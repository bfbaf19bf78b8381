"""Building the simulated NPU and the real torch-npu wheel's surroundings, each once, in a folder that git ignores."""

import functools
import importlib
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import cpp_extension

from lightning_models.files.cache import cached_folder, digest, file_digest

SIMULATED = Path(__file__).parent / "simulated"
_BUILDS = Path(__file__).parents[2] / ".rig_cache"
_RECIPE = digest(file_digest(Path(__file__)), torch.__version__)
_CANN_LIBRARIES = ("hccl", "ascendcl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
_CANN_FUNCTIONS = {  # Those that must answer, or that the wheel looks up only when it needs them.
    "aclrtGetDeviceCount": '(int* n) { *n = getenv("EMPTY_CANN_HAS_DEVICE") != NULL; return 0; }',
    "aclrtSetOpWaitTimeout": "() { return 0; }",
}


def _run(*command):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def simulated():
    """The environment in which `import torch_npu` gives the simulated device."""
    if shutil.which("g++") is None and not os.environ.get("CI"):
        pytest.skip("the simulated NPU is built with g++")
    source, libraries = SIMULATED / "device.cpp", Path(torch.__file__).parent / "lib"

    def build(folder):
        includes = [f"-isystem{path}" for path in cpp_extension.include_paths()]
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        links = [f"-L{libraries}", "-lc10", "-ltorch_cpu"]
        _run("g++", "-std=c++20", "-shared", "-fPIC", abi, *includes, source, *links, "-o", folder / "device.so")
        (folder / "torch_npu-0.dist-info").mkdir()  # As with the real wheel, `import torch` loads it.
        (folder / "torch_npu-0.dist-info/METADATA").write_text(f"Name: torch-npu\nVersion: {torch.__version__}\n")
        (folder / "torch_npu-0.dist-info/entry_points.txt").write_text("[torch.backends]\nnpu = torch_npu:autoload\n")

    folder = cached_folder(_BUILDS / f"simulated-{digest(file_digest(source), _RECIPE)}", build)
    return {"SIMULATED_NPU_LIBRARY": str(folder / "device.so"), "PYTHONPATH": f"{SIMULATED}{os.pathsep}{folder}"}


@functools.cache
def real_wheel():
    """Where the real torch-npu is installed, apart from our environment, and where its empty CANN libraries are."""
    version = torch.__version__.partition("+")[0]

    def build(folder):
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", f"torch-npu=={version}")
        binaries = [*folder.glob("site/torch_npu/lib/*.so"), *folder.glob("site/torch_npu/_C*.so")]
        undefined = _run("nm", "--dynamic", "--undefined-only", *binaries)
        names = set(re.findall(r" U ((?:acl|Hccl|rt[A-Z]|Msprof|_ZN2ge|_ZNK2ge|_ZN\w*aclrt|_Z\d+acl)\w*)", undefined))
        bodies = dict.fromkeys(names, "() { return 0; }") | _CANN_FUNCTIONS
        source = "".join(f"long {name}{body}\n" for name, body in bodies.items())
        (folder / "empty.c").write_text(f"#include <stdlib.h>\n{source}")
        for part in ("runtime", "compiler"):  # The wheel checks that these exist.
            (folder / "cann" / part).mkdir(parents=True)
        for name in _CANN_LIBRARIES:
            _run("gcc", "-shared", "-fPIC", folder / "empty.c", "-o", folder / "cann" / f"lib{name}.so")

    folder = cached_folder(_BUILDS / f"wheel-{_RECIPE}", build)
    return folder / "site", folder / "cann"


def cann_home(present):
    """The variables that CANN's `set_env.sh` would set."""
    folder = str(real_wheel()[1])
    return {"ASCEND_HOME_PATH": folder, "ASCEND_OPP_PATH": folder} if present else {}


def _combine(tensors):
    """Make `tensors` views of one flat buffer, and return it."""
    if not tensors:
        return None
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.data = part.view_as(tensor)
    return flat


def borrow_huaweis_python():
    """Run the real wheel's scaler and fused optimisers on the simulated device, and return their `optim` module."""
    import torch_npu

    def stand_in(name, folder=None, **members):
        module = sys.modules[f"torch_npu.{name}"] = types.ModuleType(f"torch_npu.{name}")
        vars(module).update(members, __path__=[str(real_wheel()[0] / "torch_npu" / folder)] if folder else [])
        return module

    def part(flat, start, size):
        return None if flat is None else flat[start : start + size]

    stand_in("utils", npu_combine_tensors=_combine, get_part_combined_tensor=part)
    stand_in("utils._error_code", ErrCode=mock.Mock(), pta_error=str)
    stand_in("npu.amp", "npu/amp")
    stand_in("npu.amp.common", amp_definitely_not_available=lambda: False)
    torch_npu.get_npu_format = lambda tensor: 0
    torch.Tensor.storage = lambda tensor: types.SimpleNamespace(size=tensor.numel)
    torch_npu.npu.amp.GradScaler = importlib.import_module("torch_npu.npu.amp.grad_scaler").GradScaler
    optim = stand_in("optim", "optim")
    optim.NpuFusedAdam = importlib.import_module("torch_npu.optim.npu_fused_adam").NpuFusedAdam
    optim.NpuFusedSGD = importlib.import_module("torch_npu.optim.npu_fused_sgd").NpuFusedSGD
    return optim
