"""Transformer training steps with Adam: pairs of 16 + 16 tokens or real ones, 8,000 tied ids, dropout 0.1."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import Step
from benchmarks.plain.transformer import StockTransformer
from benchmarks.race import Workload
from benchmarks.runners import training_runners, training_step
from lightning_models.datamodules import TransformerDataModule
from lightning_models.transformer import Architecture, TransformerNetwork
from lightning_models.transformer.batch import Pairs
from lightning_models.transformer.loss import pair_losses

IDS = 8000
BASE = Architecture(tie_embeddings="all")
SMALL = replace(BASE, dim=256, ffn_dim=1024, heads=4, encoder_layers=3, decoder_layers=3)
_BIG = replace(BASE, dim=1024, ffn_dim=4096, heads=16)
_PEER = "`torch.nn.Transformer`"


def _steps(architecture: Architecture, batches: list[Pairs], tuned: bool, device: torch.device) -> Step:
    """An update on each batch."""
    network, moved = TransformerNetwork(architecture, IDS, IDS), itertools.cycle([one.to(device) for one in batches])
    trained = (network if tuned else StockTransformer(network)).to(device).eval()

    def loss() -> torch.Tensor:
        batch = next(moved)
        value = pair_losses(network, batch, 0.1).total / batch.target_tokens if tuned else trained(batch, 0.1)
        if not trained.training:  # The first step is compared and not timed, so it goes without dropout.
            trained.train()
        return value

    step = training_step(trained, loss, tuned=tuned)
    return lambda: torch.stack([step() for _ in batches])[0]


def training(architecture: Architecture, pairs: int, tuned: bool, device: torch.device) -> Step:
    return _steps(architecture, [Pairs(*torch.randint(4, IDS, (2, pairs, 16)), 16 * pairs)], tuned, device)


def _real_batches(folder: Path) -> dict[str, list[Pairs]]:
    """Three of our loader's, and three of 128 pairs at random, as a plain `DataLoader` gives them."""
    data, random = TransformerDataModule(folder, vocab_size=IDS, max_tokens=2048), np.random.default_rng(0)
    data.prepare("fit")
    batches = data.training_batches()
    plans = {"sorted": batches.plan(random)[:3], "shuffled": random.choice(batches.kept, (3, 128), replace=False)}
    return {name: [batches.load(entry, random) for entry in plan] for name, plan in plans.items()}


def on_corpus(folder: Path) -> list[Workload]:
    return [
        Workload(
            f"Transformer {size}, steps on {order} real pairs",
            None,
            (sum(one.target_tokens for one in batches), "tokens/s"),
            training_runners(partial(_steps, architecture, batches), _PEER),
            rounds,
        )
        for order, batches in _real_batches(folder).items()
        for size, architecture, rounds in (("small", SMALL, 4), ("base", BASE, 2))
    ]


def _workload(name: str, architecture: Architecture, pairs: int, gflop: float, rounds: int) -> Workload:
    runners = training_runners(partial(training, architecture, pairs), _PEER)
    return Workload(f"Transformer {name}, a step on {pairs:,} pairs", gflop, (16 * pairs, "tokens/s"), runners, rounds)


WORKLOADS = [_workload("small", SMALL, 128, 93.1, 8), _workload("base", BASE, 128, 592.7, 3)]
# Against base, the layers take four times the work and the output projection twice.
FOR_ACCELERATORS = [_workload("big", _BIG, 1024, 8 * (4 * 542.4 + 2 * 50.3), 10)]
