"""The compiled steps of search against torch's operators, on seeded random shapes."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_models import Transformer, kernels
from lightning_models.kernels import matmul
from lightning_models.transformer import learn_vocabulary
from lightning_models.transformer.batch import pad
from lightning_models.transformer.network import caches
from tests.transformer.conftest import tiny_network


@pytest.mark.parametrize("seed", range(20))
def test_attention_to_listed_slots(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    heads, width, group, length = draw.randint(1, 4), draw.choice([3, 16, 40]), draw.randint(1, 3), draw.randint(1, 40)
    queries, memory = torch.randn(2 * group, 3 * heads, width) * draw.choice([1, 30]), torch.randn(50, 2 * heads, width)
    slots = torch.randint(-1, 50, (2, length))
    slots[:, draw.randrange(length)] = 7
    rows = slots.repeat_interleave(group, 0)
    keys, values = memory[rows].transpose(1, 2).chunk(2, 1)
    plain = F.scaled_dot_product_attention(queries[:, :heads, None], keys, values, (rows >= 0)[:, None, None])
    torch.testing.assert_close(kernels.attend_listed(queries, memory, slots.numpy()), plain[:, :, 0], atol=5e-5, rtol=0)


@pytest.mark.parametrize("uses_ceilings", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_the_best_sums_of_log_probabilities_are_those_of_a_plain_topk(seed, uses_ceilings):
    torch.manual_seed(seed)
    width, ids, count = (int(torch.randint(1, high, ())) for high in (6, 9000 if seed else 60, 11))
    log_probs, sums = torch.randn(4, width, ids) * (1 + seed), torch.randn(4, width, 1)
    plain, ceilings = log_probs.log_softmax(2), kernels.log_softmax_(log_probs)
    torch.testing.assert_close(log_probs, plain)
    log_probs[0, :, : ids - 2] = -torch.inf  # As when a token is forced.
    log_probs[1].masked_fill_(log_probs[1] > log_probs[1].quantile(0.99), -torch.inf)  # As when the best are banned.
    sums[2, 0] = -torch.inf
    best, places = map(torch.from_numpy, kernels.best_sums(log_probs, sums, count, ceilings if uses_ceilings else None))
    totals = (log_probs + sums).flatten(1)
    assert torch.equal(best, totals.topk(min(count, width * ids)).values)
    assert torch.equal(totals.gather(1, places), best)
    assert all(len(set(row)) == len(row) for row in places.tolist())


@pytest.mark.parametrize("place", [0, 70, 199])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_a_damaged_logit_leaves_no_finite_probability(place, damage):
    logits = torch.randn(1, 2, 200)
    logits[0, :, place] = damage
    ceilings = kernels.log_softmax_(logits)
    best, places = kernels.best_sums(logits, torch.zeros(1, 2, 1), 4, ceilings)
    assert not np.isfinite(best).any() and places.min() >= 0 and places.max() < 400


@torch.inference_mode()
def test_the_listed_cache_decodes_as_the_reordered_one_while_it_grows(monkeypatch):
    monkeypatch.setattr(caches, "_FIRST_STEPS", 1)
    network, source = tiny_network(), pad([[5, 6, 7, 2], [4, 2], [9, 9, 2]])
    states, rows = (network.start(source), network.start_search(source)), 3
    assert isinstance(states[1].layers[0], caches.ListedCache)
    for step in range(12):
        tokens = torch.randint(2, 23, (rows, 1))
        torch.testing.assert_close(*(network.decoder(tokens, state) for state in states))
        live = len(states[0].source_mask)
        going, width = torch.arange(1 if step in (4, 8) else 0, live), rows // live
        parents = (going[:, None] * width + torch.randint(width, (len(going), 2))).flatten()
        for state in states:
            state.select(parents, going if len(going) < live else None)
        rows = len(parents)


@pytest.mark.slow
def test_the_kernels_need_neither_a_c_compiler_nor_a_sound_cache(tmp_path):
    code = "import torch; from lightning_models import kernels; print(kernels.log_softmax_(torch.zeros(1, 1, 64)))"
    environment = os.environ | {"PATH": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        assert "-4.158" in subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        (index,) = tmp_path.rglob("*.nbi")
        index.write_bytes(index.read_bytes()[:10])


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(1, 24), (5, 1, 24), (3, 7, 24), (300, 1, 24)])
def test_few_rows_give_the_same_with_the_weight_first(monkeypatch, shape, bias):
    monkeypatch.setattr(matmul, "_amd_level", lambda: "AVX2")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    layer, rows = kernels.Linear(24, 40, bias=bias), torch.randn(shape)
    expected = layer(rows)
    with kernels.packing([layer]):
        torch.testing.assert_close(layer(rows), expected)


@pytest.mark.parametrize("settings", [{}, {"sampling": True}, {"no_repeat_ngram_size": 2}])
def test_search_gives_the_same_with_the_weight_first(monkeypatch, settings):
    torch.manual_seed(0)
    vocabulary = learn_vocabulary(["A dog runs.", "Ein Hund rennt."], size=40)
    model = Transformer(vocabulary=vocabulary, dim=32, ffn_dim=48, heads=2, encoder_layers=1, decoder_layers=2)
    found = []
    for is_first in (False, True):
        monkeypatch.setattr(matmul, "_prefers_weight_first", lambda _, choice=is_first: choice)
        found.append([best.tokens for (best,) in model.generate([[5, 6, 7, 2], [8, 2]], max_len_b=4, **settings)])
    assert found[0] == found[1]
