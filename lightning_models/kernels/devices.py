"""What each kind of device is good at."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

_Batch = TypeVar("_Batch")


def compute_dtype(values: Tensor) -> torch.dtype:
    """The type in which autocast would multiply `values`."""
    kind = values.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype


def without_autocast(values: Tensor) -> torch.autocast:
    """A block in which float32 stays float32 on the device of `values`."""
    return torch.autocast(values.device.type, enabled=False)


def autocast_for(part: nn.Module) -> AbstractContextManager[object]:
    """A block in which float32 values may meet a network whose `part` has weights in 16 bits."""
    weight = min(part.parameters(), key=Tensor.element_size)
    return torch.autocast(weight.device.type, weight.dtype) if weight.element_size() == 2 else nullcontext()


def as_input_of(network: nn.Module, values: Tensor) -> Tensor:
    """In float64 for a network that is, and otherwise in float32."""
    return values.to(torch.promote_types(next(network.parameters()).dtype, torch.float32))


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


class _Flags:
    """Some of torch's flags. They hold for the whole process, and the blocks of several threads end in any order."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self._read, self._write, self._lock = read, write, threading.Lock()
        self._wanted: dict[object, Any] = {}  # The program's own value, and then each open block's.

    @contextmanager
    def set_to(self, value: object) -> Iterator[None]:
        with self._lock:
            self._wanted = self._wanted or {None: self._read()}
            self._wanted[block := object()] = value
            self._write(value)
        try:
            yield
        finally:
            with self._lock:
                del self._wanted[block]
                self._write(next(reversed(self._wanted.values())))
                if len(self._wanted) == 1:
                    self._wanted.clear()


def _flag(holder: object, name: str) -> _Flags:
    return _Flags(functools.partial(getattr, holder, name), functools.partial(setattr, holder, name))


def _read_cudnn_precision() -> tuple[bool, str, str]:
    """The older flag `allow_tf32` raises when it is read, unless the two newer ones agree with it."""
    newer = _CUDNN.conv.fp32_precision, _CUDNN.rnn.fp32_precision
    _CUDNN.conv.fp32_precision = _CUDNN.rnn.fp32_precision = "tf32"
    try:
        return _CUDNN.allow_tf32, *newer
    except RuntimeError:
        return False, *newer
    finally:
        _CUDNN.conv.fp32_precision, _CUDNN.rnn.fp32_precision = newer


def _write_cudnn_precision(flags: tuple[bool, str, str]) -> None:
    _CUDNN.allow_tf32, _CUDNN.conv.fp32_precision, _CUDNN.rnn.fp32_precision = flags


_CUDNN: Any = torch.backends.cudnn
_CONVOLUTIONS = _Flags(_read_cudnn_precision, _write_cudnn_precision)
_PRODUCTS, _BENCHMARK = _flag(torch.backends.cuda.matmul, "fp32_precision"), _flag(_CUDNN, "benchmark")
_ROUNDED, _EXACT = (True, "tf32", "tf32"), (False, "ieee", "ieee")


@contextmanager
def tensor_float32(device: torch.device, enabled: bool) -> Iterator[None]:
    """Whether a CUDA device may round float32 to a 10-bit mantissa in products and convolutions."""
    with ExitStack() as flags:
        if device.type == "cuda":
            flags.enter_context(_PRODUCTS.set_to("tf32" if enabled else "ieee"))
            flags.enter_context(_CONVOLUTIONS.set_to(_ROUNDED if enabled else _EXACT))
        yield


def exact_convolutions(device: torch.device) -> AbstractContextManager[None]:
    """cuDNN rounds float32 unless it is told not to. Products are exact unless the user has asked otherwise."""
    return _CONVOLUTIONS.set_to(_EXACT) if device.type == "cuda" else nullcontext()


def default_convolutions() -> AbstractContextManager[None]:
    """For torch's exporter. On any device it reads cuDNN's older flag, which a program's own settings may forbid."""
    return _CONVOLUTIONS.set_to(_ROUNDED)


def tuned_convolutions(device: torch.device, enabled: bool) -> AbstractContextManager[None]:
    """If `enabled`, cuDNN times its algorithms for each new shape, which pays where the shapes repeat."""
    return _BENCHMARK.set_to(True) if enabled and device.type == "cuda" else nullcontext()


def log_abs_det(matrices: Tensor) -> Tensor:
    """Of small [..., size, size]. MPS has no kernel for its gradient."""
    logarithms: Tensor = torch.linalg.slogdet(matrices.cpu() if matrices.is_mps else matrices).logabsdet
    return logarithms.to(matrices.device)


def runs_behind_host(device: torch.device) -> bool:
    """Whether work is queued for it, so that reading a value means waiting for all of that."""
    return device.type != "cpu"


def has_channels_last(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def scratch_elements(device: torch.device) -> int:
    """How large a temporary should be when work is done in chunks: cache-sized on a CPU, launch-bound elsewhere."""
    return 1 << (21 if device.type == "cpu" else 27)


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def can_pin_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


def on_device(values: list[int] | np.ndarray, device: torch.device) -> Tensor:
    """Indexing by a list would make the host wait for the device."""
    return to_device(torch.from_numpy(np.ascontiguousarray(values)), device)


def to_device(values: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values.to(device, dtype)`, which from the host does not wait for the work that the device has queued."""
    values = values.to(dtype or values.dtype)
    if values.is_cpu and can_pin_memory(device):
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


@functools.cache
def _copying_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def copy_ahead(batch: _Batch, device: torch.device) -> _Batch:
    """`batch` with its pinned tensors on the device. They travel while it still works on the batches before."""
    module, side = torch.get_device_module(device), _copying_stream(device)
    main = module.current_stream(device)

    def move(values: Tensor) -> Tensor:
        with module.stream(side):
            moved = values.to(device, non_blocking=True)
        moved.record_stream(main)  # Otherwise its memory could go to the next copy while it is still being read.
        return moved

    batch = apply_to_collection(batch, Tensor, move)
    main.wait_stream(side)
    return batch


def device_memory_bytes(device: torch.device) -> int | None:
    """All that a GPU or an NPU has. What is free changes, and results should not change with it."""
    ask = getattr(torch.get_device_module(device), "mem_get_info", None) if runs_behind_host(device) else None
    return None if ask is None else int(ask(device)[1])


def peak_memory_bytes(device: torch.device) -> int | None:
    """The most memory that tensors have held on an accelerator, or that the process has held on the CPU."""
    if device.type != "cpu":
        measure = getattr(torch.get_device_module(device), "max_memory_allocated", None)
        return measure(device) if measure else None
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
