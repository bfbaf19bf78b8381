"""Each model's start on ten times the data, and its memory over a long run. The data is synthetic."""

import logging
import resource
import tempfile
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from benchmarks.measure import in_new_process, peak_megabytes, seconds
from lightning_models.callbacks import trainer_arguments
from lightning_models.cli.quiet import without_chatter
from lightning_models.core import catalog
from tests.kits import kit_for

_ITEMS = {"transformer": 30_000}
_FILES, _STEPS, _VALIDATIONS = 5000, 1500, 15


def _start(name: str, folder: Path) -> tuple[float, float]:
    """To the first batch, with an empty cache."""
    logging.disable()
    data = kit_for(name).build(folder / "data")[1]
    data.cache_dir = folder / "cache"
    return seconds(lambda: (data.setup("fit"), next(iter(data.train_dataloader())))), peak_megabytes()


class _Resident(Callback):
    def __init__(self) -> None:
        self.megabytes: list[float] = []

    def on_validation_end(self, *_: Any) -> None:
        self.megabytes.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6)


def _long_run(name: str, folder: Path) -> list[float]:
    logging.disable()
    kit, watch = kit_for(name), _Resident()
    kit.write_data(folder / "data")
    model, data = kit.build(folder / "data")
    data.cache_dir = folder / "cache"
    limits = {"max_steps": _STEPS, "val_check_interval": _STEPS // _VALIDATIONS, "check_val_every_n_epoch": None}
    options = {"accelerator": "cpu", "limit_val_batches": 1, "enable_progress_bar": False, "callbacks": watch}
    with without_chatter():
        Trainer(**trainer_arguments(model, folder / "run", **limits, **options)).fit(model, data)
    return watch.megabytes


def run() -> None:
    third = _STEPS // 3
    print(f"| Model | Items | Seconds to a batch | Peak MB | MB at step {third:,}, {2 * third:,} and {_STEPS:,} |")
    print("|---" * 5 + "|")
    for name in catalog.model_names():
        sizes, starts = [_ITEMS.get(name, _FILES) * factor for factor in (1, 10)], []
        for items in sizes:
            with tempfile.TemporaryDirectory() as folder:
                kit_for(name).write_data(Path(folder, "data"), items=items)
                starts.append(in_new_process(_start, name, Path(folder)))
        with tempfile.TemporaryDirectory() as folder:
            held = in_new_process(_long_run, name, Path(folder))[_VALIDATIONS // 3 - 1 :: _VALIDATIONS // 3]
        columns = zip((sizes, *zip(*starts, strict=True), held), (",", ".1f", ".0f", ".0f"), strict=True)
        cells = (" / ".join(format(value, form) for value in values) for values, form in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
