"""Where a model's weights came from: their training, their scores, and what they started from."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from lightning_models.callbacks.scores import Scores, stored_scores
from lightning_models.checkpoints.format import RECORD
from lightning_models.checkpoints.pretrained import is_pretrained
from lightning_models.checkpoints.seen import SEEN, Seen
from lightning_models.core.framework import StochasticWeightAveraging, Trainer
from lightning_models.core.loops import callbacks_of
from lightning_models.core.settings import storable

ORIGINS = ("fine_tuned_from", "imported_from")
"""The keys in a checkpoint's record."""
_MACHINE_SETTINGS = ("num_workers", "download")


@dataclass(frozen=True)
class Provenance:
    """It holds no paths, so that it can go into a file that is shared."""

    step: int = 0
    scores: dict[str, Any] = field(default_factory=dict)
    """Of these very weights. There are none if training went on after the last validation."""
    data: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, step: int, validation: Mapping[str, Any], data: Mapping[str, Any], origin: Mapping[str, Any]
    ) -> "Provenance":
        """`validation` is the latest, and `data` the datamodule's hyperparameters."""
        return cls(
            step,
            validation["scores"] if validation.get("step") == step else {},
            without_paths({name: x for name, x in data.items() if x is not None and name not in _MACHINE_SETTINGS}),
            {name: _last_name(origin[name]) for name in ORIGINS if origin.get(name)},
        )

    @classmethod
    def read(cls, checkpoint: Mapping[str, Any]) -> "Provenance":
        record, data = checkpoint[RECORD], checkpoint.get("datamodule_hyper_parameters", {})
        if "provenance" in record:
            return cls(**record["provenance"])
        return cls.of(checkpoint.get("global_step", 0), stored_scores(checkpoint)["latest"], data, record)


@dataclass
class Lineage:
    """A model's own record of where its weights came from, which goes into its checkpoints."""

    origin: dict[str, str]
    """A path for one of `ORIGINS`, if the weights were trained before."""
    provenance: Provenance = field(default_factory=Provenance)
    loaded_from: str | None = None
    """Training the model makes this its origin."""
    seen: Seen = field(default_factory=dict)
    """In all its training, with that of its origins."""

    def __post_init__(self) -> None:
        if self.provenance == Provenance():
            self.provenance = Provenance.of(0, {}, {}, self.origin)

    @classmethod
    def from_plain(cls, stored: Mapping[str, Any]) -> "Lineage":
        return cls(stored["origin"], Provenance(**stored["provenance"]), seen=stored[SEEN])

    def begin_fit(self) -> None:
        self.origin = self.origin if self.loaded_from is None else {"fine_tuned_from": self.loaded_from}
        self.loaded_from, self.provenance = None, Provenance.of(0, {}, {}, self.origin)

    def end_fit(self, trainer: Trainer) -> None:
        histories = callbacks_of(trainer, Scores)
        is_scored = histories and not callbacks_of(trainer, StochasticWeightAveraging)  # Its average comes at the end.
        data = storable(getattr(getattr(trainer, "datamodule", None), "hparams", {}))
        self.provenance = Provenance.of(
            trainer.global_step, histories[0].latest if is_scored else {}, data, self.origin
        )

    def restore(self, checkpoint: Mapping[str, Any], is_resumed: bool) -> None:
        self.origin = storable({name: checkpoint[RECORD][name] for name in ORIGINS if checkpoint[RECORD].get(name)})
        self.seen = checkpoint[RECORD].get(SEEN, {})
        if not is_resumed:  # Training is about to outdate it.
            self.provenance = Provenance.read(checkpoint)


def _last_name(path: str) -> str:
    if is_pretrained(path):
        return path
    parts = PurePath(path).parts
    return "/".join(parts[-3:]) if "checkpoints" in parts[-2:-1] else parts[-1]


def without_paths(value: Any) -> Any:
    """Settings in which each absolute path or URL is cut to its last name."""
    if isinstance(value, Mapping):
        return {name: without_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    is_path = isinstance(value, str) and (PurePath(value).is_absolute() or "://" in value)
    return _last_name(value) if is_path else value


def predict_command(checkpoint: object, own_class: str | None, hparams: Mapping[str, Any], needs_input: bool) -> str:
    """It names all the user's own classes, since a checkpoint never chooses code by itself."""
    words = [
        "lightning-models",
        "predict",
        "--ckpt_path",
        str(checkpoint),
        *["--model", own_class or ""] * bool(own_class),
    ]
    for name, value in hparams.items():
        if '"class_path"' in (text := json.dumps(value, default=str)):
            words += [f"--model.{name}", text]
    return shlex.join([*words, *["--input", "IN"] * needs_input, "--output", "OUT"])
