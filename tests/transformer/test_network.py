import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_models import InputError, Transformer, kernels
from lightning_models.transformer import Architecture, TransformerNetwork
from lightning_models.transformer.batch import Pairs
from lightning_models.transformer.loss import projected_cross_entropy
from lightning_models.transformer.network.architecture import PRESETS
from tests.transformer.conftest import tiny_network

PAIRS = Pairs.of([[5, 6, 7, 8, 2], [9, 2], [4, 4, 2]], [[10, 2], [11, 12, 13, 2], [14, 15, 2]])
REAL = PAIRS.target != 1


def _torch_layer(ours, kind, norm):
    """Torch's own layer with our weights, as the plain formula."""
    theirs = kind(16, 2, 32, 0.0, batch_first=True, norm_first=norm == "pre")
    blocks = [(ours.self_attention, theirs.self_attn, [ours.self_attention.query_key_value])]
    norms = [ours.self_attention_norm, ours.feed_forward_norm]
    if cross := getattr(ours, "cross_attention", None):
        blocks.append((cross, theirs.multihead_attn, [cross.query, cross.key_value]))
        norms.insert(1, ours.cross_attention_norm)
    for block, attention, parts in blocks:
        attention.in_proj_weight.data = torch.cat([part.weight for part in parts])
        attention.out_proj.load_state_dict(block.out.state_dict(), strict=False)
        if block.out.bias is not None:
            attention.in_proj_bias.data = torch.cat([part.bias for part in parts])
    theirs.linear1, theirs.linear2 = ours.feed_forward.expand, ours.feed_forward.contract
    for number, layer_norm in enumerate(norms, 1):
        setattr(theirs, f"norm{number}", layer_norm)
    return theirs


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("bias", [True, False])
def test_every_variant_equals_torchs_own_layers(norm, bias):
    network = tiny_network(norm=norm, attention_bias=bias, positions="learned")
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)

    def embed(stack, ids):
        return 4 * stack.embedding.tokens(ids) + stack.embedding.positions.weight[2 : 2 + ids.shape[1]]

    padding, memory, states = (
        PAIRS.source == 1,
        embed(network.encoder, PAIRS.source),
        embed(network.decoder, PAIRS.previous),
    )
    for layer in network.encoder.layers:
        memory = _torch_layer(layer, nn.TransformerEncoderLayer, norm)(memory, src_key_padding_mask=padding)
    memory, future = network.encoder.norm(memory), torch.ones(4, 4).triu(1).bool()
    for layer in network.decoder.layers:
        plain = _torch_layer(layer, nn.TransformerDecoderLayer, norm)
        states = plain(states, memory, future, memory_key_padding_mask=padding)
    expected = network.decoder.norm(states) @ network.output.weight.T
    torch.testing.assert_close(network(PAIRS.source, PAIRS.previous)[REAL], expected[REAL])


def test_sinusoids_are_two_halves_from_position_two_and_an_odd_width_ends_in_zero():
    table = tiny_network(dim=7, heads=1).encoder.embedding.positions.weight
    angles = [2 * 10000 ** (-i / 2) for i in range(3)]
    torch.testing.assert_close(table[2], torch.tensor([*map(math.sin, angles), *map(math.cos, angles), 0]))


def test_the_padding_side_does_not_matter():
    network, previous = tiny_network(), torch.tensor([[2, 5]])
    left, right, bare = (network(torch.tensor([ids]), previous) for ids in ([1, 1, 7, 2], [7, 2, 1, 1], [7, 2]))
    torch.testing.assert_close(left, bare)
    torch.testing.assert_close(right, bare)


def test_cached_decoding_equals_decoding_all_at_once():
    network = tiny_network(norm="pre")
    state = network.start(PAIRS.source)
    steps = torch.cat([network.decoder(column, state) for column in PAIRS.previous.split(1, dim=1)], dim=1)
    torch.testing.assert_close(steps[REAL], network.features(PAIRS.source, PAIRS.previous)[REAL])


@pytest.mark.parametrize(("tying", "tables"), [("none", 3), ("decoder", 2), ("all", 1)])
def test_tying(tying, tables):
    assert sum(parameter.shape == (23, 16) for parameter in tiny_network(tie_embeddings=tying).parameters()) == tables


def test_presets_have_the_originals_sizes():
    assert Transformer().architecture == PRESETS["transformer_wmt_en_de"]
    assert Transformer("transformer_wmt_en_de_big_t2t", dropout=0.1).architecture == Architecture(
        1024, 4096, 16, 6, 6, 0.1, 0.1, 0.1, "pre"
    )
    with torch.device("meta"):
        base = TransformerNetwork(Architecture(tie_embeddings="all"), 8008, 8008)
    assert round(sum(parameter.numel() for parameter in base.parameters()) / 1e6, 1) == 48.2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"dim": 30}, "dim.*heads"),
        ({"norm": "pree"}, r"norm.*\bpre\b"),
        ({"preset": "big"}, "preset.*big"),
        ({"dropout": 1.0}, "dropout"),
        ({"beam": 0}, "beam"),
        ({"monitor": "test/bleu"}, "test/bleu.*val/bleu"),
        ({"optimizer": {"rate": 1}}, "'rate'"),
    ],
)
def test_bad_settings_are_refused_at_construction(settings, words):
    with pytest.raises(InputError, match=words):
        Transformer(**settings)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_chunked_loss_equals_cross_entropy(smoothing, monkeypatch):
    monkeypatch.setattr(kernels, "scratch_elements", lambda device: 0)  # Chunks of 128 tokens.
    torch.manual_seed(0)
    states, weight = (torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(7, 43, 8), (11, 8)])
    target = torch.randint(11, (7, 43))
    logits = (states @ weight.T).transpose(1, 2)
    expected = F.cross_entropy(logits, target, ignore_index=1, label_smoothing=smoothing, reduction="none")
    losses = projected_cross_entropy(states, weight, target, smoothing)
    torch.testing.assert_close(losses.smoothed, expected)
    ours, plain = (torch.autograd.grad(3 * total, [states, weight]) for total in (losses.total, expected.sum()))
    torch.testing.assert_close(ours, plain)


def test_the_loss_with_an_output_bias_is_torchs(monkeypatch):
    monkeypatch.setattr(kernels, "scratch_elements", lambda device: 0)
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(7, 43, 8), (11, 8), (11,)]]
    target = torch.randint(11, (7, 43))
    expected = F.cross_entropy(F.linear(*inputs).mT, target, ignore_index=1, label_smoothing=0.1, reduction="sum")
    total = projected_cross_entropy(*inputs[:2], target, 0.1, inputs[2]).total
    torch.testing.assert_close(*((loss, *torch.autograd.grad(3 * loss, inputs)) for loss in (total, expected)))


def test_no_logits_are_kept_for_the_backward_pass():
    network, sizes = tiny_network(ids=997), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: sizes.append(saved.shape) or saved, lambda saved: saved
    ):
        projected_cross_entropy(
            network.features(PAIRS.source, PAIRS.previous), network.output.weight, PAIRS.target, 0.1
        )
    assert {size for size in sizes if 997 in size} == {(997, 16)}
