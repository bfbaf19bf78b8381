"""What `fit` records of its settings, and what it does when they have changed since."""

from typing import Any

from lightning_models.checkpoints.format import RECORD, RUN_SETTINGS
from lightning_models.checkpoints.migrations import FIRST_FORMAT, FORMAT_VERSION
from lightning_models.cli.runs import same_path
from lightning_models.cli.sources import Sources
from lightning_models.cli.stored import ONE_TIME_OPTIONS, OPTIMIZER_OPTIONS, run_settings
from lightning_models.core.checks import unchangeable
from lightning_models.core.framework import Callback, LightningModule, SaveConfigCallback, Trainer
from lightning_models.core.reporting import say
from lightning_models.core.settings import flatten, storable, without_credentials
from lightning_models.files.atomic import write_text
from lightning_models.files.remote import full_name, locate, numbered_name
from lightning_models.optim.optimizers import is_built_from_settings

_UNREPORTED = ("model.init_from", "model.mel_format.stats", "data.cache_dir")


def check_changes(settings: dict[str, Any], sources: Sources) -> list[str]:
    """Refuse the changes that a run cannot take, and describe the others. The model guards its own architecture."""
    if sources.ckpt_path is None:
        return []
    before, now = flatten(storable(sources.stored.flat())), flatten(storable(settings))
    for option in OPTIMIZER_OPTIONS[:2]:  # Their state is the class's own, and holds their settings.
        old, new = (flat.get(f"{option}.class_path") for flat in (before, now))
        if old != new and sources.record:
            raise unchangeable(sources.ckpt_path, option, old, new)
    unreported = {*_UNREPORTED, *flatten({"model": sources.architecture})}
    changed = [
        name
        for name, value in before.items()
        if name in now and name not in unreported and value != now[name]
        if not (name.endswith(("_dir", "_path")) and same_path(value, now[name]))
    ]
    fixed = {"seed_everything", *OPTIMIZER_OPTIONS}
    fixed |= {f"data.{name}" for name in getattr(sources.data_class, "build_settings", ())}
    for name in changed:
        if name in fixed or name.partition(".")[0] in fixed:
            raise unchangeable(sources.ckpt_path, name, before[name], now[name])
    return [f"{name}: {before[name]} -> {now[name]}" for name in changed]


class SettingsRecord(Callback):
    """Stores the run's settings in its checkpoints, and lists those that have changed."""

    def __init__(self, settings: dict[str, Any], changes: list[str], sources: Sources) -> None:
        assert sources.run_dir is not None
        is_own = sources.ckpt_path is None or same_path(sources.ckpt_path.parent, sources.run_dir / "checkpoints")
        self.changes, self.earlier = changes, sources.record.get("optimizer_defaults")
        record = {
            RUN_SETTINGS: run_settings(settings),
            FIRST_FORMAT: sources.record.get(FIRST_FORMAT, FORMAT_VERSION),
            "started_from": sources.record.get("started_from") if is_own else full_name(str(sources.ckpt_path)),
        }
        self.record = storable(record)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A module's own optimiser takes its rate and the like from the checkpoint, whatever it was made with."""
        own = [optimizer for optimizer in trainer.optimizers if not is_built_from_settings(optimizer)]
        self.record["optimizer_defaults"] = now = flatten({str(n): storable(x.defaults) for n, x in enumerate(own)})
        changed = [change for change in self.changes if change.startswith("model.")]
        for name, value in (self.earlier or {}).items() if changed else ():
            if now.get(name, value) != value and isinstance(value, float | list):
                label = f"({'; '.join(changed)}) the optimiser's {name.partition('.')[2]}"
                raise unchangeable(trainer.ckpt_path, label, value, now[name])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.changes:
            say("Changed since the checkpoint, and applied: " + "; ".join(self.changes))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(RECORD, {}).update(self.record)


class ConfigWriter(SaveConfigCallback):
    """Writes the config once the run is sure to start, and keeps an earlier one that differs."""

    def __init__(self, parser: Any, config: Any, **options: Any) -> None:
        super().__init__(parser, config, **options)
        self.config = config = config.clone()
        for name in ONE_TIME_OPTIONS:
            config.pop(name, None)
        config.trainer.default_root_dir = None  # The folder may move.
        self.text = without_credentials(parser.dump(config, skip_unset=False))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning would write it here, before the data or the checkpoint has been checked."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        path = locate(trainer.default_root_dir) / self.config_filename
        if path.exists() and (earlier := path.read_text("utf-8", "surrogateescape")) != self.text:
            write_text(numbered_name(path), without_credentials(earlier))
        write_text(path, self.text)
        self.save_config(trainer, pl_module, "fit")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"parser": None, "config": None}  # Spawned ranks need the text alone.
