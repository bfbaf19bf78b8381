"""Both vocoders as a text-to-speech system uses them: streamed in small chunks, and on long input."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import waveglow
from benchmarks.measure import in_new_process, peak_megabytes, seconds
from lightning_models import PostNet, WaveGlow, load_recipe
from lightning_models.cli import main

_KINDS: dict[str, type[WaveGlow | PostNet]] = {"waveglow": WaveGlow, "postnet": PostNet}
_STREAMED = ("waveglow/ljspeech_small", "waveglow/ljspeech_long", "waveglow/ljspeech_256", "postnet/ljspeech_small")
_SECONDS, _CHUNK_FRAMES = 5, 4


def _model(recipe: str) -> WaveGlow | PostNet:
    return _KINDS[recipe.partition("/")[0]](**load_recipe(recipe)["model"])


def _mel(model: WaveGlow | PostNet, length: int) -> Tensor:
    """Of `length` seconds of noise that fades in."""
    second = model.mel(torch.randn(model.sample_rate) * torch.logspace(-4, -1, model.sample_rate))
    return second[:, 1:].repeat(1, length)


def _first_sound(model: WaveGlow | PostNet, mel: Tensor) -> tuple[int, float]:
    """The frames that a stream reads before it, and the seconds that it computes."""
    read, start = [], time.perf_counter()

    def chunks() -> Iterator[Tensor]:
        for chunk in mel.split(_CHUNK_FRAMES, dim=1):
            read.append(chunk.shape[1])
            yield chunk

    next(model.stream(chunks()))
    return sum(read), time.perf_counter() - start


def _stream(recipe: str) -> str:
    model = _model(recipe)
    mel, rounds = _mel(model, _SECONDS), 1 if recipe.endswith("_256") else 5
    jobs = partial(model.vocode, mel), lambda: list(model.stream(mel.split(_CHUNK_FRAMES, dim=1)))
    whole, streamed = np.min([[seconds(job) for job in jobs] for _ in range(rounds)], axis=0)
    frames, delay = min(_first_sound(model, mel) for _ in range(rounds))
    return f"| `{recipe}` | {_SECONDS / whole:.3g} | {streamed / whole:.2f} | {frames} | {1000 * delay:,.0f} |"


def streaming() -> None:
    print("| Recipe | `vocode`, times real time | Time of `stream` over that | Frames to the first sound | Its ms |")
    print("|---|---|---|---|---|")
    for recipe in _STREAMED:
        print(in_new_process(_stream, recipe), flush=True)


def _predicting_peak(recipe: str, minutes: int) -> float:
    """With few rounds of Griffin-Lim, which saves time and no memory."""
    model = _model(recipe)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_checkpoint(folder / "model.ckpt")
        np.save(folder / "mel.npy", _mel(model, 60 * minutes))
        files = {"ckpt_path": "model.ckpt", "input": "mel.npy", "output": "out.wav", "data.cache_dir": "cache"}
        flags = [f"--{option}={folder / file}" for option, file in files.items()]
        main(["predict", *flags, *["--model.griffin_lim_iterations=8"] * isinstance(model, PostNet)])
    return peak_megabytes()


def memory() -> None:
    waveglow.activations()
    print("\n| `predict` | Minutes | Peak MB |\n|---|---|---|")
    for recipe in ("waveglow/ljspeech_small", "postnet/ljspeech_small"):
        for minutes in (3, 60):
            print(f"| `{recipe}` | {minutes} | {in_new_process(_predicting_peak, recipe, minutes):,.0f} |", flush=True)
