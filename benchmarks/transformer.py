"""A Transformer training step with Adam: 128 pairs of 16 + 16 tokens, 8,000 tied ids, dropout 0.1."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measure import Step, Workload
from lightning_models.optim.optimizers import OptimizerSettings, build_optimizer
from lightning_models.transformer import Architecture, TransformerNetwork
from lightning_models.transformer.batch import Pairs
from lightning_models.transformer.loss import projected_cross_entropy

IDS = 8000
SMALL = Architecture(dim=256, ffn_dim=1024, heads=4, encoder_layers=3, decoder_layers=3, tie_embeddings="all")
BASE = Architecture(tie_embeddings="all")


def _batch() -> Pairs:
    source, target = torch.randint(4, IDS, (2, 128, 16), generator=torch.Generator().manual_seed(0))
    return Pairs(source, target, target.numel())


def tuned_step(architecture: Architecture) -> Step:
    network, batch = TransformerNetwork(architecture, IDS, IDS), _batch()
    optimizer = build_optimizer(network, OptimizerSettings("adam", lr=1e-4), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        states = network.features(batch.source, batch.previous)
        losses = projected_cross_entropy(states, network.output.weight, batch.target, 0.1)
        (losses.total / batch.target_tokens).backward()
        optimizer.step()

    return step


def plain_step(architecture: Architecture) -> Step:
    """`torch.nn.Transformer` of the same size, with dropout in the same places."""
    sizes = architecture.dim, architecture.heads, architecture.encoder_layers, architecture.decoder_layers
    core = nn.Transformer(*sizes, architecture.ffn_dim, architecture.dropout, batch_first=True)
    for layer in (*core.encoder.layers, *core.decoder.layers):
        layer.dropout.p = layer.self_attn.dropout = 0.0
    for layer in core.decoder.layers:
        layer.multihead_attn.dropout = 0.0
    tokens, positions, batch = nn.Embedding(IDS, architecture.dim), torch.randn(16, architecture.dim), _batch()
    nn.init.normal_(tokens.weight, std=architecture.dim**-0.5)
    optimizer = torch.optim.Adam([*core.parameters(), tokens.weight], lr=1e-4)
    future, padding = nn.Transformer.generate_square_subsequent_mask(16), batch.source == 1

    def step() -> None:
        optimizer.zero_grad()
        inputs = (
            F.dropout(tokens(ids) * architecture.dim**0.5 + positions, 0.1) for ids in (batch.source, batch.previous)
        )
        states = core(*inputs, tgt_mask=future, src_key_padding_mask=padding, memory_key_padding_mask=padding)
        F.cross_entropy(
            F.linear(states, tokens.weight).flatten(0, 1), batch.target.flatten(), label_smoothing=0.1
        ).backward()
        optimizer.step()

    return step


def _step(architecture: Architecture, tuned: bool) -> Step:
    return (tuned_step if tuned else plain_step)(architecture)


WORKLOADS = [
    Workload("Transformer small, a step", 93.1, partial(_step, SMALL), repeats=25),
    Workload("Transformer base, a step", 592.7, partial(_step, BASE), repeats=3),
]
