"""Every choice of kernel or precision that depends on the device. Models never test for a device themselves."""

from lightning_models.kernels.ascend import avoiding_bfloat16, gelu, leaky_relu_, silu
from lightning_models.kernels.convolutions import convolve, convolve_image, in_image_layout, max_pool
from lightning_models.kernels.decoding import attend_listed, best_sums, log_softmax_
from lightning_models.kernels.devices import (
    at_least_float32,
    autocast_for,
    can_pin_memory,
    compute_dtype,
    copy_ahead,
    device_memory_bytes,
    exact_convolutions,
    float32_on_cpu,
    has_bfloat16,
    has_fused_optimizers,
    is_eager_float32_on_cpu,
    is_traced,
    orthogonalisation_dtype,
    peak_memory_bytes,
    runs_behind_host,
    scratch_elements,
    tensor_float32,
    to_device,
    tuned_convolutions,
    without_autocast,
)
from lightning_models.kernels.fourier import filter_frames, has_fft, power_spectrum
from lightning_models.kernels.int8 import in_int8
from lightning_models.kernels.layers import attend, attention, dropout
from lightning_models.kernels.matmul import Linear, add_linear, add_product_, linear, packing
from lightning_models.kernels.recurrence import onnx_gru, run_grus
from lightning_models.kernels.threads import deal_to_threads, map_in_threads, side_by_side

__all__ = [
    "Linear",
    "add_linear",
    "add_product_",
    "at_least_float32",
    "attend",
    "attend_listed",
    "attention",
    "autocast_for",
    "avoiding_bfloat16",
    "best_sums",
    "can_pin_memory",
    "compute_dtype",
    "convolve",
    "convolve_image",
    "copy_ahead",
    "deal_to_threads",
    "device_memory_bytes",
    "dropout",
    "exact_convolutions",
    "filter_frames",
    "float32_on_cpu",
    "gelu",
    "has_bfloat16",
    "has_fft",
    "has_fused_optimizers",
    "in_image_layout",
    "in_int8",
    "is_eager_float32_on_cpu",
    "is_traced",
    "leaky_relu_",
    "linear",
    "log_softmax_",
    "map_in_threads",
    "max_pool",
    "onnx_gru",
    "orthogonalisation_dtype",
    "packing",
    "peak_memory_bytes",
    "power_spectrum",
    "run_grus",
    "runs_behind_host",
    "scratch_elements",
    "side_by_side",
    "silu",
    "tensor_float32",
    "to_device",
    "tuned_convolutions",
    "without_autocast",
]
