"""What `fit` records of its settings, and what it does when they have changed since."""

import itertools
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_models.cli.sources import Sources, run_settings, same_path
from lightning_models.errors import InputError
from lightning_models.loops import is_dry_run
from lightning_models.reporting import say
from lightning_models.settings import flatten
from lightning_models.storage.atomic import write_text
from lightning_models.storage.checkpoint import RECORD, RUN_SETTINGS
from lightning_models.training.persistent import FINE_TUNE_HINT

_UNREPORTED = ("model.init_from", "data.cache_dir")


def drop_fine_tuning_start(config: Namespace, sources: Sources) -> None:
    """Given a checkpoint, `init_from` has done its work: its file may be gone, and its architecture is the run's."""
    start = config.model.get("init_from")
    if start is None or sources.ckpt_path is None or sources.model_class is None:
        return
    origin = sources.record.get("fine_tuned_from")
    if origin is None or (Path(start).exists() and Path(origin).exists() and not same_path(start, origin)):
        raise InputError(
            f"{sources.ckpt_path} belongs to a run that did not start from model.init_from {start}. "
            "To fine-tune, give a new --trainer.default_root_dir and no --ckpt_path."
        )
    config.model.init_from = None
    for name, value in flatten(sources.record["architecture"]).items():
        if name not in sources.model_class.adjustable:
            config.model[name] = value


def check_changes(settings: dict[str, Any], sources: Sources) -> list[str]:
    """Refuse the changes that a run cannot take, and describe the others. The model guards its own architecture."""
    before, now = flatten(sources.stored), flatten(settings)
    changed = [
        name
        for name, value in before.items()
        if name in now and name not in _UNREPORTED and value != now[name]
        if not (name.endswith(("_dir", "_path")) and same_path(value, now[name]))
    ]
    assert sources.data_class is not None
    for name in changed:
        if name in (
            "seed_everything",
            "model.monitor",
            *(f"data.{name}" for name in sources.data_class.build_settings),
        ):
            raise InputError(
                f"The run in {sources.ckpt_path} has {name} {before[name]}, which cannot become {now[name]}. "
                f"Leave that as it was. {FINE_TUNE_HINT}"
            )
    return [f"{name}: {before[name]} -> {now[name]}" for name in changed]


class RunConfig(Callback):
    """Writes `config.yaml` once the run is sure to start, and stores the run's settings in its checkpoints."""

    def __init__(self, text: str, settings: dict[str, Any], changes: list[str], sources: Sources) -> None:
        assert sources.run_dir is not None
        self.path, self.text, self.changes = sources.run_dir / "config.yaml", text, changes
        is_own = sources.ckpt_path is None or same_path(sources.ckpt_path.parent, sources.run_dir / "checkpoints")
        start = sources.record.get("fine_tuned_from") or settings["model"].get("init_from")
        self.record = {
            RUN_SETTINGS: run_settings(settings),
            "started_from": sources.record.get("started_from") if is_own else _absolute(sources.ckpt_path),
            "fine_tuned_from": _absolute(start),
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.changes:
            say("Changed since the checkpoint, and applied: " + "; ".join(self.changes))
        if not trainer.is_global_zero or is_dry_run(trainer):
            return
        if self.path.exists() and (earlier := self.path.read_text("utf-8", "surrogateescape")) != self.text:
            names = (self.path.with_name(f"config.{number}.yaml") for number in itertools.count(1))
            write_text(next(path for path in names if not path.exists()), earlier)
        write_text(self.path, self.text)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(RECORD, {}).update(self.record)


def _absolute(path: str | Path | None) -> str | None:
    return None if path is None else str(Path(path).resolve())
