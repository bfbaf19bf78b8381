"""What each kind of device is good at."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


def compute_dtype(values: Tensor) -> torch.dtype:
    """The type in which autocast would multiply `values`."""
    kind = values.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype


def without_autocast(values: Tensor) -> torch.autocast:
    """A block in which float32 stays float32 on the device of `values`."""
    return torch.autocast(values.device.type, enabled=False)


def autocast_for(weight: Tensor) -> AbstractContextManager[object]:
    """A block in which float32 values may meet a network whose `weight` is in 16 bits."""
    return torch.autocast(weight.device.type, weight.dtype) if weight.element_size() == 2 else nullcontext()


def at_least_float32(values: Tensor) -> Tensor:
    return values.float() if values.element_size() < 4 else values


def float32_on_cpu(values: Tensor) -> AbstractContextManager[object]:
    """A block for operators whose 16-bit kernels are slower than float32 on a CPU."""
    return without_autocast(values) if values.is_cpu else nullcontext()


def is_traced() -> bool:
    """Whether a compiler or an exporter is following the code, which must then hold for any shape."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def is_eager_float32_on_cpu(values: Tensor) -> bool:
    """Whether `values` may take a hand-written path, which a compiler or an exporter could not follow."""
    return values.is_cpu and compute_dtype(values) == values.dtype == torch.float32 and not is_traced()


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in it. Emulation is slower than float32."""
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    ask = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return ask is not None and bool(ask(including_emulation=False))


def orthogonalisation_dtype(device: torch.device) -> torch.dtype:
    """Muon's iteration tolerates bfloat16."""
    return torch.bfloat16 if device.type == "cuda" and has_bfloat16(device) else torch.float32


@contextmanager
def tensor_float32(device: torch.device, enabled: bool) -> Iterator[None]:
    """Whether a CUDA device may round float32 to a 10-bit mantissa in products and convolutions."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn] if device.type == "cuda" else []
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = enabled
        yield
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed


def has_channels_last(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def scratch_elements(device: torch.device) -> int:
    """How large a temporary should be when work is done in chunks: cache-sized on a CPU, launch-bound elsewhere."""
    return 1 << (21 if device.type == "cpu" else 27)


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def can_pin_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


def to_device(values: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values.to(device, dtype)`, which from the host does not wait for the work that the device has queued."""
    values = values.to(dtype or values.dtype)
    if values.is_cpu and can_pin_memory(device):
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def peak_memory_bytes(device: torch.device) -> int | None:
    """The most memory that tensors have held on an accelerator, or that the process has held on the CPU."""
    if device.type != "cpu":
        measure = getattr(torch.get_device_module(device), "max_memory_allocated", None)
        return measure(device) if measure else None
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
