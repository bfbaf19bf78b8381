"""What each CPU kernel gains alone: a whole workload with it, and with the plain formula in its place."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F

from benchmarks import biggan, postnet, rawnet2, transformer, waveglow
from benchmarks.measure import CPU, Step, seconds
from benchmarks.runners import training_step
from lightning_models import PostNet, Transformer, keep_freed_memory, kernels, load_recipe
from lightning_models.kernels import decoding, matmul, recurrence, threads, winograd
from lightning_models.rawnet2.network import front
from lightning_models.transformer import Pairs, TransformerNetwork, Vocabulary, loss
from lightning_models.transformer.text.vocabulary import EOS, PAD, SPECIAL_SYMBOLS

_SECONDS, _LEAST_ROUNDS = 4, 3


def _translator(recipe: str | None) -> Transformer:
    symbols = [*SPECIAL_SYMBOLS, *map(str, range(len(SPECIAL_SYMBOLS), transformer.IDS))]
    settings = load_recipe(recipe)["model"] | {"beam_margin": None} if recipe else {"tie_embeddings": "all"}
    return Transformer(**settings, vocabulary=Vocabulary(symbols, symbols), min_len=16, max_len_a=0, max_len_b=16)


def _searching(recipe: str | None, sentences: int) -> Step:
    return partial(_translator(recipe).generate, F.pad(torch.randint(4, 8000, (sentences, 15)), (0, 1), value=EOS))


def _translator_training(shortest: int) -> Step:
    network = _translator("transformer/multi30k").network
    pairs = Pairs.of(*([[5] * int(n) for n in torch.randint(shortest, 25, (96,))] for _ in range(2)))
    return training_step(network, lambda: loss.pair_losses(network, pairs, 0.1).total, tuned=True)


def _small_postnet() -> Step:
    return partial(PostNet(**load_recipe("postnet/ljspeech_small")["model"]).vocode, torch.rand(80, 800))


def _plain_entropy(states: Any, weight: Any, target: Any, smoothing: float, bias: Any) -> loss.Losses:
    logits = kernels.linear(states, weight, bias).flatten(0, -2)
    total = F.cross_entropy(logits, target.flatten(), ignore_index=PAD, label_smoothing=smoothing, reduction="sum")
    return loss.Losses(total, target, target)


def _plain_peaks(waveform: Any, filters: Any) -> Any:
    return kernels.max_pool(F.conv1d(waveform[:, None], filters).mT.abs(), 3, stride=3)


def _off(owner: object, name: str, value: Any = lambda *_: False) -> Callable[[], AbstractContextManager[Any]]:
    return partial(patch.object, owner, name, value)


_WORKLOADS: dict[str, Callable[[], Step]] = {
    "WaveGlow, vocoding": partial(waveglow.vocoding, True, CPU),
    "post-net, training": partial(postnet.training, True, CPU),
    "post-net, magnitudes": partial(postnet.inference, True, CPU),
    "small post-net, vocoding": _small_postnet,
    "RawNet2, training": partial(rawnet2.training, True, CPU),
    "RawNet2, embedding": partial(rawnet2.embedding, True, CPU),
    "BigGAN, sampling": partial(biggan.sampling, True, CPU),
    "small Transformer, training": partial(_translator_training, 24),
    "small Transformer, padded batches": partial(_translator_training, 6),
    "small Transformer, 500 sentences": partial(_searching, "transformer/multi30k", 500),
    "small Transformer, 1 sentence": partial(_searching, "transformer/multi30k", 1),
    "base Transformer, 32 sentences": partial(_searching, None, 32),
    "base Transformer, 4 sentences": partial(_searching, None, 4),
}
_SEARCHES = ("small Transformer, 500 sentences", "base Transformer, 32 sentences")
_KERNELS = {
    "Winograd": (_off(winograd, "pays"), "WaveGlow, vocoding", "post-net, training", "BigGAN, sampling"),
    "Products by oneDNN": (_off(matmul, "_uses_onednn"), "small Transformer, training", *_SEARCHES),
    "Products of few rows": (
        _off(matmul, "suits_tiles"),
        "small Transformer, 1 sentence",
        "base Transformer, 4 sentences",
    ),
    "Dropout": (_off(kernels, "dropout", F.dropout), "small Transformer, training"),
    "Projected cross-entropy": (_off(loss, "projected_cross_entropy", _plain_entropy), "small Transformer, training"),
    "Packing": (_off(loss.Packing, "if_it_pays", lambda _: None), "small Transformer, padded batches"),
    "GRUs": (_off(recurrence, "is_eager_float32_on_cpu"), "post-net, training", "post-net, magnitudes"),
    "Compiled GRU steps": (_off(recurrence, "_SMALL_STEP", 0), "post-net, magnitudes", "small post-net, vocoding"),
    "Band peaks": (_off(front, "band_peaks", _plain_peaks), "RawNet2, training", "RawNet2, embedding"),
    "Search on arrays": (_off(TransformerNetwork, "is_stock", False), "small Transformer, 1 sentence", *_SEARCHES),
    "Softmax and top-k": (_off(decoding, "is_eager_float32_on_cpu"), *_SEARCHES),
    "Two jobs at once": (_off(threads, "_shares_threads"), "small Transformer, 500 sentences", "RawNet2, embedding"),
}


def _gain(step: Step, without: Callable[[], AbstractContextManager[Any]]) -> float:
    """The best times, of runs that take turns."""
    tuned, plain = list[float](), list[float]()
    while len(tuned) < _LEAST_ROUNDS or sum(tuned) + sum(plain) < _SECONDS:
        tuned.append(seconds(step))
        with without():
            plain.append(seconds(step))
    return min(plain) / min(tuned)


def run() -> None:
    keep_freed_memory()
    print("| Kernel | Workload | Speed with it over without |\n|---|---|---|")
    for kernel, (without, *workloads) in _KERNELS.items():
        for workload in workloads:
            print(f"| {kernel} | {workload} | {_gain(_WORKLOADS[workload](), without):.2f} |", flush=True)
