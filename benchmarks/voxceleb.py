"""RawNet2's data and scoring at VoxCeleb's scale, on a synthetic corpus."""

import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.measure import in_new_process, seconds
from lightning_models.cli.quiet import without_chatter
from lightning_models.datamodules import RawNet2DataModule
from lightning_models.datamodules.readers.speakers.trials import read_trials
from lightning_models.files.tables import open_table
from lightning_models.rawnet2.evaluation import score_trials, trial_metrics
from lightning_models.rawnet2.scoring.scorer import Scorer, Scoring

FILES, TRIALS, EMBEDDINGS = 1_000_000, 600_000, 150_000
_SPEAKERS, _TAKES_A_VIDEO = 6250, 8


def _names(count: int) -> Iterator[str]:
    for number in range(count):
        video, take = divmod(number, _TAKES_A_VIDEO)
        yield f"id{number * _SPEAKERS // FILES:05d}/{video:011d}/{take:05d}.wav"


def _start(folder: Path) -> float:
    """The files are empty, so the first start is given made-up facts about them in place of decoding them."""

    def start() -> None:
        data = RawNet2DataModule(folder / "data", cache_dir=folder / "cache")
        data.setup("fit")
        data.train_dataloader()

    with without_chatter(), patch("lightning_models.datamodules.readers.recordings.index.examine", _made_up_facts):
        return seconds(start)


def _made_up_facts(path: Path) -> tuple[int, int, float, int]:
    return 128_000, 16_000, 1.0, abs(hash(path))


def _score(folder: Path) -> tuple[float, float]:
    random, names, path = np.random.default_rng(0), list(_names(EMBEDDINGS)), folder / "trials.txt"
    rows = random.integers([2, EMBEDDINGS, EMBEDDINGS], size=(TRIALS, 3)).tolist()
    path.write_text("".join(f"{label} {names[one]} {names[other]}\n" for label, one, other in rows))
    embeddings = random.standard_normal((EMBEDDINGS, 1024), dtype=np.float32)

    def score() -> None:
        trials, metrics = read_trials(open_table(path), str, "", labelled=True)[0], trial_metrics(0.01)
        score_trials(metrics, trials, embeddings, Scorer(Scoring(), {}), 3)
        for metric in metrics.values():
            metric.compute()

    time = min(seconds(score) for _ in range(2))
    tracemalloc.start()
    score()
    return time, tracemalloc.get_traced_memory()[1] / 1e6


def run() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, file in enumerate(_names(FILES)):
            path = folder / "data" / file
            if number % _TAKES_A_VIDEO == 0:
                path.parent.mkdir(parents=True)
            path.touch()
        _, *later = (in_new_process(_start, folder) for _ in range(3))
        time, megabytes = in_new_process(_score, folder)
    print("| At VoxCeleb's scale | Seconds | MB beyond the embeddings |\n|---|---|---|")
    print(f"| A second start on {FILES:,} files | {min(later):.1f} | |")
    print(f"| Reading and scoring {TRIALS:,} trials | {time:.1f} | {megabytes:.0f} |")
