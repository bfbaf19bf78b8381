"""The real torch-npu, installed apart. Over empty CANN libraries it imports, but computes nothing."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.commands import ROOT
from tests.npu import rig
from tests.npu.plain import on_simulated_npu
from tests.npu.test_plugin import check_checkpoints_move, check_fused_optimizers, check_loss_scaling

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or torch.version.cuda is not None,
        reason="torch-npu needs Linux and the CPU build of torch",
    ),
]

# Each name that we use, with arguments that it must accept.
CALLS = {
    "npu.amp.GradScaler": "init_scale=1",
    "npu.device_count": "",
    "npu.empty_cache": "",
    "npu.get_device_name": "0",
    "npu.get_rng_state": "0",
    "npu.is_bf16_supported": "including_emulation=False",
    "npu.is_initialized": "",
    "npu.manual_seed": "0",
    "npu.max_memory_allocated": "0",
    "npu.memory_stats": "0",
    "npu.set_compile_mode": "jit_compile=False",
    "npu.set_device": "0",
    "npu.set_rng_state": "0, 0",
    "optim.NpuFusedAdam": "[], betas=0, eps=0, amsgrad=0",
    "optim.NpuFusedAdamW": "[], betas=0, eps=0, amsgrad=0",
    "optim.NpuFusedSGD": "[], momentum=0, nesterov=0",
    "profiler.profile": "activities=[], record_shapes=True",
    "profiler.profile.export_chrome_trace": "0, ''",
    "profiler.profile.start": "0",
    "profiler.profile.stop": "0",
}


def _python(*args, cann, **env):
    site, libraries = rig.real_wheel()
    env |= os.environ | {"PYTHONPATH": str(site), "LD_LIBRARY_PATH": str(libraries) if cann else ""}
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env | rig.cann_home(cann))


def test_every_name_that_we_use_exists_and_takes_our_arguments():
    source = "".join(path.read_text() for path in (ROOT / "accelerators").glob("*.py"))
    used = set(re.findall(r"(?<![\w-])(npu\.[\w.]+)\(", source))
    assert len(used) > 8 and used <= CALLS.keys()
    checks = [f"inspect.signature(torch_npu.{name}).bind({arguments})" for name, arguments in CALLS.items()]
    checks += [
        "assert torch_npu.profiler.ProfilerActivity.CPU != torch_npu.profiler.ProfilerActivity.NPU",
        "assert torch.distributed.Backend.default_device_backend_map['npu'] == 'hccl'",
        "assert 'torch_npu' in torch._C._dispatch_dump('aten::_has_compatible_shallow_copy_type')",  # Keeps tying.
        "assert torch.get_device_module('npu') is torch_npu.npu",
        "assert 'no device' in runtime.problem() and not torch_npu.npu.is_initialized(), runtime.problem()",
    ]
    imports = "import inspect, torch, torch_npu; from lightning_models.accelerators import runtime"
    result = _python("-c", "\n".join([imports, *checks]), cann=True)
    assert result.returncode == 0, result.stderr


_SET_UP = """
import torch, torch.distributed as dist
from pytorch_lightning import Trainer
from lightning_models.core import distributed
from lightning_models.accelerators import NPUAccelerator

NPUAccelerator.setup_device = lambda *_: None  # It starts the runtime, which empty libraries cannot.
Trainer(accelerator="npu", strategy="npu_ddp", devices=1, logger=False).strategy.setup_environment()
assert type(dist.group.WORLD._get_backend(torch.device("npu"))).__name__ == "ProcessGroupHCCL"
with distributed.all_ranks_together():
    assert distributed.from_all_ranks("value") == ["value"] and distributed.largest_over_ranks(3) == [3]
assert dist.get_backend(distributed.host_group()) == "gloo"
"""


def test_the_strategy_sets_up_the_real_hccl_and_the_ranks_talk_through_the_host_beside_it():
    result = _python("-c", _SET_UP, cann=True, EMPTY_CANN_HAS_DEVICE="1", GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


@pytest.mark.parametrize(("cann", "words"), [(False, "CANN does not load"), (True, "no device")])
def test_the_command_line_says_what_is_missing(cann, words):
    result = _python(
        "-m", "lightning_models", "fit", "--config=transformer/demo", "--trainer.accelerator=npu", cann=cann
    )
    assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr, result.stderr


@on_simulated_npu()
def test_huaweis_own_scaler_and_fused_optimizers_on_the_simulated_device():
    optim = rig.borrow_huaweis_python()
    check_loss_scaling()
    check_checkpoints_move()
    check_fused_optimizers(optim)
