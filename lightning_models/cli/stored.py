"""The settings that a checkpoint gives a command. None of them may choose code to run."""

import dataclasses
import enum
import os
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from lightning_models.callbacks import AveragingSettings, CheckpointSettings, StoppingSettings
from lightning_models.checkpoints.format import RECORD, RUN_SETTINGS, object_settings
from lightning_models.core.settings import accepted_by, flatten, parameter_types
from lightning_models.errors import InputError

RUN_SECTIONS = {"checkpoint": CheckpointSettings, "averaging": AveragingSettings, "stopping": StoppingSettings}
RUN_OPTIONS = (*RUN_SECTIONS, "save_predictions", "loss_scale", "original_batch", "compile", "tf32")
"""The options of `fit` that go to `trainer_arguments`, and travel with the run."""
ONE_TIME_OPTIONS = ("ckpt_path", "profile", "allow_new_data")
OPTIMIZER_OPTIONS = ("optimizer", "lr_scheduler", "lr_scheduler_interval")
# Only these are ever taken from a checkpoint. The others describe the machine, or name classes.
_TRAINER_SETTINGS = (
    *("max_steps", "min_steps", "max_epochs", "min_epochs", "max_time", "precision", "accumulate_grad_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm", "val_check_interval", "check_val_every_n_epoch"),
    *("limit_train_batches", "limit_val_batches", "log_every_n_steps", "sync_batchnorm"),
)
_RUN_TYPES = {"optimizer": type, "lr_scheduler": type, "trainer": dict[str, str], **RUN_SECTIONS}
_SCALARS = (str, int, float, bool, type(None), Path, os.PathLike, Ellipsis)


def run_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a config, besides the model and the data, that travels with a run."""
    trainer = {name: value for name, value in config.get("trainer", {}).items() if name in _TRAINER_SETTINGS}
    names = ("seed_everything", *RUN_OPTIONS, *OPTIMIZER_OPTIONS)
    return {name: config[name] for name in names if name in config} | {"trainer": trainer}


def _is_scalar(hint: Any) -> bool:
    origin = get_origin(hint) or hint
    if origin in (Union, types.UnionType):
        return all(map(_is_scalar, get_args(hint)))
    return origin is Literal or origin in _SCALARS or (isinstance(origin, type) and issubclass(origin, enum.Enum))


def is_data(value: Any, hint: Any) -> bool:
    """Whether the parser takes `value` as mere data for an option of this type. What is not known to be, is not."""
    origin, members = get_origin(hint) or hint, get_args(hint)
    if value is None or isinstance(value, int | float) or _is_scalar(hint):
        return True
    if origin in (Union, types.UnionType):
        return all(is_data(value, member) for member in members)
    if dataclasses.is_dataclass(hint):
        fields = get_type_hints(hint)
        return isinstance(value, Mapping) and all(
            name in fields and is_data(x, fields[name]) for name, x in value.items()
        )
    is_container = (
        isinstance(origin, type)
        and origin.__module__ in ("builtins", "collections.abc")
        and issubclass(origin, Iterable)
    )
    if hint is not Any and not is_container:
        return False
    if members and all(map(_is_scalar, members)):
        return True
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return "class_path" not in value and all(is_data(x, member) for x in items for member in members or [Any])
    try:  # The parser reads text as YAML, and for a container it may read the file that the text names.
        return hint is Any and isinstance(value, str) and not isinstance(yaml.safe_load(value), dict | list)
    except yaml.YAMLError:
        return True


@dataclass
class Stored:
    settings: dict[str, Any] = field(default_factory=dict)
    withheld: dict[str, Any] = field(default_factory=dict)
    """By dotted name, the values that would have the parser import something."""

    @classmethod
    def read(cls, checkpoint: dict[str, Any], trains: bool, classes: Mapping[str, Any]) -> "Stored":
        stored, sections = cls(), {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}
        if trains and checkpoint:
            settings = run_settings(checkpoint.get(RECORD, {}).get(RUN_SETTINGS, {}))
            stored.settings = stored._sift("", settings, {name: _RUN_TYPES.get(name, str) for name in settings})
        for section, key in sections.items():
            if checkpoint and isinstance(classes[section], type):
                hints = parameter_types(classes[section])
                stored.settings[section] = stored._sift(f"{section}.", checkpoint.get(key, {}), hints)
        if isinstance(classes["model"], type):
            objects = accepted_by(classes["model"], object_settings(checkpoint))
            stored.withheld |= {f"model.{name}": value for name, value in objects.items()}
        return stored

    def _sift(self, prefix: str, values: Mapping[str, Any], hints: Mapping[str, Any]) -> dict[str, Any]:
        known = {name: value for name, value in values.items() if name in hints}
        self.withheld |= {prefix + name: value for name, value in known.items() if not is_data(value, hints[name])}
        return {name: value for name, value in known.items() if prefix + name not in self.withheld}

    def flat(self) -> dict[str, Any]:
        return flatten(self.settings) | flatten(self.withheld)

    def check_given(self, settings: Mapping[str, Any], given: Iterable[str], origin: object) -> None:
        """Refuse to run with a default in place of a value that was withheld."""
        now = flatten(settings)
        for name, value in self.withheld.items():
            is_given = any(f"{one}.".startswith(f"{name}.") for one in given)
            if not is_given and not flatten({name: value}).items() <= now.items():
                named = value.get("class_path", value) if isinstance(value, Mapping) else value
                raise InputError(
                    f"{origin} has {name} {named!r:.200}, and a checkpoint never chooses code to run. If you trust "
                    f"it, give --{name} yourself, or add the run's config.yaml as --config."
                )
