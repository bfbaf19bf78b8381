"""What the Trainer with our callbacks, loader and logging costs, and what a second CPU rank gains."""

import os
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer

from benchmarks.measure import in_new_process, seconds
from benchmarks.transformer import IDS, SMALL, training
from lightning_models import Transformer
from lightning_models.callbacks import trainer_arguments
from lightning_models.cli.quiet import without_chatter
from lightning_models.datamodules import TransformerDataModule
from lightning_models.transformer import Vocabulary
from lightning_models.transformer.text.subwords import learn_subwords

_WARMUP = 3


class _SmallSteps(TransformerDataModule):
    """Synthetic text that gives exactly the small workload's batches, through the real loader."""

    def __init__(self, cache_dir: Path) -> None:
        symbols = [chr(0x4E00 + index) for index in range(50)]
        draws = np.random.default_rng(0).choice(symbols, (128 * 200, 2, 15))
        pairs = [(" ".join(source), " ".join(target)) for source, target in draws]
        super().__init__(
            train_pairs=pairs, val_pairs=[("none", "keins")], clean=False, max_tokens=128 * 16, cache_dir=cache_dir
        )
        self._model_file = learn_subwords([source for source, _ in pairs[:500]], 200)

    def learn_vocabulary(self) -> Vocabulary:
        known = Vocabulary.from_sentencepiece(self._model_file).source_symbols
        symbols = [*known, *(f"unused{index}" for index in range(len(known), IDS))]
        return Vocabulary(symbols, symbols, self._model_file)


class _Clock(Callback):
    """Times each whole turn of the Trainer's loop and, if asked, a bare step after each, so that both see one load."""

    def __init__(self, with_bare_steps: bool) -> None:
        self.turns: list[float] = []
        self.bare: list[float] = []
        self._bare_step, self._since = (
            training(SMALL, 128, True, torch.device("cpu")) if with_bare_steps else None,
            time.perf_counter(),
        )

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert batch.source.shape == batch.target.shape == (128, 16)
        self.turns.append(time.perf_counter() - self._since)
        if self._bare_step is not None:
            self.bare.append(seconds(self._bare_step))
        self._since = time.perf_counter()


def _fit(steps: int, ranks: int, threads: int | None, environment: dict[str, str]) -> tuple[list[float], list[float]]:
    os.environ.update(environment)
    torch.set_num_threads(threads or torch.get_num_threads())
    with tempfile.TemporaryDirectory() as name, without_chatter():
        model = Transformer(**vars(SMALL), optimizer={"name": "adam"})  # type: ignore[arg-type]
        clock = _Clock(with_bare_steps=threads is None)
        limits = {"max_steps": steps + _WARMUP, "limit_val_batches": 0, "log_every_n_steps": 10}
        arguments = trainer_arguments(model, name, accelerator="cpu", devices=ranks, callbacks=clock, **limits)
        Trainer(**arguments).fit(model, _SmallSteps(Path(name, "cache")))
    return clock.turns[_WARMUP:], clock.bare[_WARMUP:]


def _seconds_a_step(ranks: int) -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(in_new_process, _fit, 12, ranks, 1, meeting | {"LOCAL_RANK": str(n)}) for n in range(ranks)]
    return statistics.median(jobs[0].result()[0])


def run() -> None:
    turns, bare = in_new_process(_fit, 60, 1, None, {})
    rounds = [(_seconds_a_step(1), _seconds_a_step(2)) for _ in range(2)]
    one, two = map(min, zip(*rounds, strict=True))
    print("| Transformer small | Seconds a step | Against | Result |\n|---|---|---|---|")
    ours, theirs = statistics.mean(turns), statistics.mean(bare)
    error = statistics.stdev(np.subtract(turns, bare).tolist()) / len(turns) ** 0.5 / theirs  # Standard error.
    print(f"| Trainer, run folder | {ours:.3f} | a bare loop, {theirs:.3f} | {ours / theirs - 1:+.1%} ± {error:.1%} |")
    print(f"| Two ranks of one thread | {two:.3f} | one such rank, {one:.3f} | {2 * one / two:.2f} times the tokens |")
