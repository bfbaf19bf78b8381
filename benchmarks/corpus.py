"""Peak memory of preparing a synthetic corpus of 3 million pairs and starting to train."""

import string
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import in_new_process, peak_megabytes, seconds
from lightning_models.cli import main

PAIRS = 3_000_000
_CHUNK, _WORDS = 50_000, 200_000


def _write_corpus(folder: Path) -> None:
    """Sentences of 5 to 40 words, drawn by Zipf's law from 200,000 made-up words in each language."""
    random, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    frequencies = 1 / np.arange(3, _WORDS + 3)
    for language in ("en", "de"):
        words = np.array(["".join(random.choice(letters, 2 + len(str(rank)))) for rank in range(_WORDS)], dtype=object)
        with (folder / f"train.{language}").open("w") as stream:
            for start in range(0, PAIRS, _CHUNK):
                lengths = np.random.default_rng(start).integers(5, 38, _CHUNK) + random.integers(0, 4, _CHUNK)
                drawn = random.choice(words, lengths.sum(), p=frequencies / frequencies.sum())
                stream.writelines(" ".join(line) + "\n" for line in np.split(drawn, lengths.cumsum()[:-1]))


def _fit(folder: Path, run: str) -> tuple[float, float]:
    data = f"--data.data_dir={folder}", f"--data.cache_dir={folder / 'cache'}", "--data.vocab_size=32000"
    trainer = f"--trainer.default_root_dir={folder / run}", "--trainer.max_steps=5", "--trainer.limit_val_batches=0"
    return seconds(lambda: main(["fit", "--config=transformer/multi30k", *data, *trainer])), peak_megabytes()


def run() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(_write_corpus, folder)
        size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
        results = {run: in_new_process(_fit, folder, run) for run in ("first run", "cached")}
    print(f"| {PAIRS:,} pairs, {size:,.0f} MB, to step 5 | Seconds | Peak MB |\n|---|---|---|")
    for run, (time, peak) in results.items():
        print(f"| {run} | {time:.0f} | {peak:,.0f} |")
