"""The rig itself: it must refuse what the hardware refuses, and compute what the CPU computes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_models import WaveGlow, kernels
from tests.npu.plain import on_simulated_npu

pytestmark = pytest.mark.slow


@on_simulated_npu()
def test_it_refuses_what_an_ascend_refuses():
    values = torch.ones(2, 2, 2, 2, device="npu")
    for attempt, words in (
        (values.double, "float64"),
        (lambda: values.contiguous(memory_format=torch.channels_last), "channels-last"),
        (lambda: values + torch.ones(2), "same device"),
        (lambda: values + values.to("npu:1"), "same device"),
        (values.numpy, "npu"),
        (lambda: F.scaled_dot_product_attention(values, values, values.repeat(1, 1, 1, 2)), "as wide"),
        (lambda: F.interpolate(values, scale_factor=2), "scale_factor"),
        (lambda: F.silu(values.bfloat16()), "bfloat16"),
    ):
        with pytest.raises((RuntimeError, TypeError), match=words):
            attempt()


@on_simulated_npu()
def test_each_device_draws_its_own_random_numbers():
    import torch_npu

    host = torch.get_rng_state()
    torch_npu.npu.manual_seed_all(3)
    first, second, other = (torch.rand(4, device=device).tolist() for device in ("npu:0", "npu:0", "npu:1"))
    assert first == other != second
    assert torch.equal(torch.get_rng_state(), host)


@on_simulated_npu()
def test_layers_that_need_kernels_of_their_own_match_the_cpu():
    for layer in (nn.Conv1d(4, 3, 2), nn.ConvTranspose1d(4, 3, 2), nn.BatchNorm1d(4), nn.GRU(5, 3, bidirectional=True)):
        results, values = [], torch.randn(2, 4, 5)
        for device in ("cpu", "npu:1"):
            moved = copy.deepcopy(layer).to(device)
            output = moved(values.to(device))
            (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
            results.append([*(weight.grad for weight in moved.parameters()), *moved.buffers()])
        torch.testing.assert_close(*results, check_device=False)


@on_simulated_npu()
def test_our_kernels_keep_within_the_limits_and_equal_the_cpus():
    rows, mask = torch.randn(2050, 1, 3, 4), torch.rand(2050, 1, 1, 3) > torch.tensor([-1, 0.5, 0.5])
    for kernel, arguments in (
        (kernels.attention, (rows, rows, rows, mask)),
        (kernels.attend, (torch.randn(2, 8, 2), torch.randn(2, 4, 2), torch.randn(2, 4, 8))),
        (kernels.attend, (torch.randn(1, 8, 2), torch.randn(1, 4, 2), torch.randn(1, 4, 513))),
        (kernels.gelu, (rows,)),
        (kernels.silu, (rows.bfloat16(),)),
    ):
        torch.testing.assert_close(kernel(*(x.to("npu") for x in arguments)).cpu(), kernel(*arguments))


@on_simulated_npu()
def test_a_flows_determinant_is_taken_on_the_host_on_mps_which_has_no_kernel_for_its_gradient():
    torch.Tensor.is_mps = property(lambda tensor: not tensor.is_cpu)  # The simulated device stands in.
    seen, gradients = set(), []

    class Note(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.update(x.device.type for x in args if torch.is_tensor(x) and "linalg" in func.name())
            return func(*args, **(kwargs or {}))

    model, audio = WaveGlow(flows=2, layers=1, channels=2, encoder_channels=2), torch.randn(1, 512) / 9
    for device in ("cpu", "npu"):
        with Note():
            loss = model.to(device)(audio.to(device), model.mel(audio)).loss()
            gradients.append(torch.autograd.grad(loss, model.network.flows[0].mix))
    assert seen == {"cpu"}
    torch.testing.assert_close(*gradients, check_device=False)
