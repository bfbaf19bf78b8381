"""Each hand-written kernel against torch's own, on seeded random shapes."""

import functools
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_models import InputError, kernels
from lightning_models.kernels import matmul, recurrence, winograd
from tests.kernels.test_plain_formulas import assert_same_values_and_gradients, shaken


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution(seed):
    draw = random.Random(seed)
    taps, dilation = draw.randint(1, 5), draw.randint(1, 6)
    padding = draw.randint(0, span := dilation * (taps - 1))
    layer = shaken(torch.nn.Conv1d(3, 4, taps, padding=padding, dilation=dilation, bias=seed % 3))
    layer.sequence = torch.nn.Parameter(torch.randn(2, max(span - 2 * padding, 0) + draw.randint(1, 20), 3))
    tuned = kernels.convolve(layer.sequence, layer.weight, layer.bias, padding=padding, dilation=dilation)
    assert_same_values_and_gradients(layer, tuned.mul_(2), 2 * layer(layer.sequence.mT).mT)


@pytest.mark.parametrize("seed", range(80))
def test_winograd_on_a_sequence(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(winograd, "scratch_elements", lambda _: draw.choice([0, 1 << 21]))
    if seed % 2:
        monkeypatch.setattr(winograd, "_LONG", 0)
        monkeypatch.setattr(winograd, "_STRETCH", draw.randint(1, 9))
    taps, dilation = draw.choice([3, 3, draw.randint(3, 17)]), draw.randint(1, 5)
    padding = draw.randint(0, span := dilation * (taps - 1))
    layer = shaken(nn.Conv1d(3, 4, taps, padding=padding, dilation=dilation, bias=seed % 3))
    layer.sequence = nn.Parameter(torch.randn(draw.randint(1, 3), max(span - 2 * padding, 0) + draw.randint(1, 60), 3))
    tuned = winograd.convolve(layer.sequence, layer.weight, layer.bias, padding, dilation)
    assert_same_values_and_gradients(layer, tuned.mul_(2), 2 * layer(layer.sequence.mT).mT)


@pytest.mark.parametrize("seed", range(10))
def test_winograd_on_an_image(seed):
    draw, layer = random.Random(seed), shaken(nn.Conv2d(3, 4, 3, padding=1, bias=seed % 3))
    layer.image = nn.Parameter(torch.randn(draw.randint(1, 3), 3, draw.randint(1, 13), draw.randint(1, 13)))
    tuned = winograd.convolve(layer.image, layer.weight, layer.bias, 1, 1)
    assert_same_values_and_gradients(layer, tuned.mul_(2), 2 * layer(layer.image))


@pytest.mark.parametrize(
    ("shape", "taps"), [((1, 600, 256), 3), ((1, 600, 256), 5), ((1, 600, 256), 16), ((4, 256, 16, 16), 3)]
)
def test_winograd_is_chosen_for_wide_layers_and_rounds_to_five_digits(shape, taps, monkeypatch):
    monkeypatch.setattr(winograd, "is_mkl_slow", lambda: False)
    torch.manual_seed(0)
    values, is_image = torch.randn(shape), len(shape) == 4
    layer = (nn.Conv2d if is_image else nn.Conv1d)(256, 256, taps, padding=1).requires_grad_(False)
    assert winograd.pays(values, layer.weight, 1, 1)
    if is_image:
        found, exact = kernels.convolve_image(values, layer.weight, layer.bias), layer.double()(values.double())
    else:
        found, exact = (
            kernels.convolve(values, layer.weight, layer.bias, padding=1),
            layer.double()(values.double().mT).mT,
        )
    assert (found - exact).norm() / exact.norm() < 5e-6


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("is_compiled", [False, True])
def test_grus(seed, is_compiled, monkeypatch):
    monkeypatch.setattr(recurrence, "_LONG", 0 if is_compiled else 100)
    draw = random.Random(seed)
    size = draw.choice([5, 16, 27])
    count, layers, shape = draw.randint(1, 2), draw.randint(1, 2), (1 + seed, draw.randint(1, 3), 4)
    grus = shaken(nn.ModuleList(nn.GRU(4, size, layers) for _ in range(count)))
    grus.inputs = nn.Parameter(torch.randn(count, *shape))
    plain = torch.stack([gru(sequence)[0] for gru, sequence in zip(grus, grus.inputs, strict=True)])
    assert_same_values_and_gradients(grus, torch.stack(kernels.run_grus(list(grus), grus.inputs.unbind())), plain)


@torch.no_grad()
def test_int8_is_close_for_rows_of_any_size_and_does_not_overflow():
    torch.manual_seed(0)
    network, rows = nn.Sequential(nn.Linear(256, 64, bias=False)), torch.randn(6, 256)
    network[0].weight[0], rows[0], rows[1] = 0.1, 3, 0
    rows[2] *= 1e4
    found, exact = kernels.in_int8(network)(rows), network(rows)
    assert ((found - exact).norm(dim=1) <= 0.02 * exact.norm(dim=1)).all()
    assert torch.equal(found[3:4], kernels.in_int8(network)(rows[3:4]))


@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
@torch.no_grad()
def test_int8_hides_no_damage(damage):
    rows = torch.randn(2, 64)
    rows[0, 5] = damage
    assert kernels.in_int8(nn.Sequential(nn.Linear(64, 8)))(rows).isfinite().any(1).tolist() == [False, True]


@pytest.mark.parametrize("fused", [False, True])
def test_int8_is_kept_until_the_weights_change(fused):
    network = nn.Sequential(nn.Linear(8, 8))
    first = kernels.in_int8(network)
    assert kernels.in_int8(network) is first
    network(torch.ones(8)).sum().backward()
    torch.optim.Adam(network.parameters(), fused=fused).step()
    assert kernels.in_int8(network) is not first
    with pytest.raises(InputError, match="float32"):
        kernels.in_int8(network.double())


def _threads_of_a_new_thread():
    with ThreadPoolExecutor() as pool:
        return pool.submit(torch.get_num_threads).result()


@torch.no_grad()
@kernels.side_by_side(True)
def test_jobs_side_by_side_share_the_threads_and_give_them_back(two_threads):
    both = threading.Barrier(2, timeout=60)

    def work(job):
        both.wait()
        return job, torch.get_num_threads(), torch.is_inference_mode_enabled()

    assert kernels.map_in_threads(work, range(6), torch.device("cpu")) == [(job, 1, True) for job in range(6)]
    assert torch.get_num_threads() == _threads_of_a_new_thread() == 2
    with pytest.raises(ZeroDivisionError):
        kernels.map_in_threads(lambda job: 1 / job, range(6), torch.device("cpu"))
    assert torch.get_num_threads() == _threads_of_a_new_thread() == 2


@torch.no_grad()
@kernels.side_by_side(True)
def test_dealt_jobs_go_to_fixed_threads_and_none_begins_after_an_error(two_threads):
    assert kernels.deal_to_threads(list, range(5), torch.device("cpu")) == [[0, 2, 4], [1, 3]]
    assert kernels.deal_to_threads(list, range(3), torch.device("cpu")) == [[0, 1, 2]]
    begun = []

    def work(share):
        for job in share:
            begun.append(1 / (job - 1))
            time.sleep(0.01)

    with pytest.raises(ZeroDivisionError):
        kernels.deal_to_threads(work, range(10_000), torch.device("cpu"))
    assert len(begun) < 5_000
    assert torch.get_num_threads() == _threads_of_a_new_thread() == 2


@pytest.mark.parametrize(("enabled", "gradients"), [(False, False), (True, True)])
def test_jobs_stay_on_the_callers_thread_in_training(two_threads, enabled, gradients):
    with kernels.side_by_side(enabled), torch.set_grad_enabled(gradients):
        threads = kernels.map_in_threads(lambda _: threading.get_ident(), range(6), torch.device("cpu"))
    assert set(threads) == {threading.get_ident()}


@torch.no_grad()
@kernels.side_by_side(True)
def test_jobs_side_by_side_keep_the_callers_autocast(two_threads):
    with torch.autocast("cpu", torch.bfloat16):
        squares = kernels.map_in_threads(lambda matrix: matrix @ matrix, [torch.eye(2)] * 6, torch.device("cpu"))
    assert {square.dtype for square in squares} == {torch.bfloat16}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_products_through_onednn_are_the_plain_ones(monkeypatch):
    monkeypatch.setattr(matmul, "is_mkl_slow", lambda: True)
    monkeypatch.setattr(matmul, "_ONEDNN_MIN_MULTIPLIES", 0)
    layer = shaken(kernels.Linear(5, 7))
    layer.rows = nn.Parameter(torch.randn(2, 3, 5))
    plain = nn.functional.linear(layer.rows, layer.weight, layer.bias)
    with torch.no_grad():
        torch.testing.assert_close(torch.from_numpy(layer.on_arrays()(layer.rows[0].numpy())), plain[0])
    assert_same_values_and_gradients(layer, layer(layer.rows), plain)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_the_private_onednn_operators_are_there_and_multiply():
    """`pyproject.toml` bounds torch for these. Only some processors choose them, so they are called outright."""
    rows, weight, bias = torch.randn(5, 8), torch.randn(3, 8), torch.randn(3)
    for operand in (weight, torch.ops.mkldnn._reorder_linear_weight(weight, 16)):
        product = torch.ops.mkldnn._linear_pointwise(rows, operand, bias, "none", [], "")
        torch.testing.assert_close(product, rows @ weight.T + bias)
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parents[1].rglob("*.py"))
    assert set(re.findall(r"torch\.ops\.mkldnn\.(\w+)", sources)) == {"_linear_pointwise", "_reorder_linear_weight"}


def _overlap(make_block, look):
    """What `look` sees once the first of two blocks has ended, as that of another thread may, and then after both."""
    first, second = make_block(), make_block()
    with ThreadPoolExecutor(1) as other:
        other.submit(first.__enter__).result()
        with second:
            other.submit(first.__exit__, None, None, None).result()
            within = look()
    return within, look()


def test_flags_hold_until_the_last_thread_is_done():
    cudnn = torch.backends.cudnn
    exact = functools.partial(kernels.exact_convolutions, torch.device("cuda"))
    assert _overlap(exact, lambda: (cudnn.conv.fp32_precision, cudnn.allow_tf32)) == (("ieee", False), ("tf32", True))


@torch.no_grad()
@kernels.side_by_side(True)
def test_a_thread_that_starts_while_jobs_run_side_by_side_has_all_of_torchs_threads(two_threads):
    both = threading.Barrier(2)

    def work(job):
        both.wait()
        return _threads_of_a_new_thread()

    assert kernels.map_in_threads(work, range(4), torch.device("cpu")) == [2] * 4
