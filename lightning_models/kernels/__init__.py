"""Every choice of kernel or precision that depends on the device. Models never test for a device themselves."""

from lightning_models.kernels.convolutions import convolve, convolve_image, in_image_layout, max_pool
from lightning_models.kernels.devices import (
    at_least_float32,
    autocast_for,
    can_pin_memory,
    compute_dtype,
    float32_on_cpu,
    has_bfloat16,
    has_fused_optimizers,
    is_eager_float32_on_cpu,
    is_traced,
    orthogonalisation_dtype,
    peak_memory_bytes,
    scratch_elements,
    tensor_float32,
    to_device,
    without_autocast,
)
from lightning_models.kernels.fourier import filter_frames, power_spectrum
from lightning_models.kernels.int8 import in_int8
from lightning_models.kernels.layers import attend, attention, dropout
from lightning_models.kernels.matmul import Linear, add_linear, add_product_, linear, packing
from lightning_models.kernels.recurrence import onnx_gru, run_grus
from lightning_models.kernels.threads import map_in_threads

__all__ = [
    "Linear",
    "add_linear",
    "add_product_",
    "at_least_float32",
    "attend",
    "attention",
    "autocast_for",
    "can_pin_memory",
    "compute_dtype",
    "convolve",
    "convolve_image",
    "dropout",
    "filter_frames",
    "float32_on_cpu",
    "has_bfloat16",
    "has_fused_optimizers",
    "in_image_layout",
    "in_int8",
    "is_eager_float32_on_cpu",
    "is_traced",
    "linear",
    "map_in_threads",
    "max_pool",
    "onnx_gru",
    "orthogonalisation_dtype",
    "packing",
    "peak_memory_bytes",
    "power_spectrum",
    "run_grus",
    "scratch_elements",
    "tensor_float32",
    "to_device",
    "without_autocast",
]
