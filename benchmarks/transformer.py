"""A Transformer training step with Adam: pairs of 16 + 16 tokens, 8,000 tied ids, dropout 0.1."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.measure import Step
from benchmarks.plain.transformer import StockTransformer
from benchmarks.race import Workload
from benchmarks.runners import training_runners, training_step
from lightning_models.transformer import Architecture, TransformerNetwork
from lightning_models.transformer.batch import Pairs
from lightning_models.transformer.loss import projected_cross_entropy

IDS = 8000
BASE = Architecture(tie_embeddings="all")
SMALL = replace(BASE, dim=256, ffn_dim=1024, heads=4, encoder_layers=3, decoder_layers=3)
_BIG = replace(BASE, dim=1024, ffn_dim=4096, heads=16)


def training(architecture: Architecture, pairs: int, tuned: bool, device: torch.device) -> Step:
    network = TransformerNetwork(architecture, IDS, IDS)
    batch = Pairs(*torch.randint(4, IDS, (2, pairs, 16)), 16 * pairs).to(device)
    trained = (network if tuned else StockTransformer(network)).to(device).eval()

    def loss() -> torch.Tensor:
        if tuned:
            states = network.features(batch.source, batch.previous)
            value = projected_cross_entropy(states, network.output.weight, batch.target, 0.1).total / (16 * pairs)
        else:
            value = trained(batch, 0.1)
        if not trained.training:  # The first step is compared and not timed, so it goes without dropout.
            trained.train()
        return value

    return training_step(trained, loss, tuned=tuned)


def _workload(name: str, architecture: Architecture, pairs: int, gflop: float, rounds: int) -> Workload:
    runners = training_runners(partial(training, architecture, pairs), "`torch.nn.Transformer`")
    return Workload(f"Transformer {name}, a step on {pairs:,} pairs", gflop, (16 * pairs, "tokens/s"), runners, rounds)


WORKLOADS = [_workload("small", SMALL, 128, 93.1, 8), _workload("base", BASE, 128, 592.7, 3)]
# Against base, the layers take four times the work and the output projection twice.
FOR_ACCELERATORS = [_workload("big", _BIG, 1024, 8 * (4 * 542.4 + 2 * 50.3), 10)]
