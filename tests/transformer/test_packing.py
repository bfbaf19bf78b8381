import random

import pytest
import torch
import torch.nn.functional as F

from lightning_models.transformer.batch import Pairs
from lightning_models.transformer.loss import pair_losses
from lightning_models.transformer.network.architecture import Variant
from lightning_models.transformer.network.layers import FeedForward
from lightning_models.transformer.text.vocabulary import EOS, PAD
from tests.kernels.test_plain_formulas import assert_same_values_and_gradients
from tests.transformer.conftest import tiny_network


@pytest.mark.parametrize("seed", range(10))
def test_losses_and_gradients_are_those_of_the_padded_batch_and_layers_see_no_padding(seed, monkeypatch):
    draw = random.Random(seed)
    variant = Variant(start_token=draw.choice(["eos", "pad"]), output_bias=bool(seed % 2))
    network = tiny_network(seed=seed, norm=draw.choice(["pre", "post"]), variant=variant)
    sides = [[[*draw.choices(range(4, 23), k=n), EOS] for n in draw.sample(range(12), 5)] for _ in range(2)]
    pairs, rows = Pairs.of(*sides), []
    plain = F.cross_entropy(
        network(pairs.source, pairs.previous).mT, pairs.target, ignore_index=PAD, label_smoothing=0.1, reduction="none"
    )
    firsts, forward = (
        [stack.layers[0].feed_forward for stack in (network.encoder, network.decoder)],
        FeedForward.forward,
    )

    def watched(block, states):  # A hook would turn packing off.
        rows.extend([states[..., 0].numel()] * (block in firsts))
        return forward(block, states)

    monkeypatch.setattr(FeedForward, "forward", watched)
    losses = pair_losses(network, pairs, 0.1)
    assert rows == [sum(map(len, side)) for side in sides]
    torch.testing.assert_close(losses.smoothed, plain)
    assert_same_values_and_gradients(network, losses.total, plain.sum())
