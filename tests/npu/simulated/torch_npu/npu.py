"""`torch.npu`. The calls that start the real runtime mark this one as started."""

import contextlib
import os
import types

import torch

from torch_npu.scaler import GradScaler

_ops = torch.ops.simulated_npu
_started_in = None
amp = types.SimpleNamespace(GradScaler=GradScaler)
utils = types.SimpleNamespace(is_support_inf_nan=lambda: True)
calls = []  # Those that have no effect to observe.


def _start():
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize NPU in forked subprocess")
    _started_in = os.getpid()


def _index(device):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    return _ops.current_device() if index is None else index


def device_count():
    return int(os.environ.get("SIMULATED_NPU_COUNT", "2"))


def is_available():
    return device_count() > 0


def is_initialized():
    return _started_in == os.getpid()


def set_device(device):
    _start()
    _ops.set_device(_index(device))


def current_device():
    _start()
    return _ops.current_device()


@contextlib.contextmanager
def device(which):
    before = current_device()
    set_device(which)
    try:
        yield
    finally:
        set_device(before)


def get_device_name(device_name=None):
    return f"Simulated{os.environ.get('SIMULATED_NPU_CHIP', '910B')}"


def is_bf16_supported(including_emulation=False):
    _start()
    return not get_device_name().endswith("910A")


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16] if is_bf16_supported() else [torch.float16]


def set_compile_mode(jit_compile=False):
    calls.append(f"jit_compile={jit_compile}")


def empty_cache():
    calls.append("empty_cache")


def synchronize(device=None):
    _start()


class Stream:
    """All work is done at once here, so streams only note what they are asked."""

    def __init__(self, device=None):
        _start()

    def wait_stream(self, other):
        calls.append("wait_stream")


current_stream = Stream


def stream(chosen):
    return contextlib.nullcontext()


torch.Tensor.record_stream = lambda tensor, stream: calls.append("record_stream")


def memory_stats(device=None):
    return dict(zip(("allocated_bytes.all.current", "allocated_bytes.all.peak"), _ops.memory(), strict=True))


def mem_get_info(device=None):
    total = int(os.environ.get("SIMULATED_NPU_BYTES", 64 << 30))
    return total - _ops.memory()[0], total


def max_memory_allocated(device=None):
    return _ops.memory()[1]


def _is_in_bad_fork():
    return False


def manual_seed(seed):
    _ops.seed(_index(None), seed % 2**63)


def manual_seed_all(seed):
    for index in range(2):
        _ops.seed(index, seed % 2**63)


def get_rng_state(device="npu"):
    _start()
    return _ops.get_state(_index(device))


def set_rng_state(new_state, device="npu"):
    _ops.set_state(_index(device), new_state)
