"""The compiled steps of search against torch's operators, on seeded random shapes."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_models import kernels
from lightning_models.kernels import int8, matmul
from lightning_models.transformer.batch import pad
from lightning_models.transformer.network.architecture import Variant
from lightning_models.transformer.network.stepping import ArraySteps, ModuleSteps, Stepper
from tests.kernels.test_plain_formulas import shaken
from tests.transformer.conftest import tiny_network


@pytest.mark.parametrize("seed", range(20))
def test_attention_to_listed_slots(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    heads, width, rows, length = draw.randint(1, 4), draw.choice([3, 16, 40]), draw.randint(1, 5), draw.randint(1, 40)
    queries, memory = torch.randn(rows, 3 * heads, width) * draw.choice([1, 30]), torch.randn(50, 2 * heads, width)
    slots = torch.randint(-1, 50, (rows, length))
    slots[:, draw.randrange(length)] = 7
    keys, values = memory[slots].transpose(1, 2).chunk(2, 1)
    plain = F.scaled_dot_product_attention(queries[:, :heads, None], keys, values, (slots >= 0)[:, None, None])
    mixed = kernels.attend_listed(queries.flatten(1).numpy(), memory.flatten(1).numpy(), slots.numpy(), heads)
    np.testing.assert_allclose(mixed, plain.flatten(1), atol=5e-5)


@pytest.mark.parametrize("route", ["ceilings", "loop", "torch"])
@pytest.mark.parametrize("seed", range(20))
def test_the_best_sums_of_log_probabilities_are_those_of_a_plain_topk(seed, route, monkeypatch):
    torch.manual_seed(seed)
    width, ids, count = (int(torch.randint(1, high, ())) for high in (6, 9000 if seed else 60, 11))
    starts = np.cumsum([0, *([width] * 4 if route == "torch" else torch.randint(1, 6, (4,)).tolist())])
    log_probs, sums = torch.randn(starts[-1], ids) * (1 + seed), torch.randn(starts[-1])
    plain, ceilings = log_probs.log_softmax(1), kernels.log_softmax_(log_probs)
    torch.testing.assert_close(log_probs, plain)
    forced, banned, *_ = log_probs.tensor_split(starts[1:-1].tolist())
    forced[:, : ids - 2] = -torch.inf
    banned.masked_fill_(banned > banned.quantile(0.99), -torch.inf)
    sums[starts[2]] = -torch.inf
    monkeypatch.setattr(kernels.decoding, "is_eager_float32_on_cpu", lambda _: route != "torch")
    found = kernels.best_sums(log_probs, sums.numpy(), starts, count, ceilings if route == "ceilings" else None)
    totals = (log_probs + sums[:, None]).numpy()
    for first, end, best, rows, words in zip(starts, starts[1:], *found, strict=False):
        expected, is_finite = np.sort(totals[first:end].ravel())[::-1][:count], np.isfinite(best)
        assert np.array_equal(best[is_finite], expected[np.isfinite(expected)])
        assert np.array_equal(totals[rows, words][is_finite], best[is_finite])
        assert first <= rows.min() and rows.max() < end and len({*(rows * ids + words)[is_finite]}) == is_finite.sum()


@pytest.mark.parametrize("place", [0, 70, 199])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_a_damaged_logit_leaves_no_finite_probability(place, damage):
    logits = torch.randn(2, 200)
    logits[:, place] = damage
    ceilings = kernels.log_softmax_(logits)
    best, *_ = kernels.best_sums(logits, np.zeros(2, np.float32), np.array([0, 2]), 4, ceilings)
    assert not np.isfinite(best).any()


@pytest.mark.parametrize("seed", range(16))
@torch.inference_mode()
def test_steps_on_arrays_are_those_of_the_modules(seed):
    draw = random.Random(seed)
    variant = Variant(
        activation=("relu", "gelu", "gelu_tanh", "swish")[seed % 4],
        scale_embedding=draw.random() < 0.5,
        output_bias=draw.random() < 0.5,
        start_token=draw.choice(["eos", "bos", "pad"]),
        decoder_dim=draw.choice([None, 10, 64]),
    )
    norms = draw.choice([{"norm": "post"}, {"norm": "pre"}, {"norm": "pre", "final_norm": "none"}])
    positions, has_bias = draw.choice(["sinusoidal", "learned", "marian"]), draw.random() < 0.5
    network = shaken(tiny_network(variant=variant, positions=positions, attention_bias=has_bias, **norms))
    source, width, live = torch.tensor([[5, 6, 7, 2], [1, 1, 4, 2], [9, 9, 2, 1]]), 1, 3
    states = ModuleSteps(network, source), Stepper(network).start(source)
    assert isinstance(states[1], ArraySteps)
    for step in range(20):
        tokens = torch.randint(2, 23, (live * width,)).numpy()
        torch.testing.assert_close(*(state.logits(tokens) for state in states), atol=1e-4, rtol=1e-4)
        going = [*range(1 if step in (4, 8) else 0, live)]
        parents = np.array([place * width + draw.randrange(width) for place in going for _ in range(2)])
        for state in states:
            state.select(parents, going if len(going) < live else None)
        width, live = 2, len(going)


@pytest.mark.parametrize(
    "change",
    [
        lambda network: setattr(network.decoder.layers[0], "feed_forward_norm", nn.RMSNorm(16)),
        lambda network: setattr(network.encoder.layers[1], "feed_forward", nn.Identity()),
        lambda network: setattr(network.encoder.layers[0], "self_attention_norm", nn.LayerNorm(16, bias=False)),
        lambda network: setattr(network, "output", nn.Linear(16, 23, bias=False)),
        lambda network: setattr(network.encoder.embedding, "positions", None),
        lambda network: network.encoder.register_forward_hook(lambda _, given, states: -states),
    ],
)
@torch.no_grad()
def test_a_search_runs_the_parts_that_a_user_has_put_in(change):
    change(network := tiny_network())
    source = pad([[5, 6, 2], [4, 2]])
    expected = network(source, torch.full((2, 1), 2))[:, 0]
    torch.testing.assert_close(Stepper(network).start(source).logits(np.full(2, 2)), expected)


@pytest.mark.slow
def test_the_kernels_need_neither_a_c_compiler_nor_a_sound_cache(tmp_path):
    code = "import torch; from lightning_models import kernels; print(kernels.log_softmax_(torch.zeros(1, 64)))"
    environment = os.environ | {"PATH": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        assert "-4.158" in subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        (index,) = tmp_path.rglob("*.nbi")
        index.write_bytes(index.read_bytes()[:10])


@pytest.mark.parametrize("seed", range(20))
@torch.no_grad()
def test_products_of_few_rows_are_the_libraries(seed, monkeypatch):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    layer = kernels.Linear(draw.choice([8, 12, 32, 96, 640]), draw.choice([1, 4, 7, 130]), bias=seed % 2)
    rows, twin = torch.randn(draw.randint(1, 9), layer.in_features).numpy(), kernels.in_int8(nn.Sequential(layer))[0]
    ours = [one.on_arrays()(rows) for one in (layer, twin)]
    for module in (matmul, int8):
        monkeypatch.setattr(module, "suits_tiles", lambda *_: False)
    np.testing.assert_allclose(ours[0], layer.on_arrays()(rows), atol=1e-5)
    np.testing.assert_array_equal(ours[1], twin.on_arrays()(rows))
    np.testing.assert_allclose(ours[1], ours[0], atol=0.04)
