"""What one core gives of each full recipe's training data, beside what a fast device would take."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.measure import in_new_process, seconds
from lightning_models import RawNet2, datamodules, load_recipe
from lightning_models.audio.files import write_wav
from lightning_models.cli.quiet import without_chatter
from lightning_models.core.framework import Trainer
from lightning_models.files.pictures import save_png

_DEVICE_GFLOPS = 125_000  # 40% of an A100's peak in bfloat16.
_BATCHES = 6


def _write_sound(folder: Path, rate: int, files: int, speakers: int = 1) -> None:
    """Noise of 3 to 10 s, which has LJ Speech's mean length."""
    random = np.random.default_rng(0)
    for number in range(files):
        (parent := folder / f"speaker{number % speakers}").mkdir(parents=True, exist_ok=True)
        write_wav(parent / f"{number}.wav", random.normal(0, 0.1, int(random.uniform(3, 10) * rate)), rate)


def _write_speakers(folder: Path) -> None:
    """Too much for the loader to keep in memory, as VoxCeleb is."""
    _write_sound(folder, 16_000, 700, 20)


def _write_images(folder: Path) -> None:
    folder.mkdir()
    for number in range(200):
        save_png(
            folder / f"{number}.png", np.random.default_rng(number).integers(256, size=(128, 128, 3), dtype=np.uint8)
        )


def _write_text(folder: Path) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    for name, language in itertools.product(("train", "val"), ("en", "de")):
        rows = (" ".join(map(str, random.integers(200, size=random.integers(5, 50)))) for _ in range(4000))
        (folder / f"{name}.{language}").write_text("\n".join(rows) + "\n")


class _Case(NamedTuple):
    kind: str
    write: Callable[[Path], None]
    unit: str
    gflop: float
    """Of training on one unit, from the workloads of the main table."""
    settings: dict[str, Any]


_CASES = {
    "transformer/wmt14_en_de_big": _Case("Transformer", _write_text, "tokens", 1.11, {"vocab_size": 300}),
    "waveglow/ljspeech_256": _Case("WaveGlow", lambda path: _write_sound(path, 22_050, 100), "items", 974.0, {}),
    "postnet/ljspeech": _Case("PostNet", lambda path: _write_sound(path, 22_050, 200), "items", 42.7, {}),
    "rawnet2/voxceleb2": _Case("RawNet2", _write_speakers, "items", 34.2, {}),
    "rawnet2/voxceleb2_aam": _Case("RawNet2", _write_speakers, "items", 18.5, {}),
    "biggan/imagenet128": _Case("BigGAN", _write_images, "items", 342.0, {"resolution": 128}),
}


def _rate(load: Callable[..., Any], plan: Any, units: int) -> float:
    return units / min(seconds(lambda: [load(entry, np.random.default_rng(0)) for entry in plan]) for _ in range(3))


def _measure(recipe: str) -> str:
    torch.set_num_threads(1)
    case, settings = _CASES[recipe], load_recipe(recipe)
    with tempfile.TemporaryDirectory() as name, without_chatter():
        case.write(folder := Path(name, "data"))
        own = {"data_dir": folder, "cache_dir": Path(name, "cache"), **case.settings}
        data = getattr(datamodules, f"{case.kind}DataModule")(**settings["data"] | own)
        if case.kind == "RawNet2":  # Its crops are as long as the model's window.
            data.trainer = Trainer(accelerator="cpu", logger=False)
            data.trainer.strategy.connect(RawNet2(**settings["model"]))
        data.setup("fit")
        batches = data.training_batches()
        plan = batches.plan(np.random.default_rng(0))[:_BATCHES]
        units = sum(batches.load(entry, np.random.default_rng(0)).counts[case.unit] for entry in plan)
        alone, helped = (_rate(x, plan, units) for x in (batches.load, getattr(batches, "load_raw", batches.load)))
    needed, workers = _DEVICE_GFLOPS / case.gflop, settings["data"].get("num_workers", 0)
    rates = " | ".join(f"{rate:,.0f}" for rate in (alone, helped, needed))
    return f"| `{recipe}`, {case.unit} | {rates} | {needed / helped:.1f} | {workers} |"


def run() -> None:
    print("| Recipe | Loaded a second, for a CPU | For a GPU | A GPU would consume | Cores for that | `num_workers` |")
    print("|---|---|---|---|---|---|")
    for recipe in _CASES:
        print(in_new_process(_measure, recipe), flush=True)
