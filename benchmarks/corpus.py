"""Time and memory of starting to train on large synthetic corpora, as raw text and in fairseq's binary formats."""

import logging
import string
import struct
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import in_new_process, peak_megabytes, seconds
from lightning_models.cli import main
from lightning_models.datamodules import TransformerDataModule
from lightning_models.transformer.text.vocabulary import EOS, UNK

PAIRS, BINARY_PAIRS, _IDS = 3_000_000, 4_500_000, 33_712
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


def _write_binary(folder: Path, legacy: bool) -> None:
    """Sentences of 2 to 60 ids, as many tokens as WMT14 has."""
    random = np.random.default_rng(0)
    for language in ("en", "de"):
        (folder / f"dict.{language}.txt").write_text("".join(f"w{index} 1\n" for index in range(UNK + 1, _IDS)))
        for split, count in (("train", BINARY_PAIRS), ("valid", 3000)):
            lengths = random.integers(2, 61, count)
            starts = np.append(0, lengths.cumsum())
            ids = random.integers(UNK + 1, _IDS, starts[-1], np.uint16)
            ids[starts[1:] - 1] = EOS
            if legacy:
                index = struct.pack("<8s5Q", b"TNTIDX", 1, 4, 4, count, count), np.arange(count + 1), starts, lengths
            else:
                index = struct.pack("<9sQBQ", b"MMIDIDX", 1, 8, count), lengths.astype("<i4"), 2 * starts[:-1]
            (folder / f"{split}.en-de.{language}.idx").write_bytes(b"".join(map(bytes, index)))
            (ids.astype("<i4") + 1 if legacy else ids).tofile(folder / f"{split}.en-de.{language}.bin")


def _first_batch(folder: Path) -> tuple[float, float]:
    def start() -> None:
        data = TransformerDataModule(folder, max_tokens=10_240, batch_multiple=8)
        data.setup("fit")
        next(iter(data.train_dataloader()))

    logging.disable()
    return seconds(start), peak_megabytes()


def binary() -> None:
    print(f"| {BINARY_PAIRS:,} pairs, to the first batch | MB on disk | Seconds | Peak MB |\n|---|---|---|---|")
    for kind in ("mmap", "legacy"):
        with tempfile.TemporaryDirectory() as name:
            in_new_process(_write_binary, Path(name), kind == "legacy")
            size = sum(path.stat().st_size for path in Path(name).iterdir()) / 1e6
            time, peak = in_new_process(_first_batch, Path(name))
        print(f"| {kind} | {size:,.0f} | {time:.1f} | {peak:,.0f} |", flush=True)


def run() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(_write_corpus, folder)
        size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
        results = {run: in_new_process(_fit, folder, run) for run in ("first run", "cached")}
    print(f"| {PAIRS:,} pairs, {size:,.0f} MB, to step 5 | Seconds | Peak MB |\n|---|---|---|")
    for run, (time, peak) in results.items():
        print(f"| {run} | {time:.0f} | {peak:,.0f} |")
