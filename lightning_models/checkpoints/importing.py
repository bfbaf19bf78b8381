"""What the readers of the originals' checkpoints share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_models.checkpoints.format import RECORD
from lightning_models.checkpoints.pickles import as_tensor
from lightning_models.checkpoints.saving import to_checkpoint
from lightning_models.core.loops import Position
from lightning_models.core.reporting import say
from lightning_models.core.settings import flatten, plain
from lightning_models.errors import InputError

OptimizerStates = dict[str, dict[str, Any]]
"""Each parameter's state, under our name for it."""
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@dataclass
class Original:
    """An original's file in our terms."""

    settings: dict[str, Any]
    weights: dict[str, Tensor]
    position: Position = field(default_factory=Position)
    optimizer_states: OptimizerStates = field(default_factory=dict)


def continuation(model: Any, position: Position, *optimizers: OptimizerStates) -> dict[str, Any]:
    """A checkpoint of `model` that resumes at `position`, with each optimiser's states."""
    checkpoint = to_checkpoint(model)
    checkpoint[RECORD] |= {"position": asdict(position), "logged_step": position.step}
    saved = []
    for states in optimizers:
        group = {"params": list(range(len(states))), "param_names": list(states)}
        saved.append({"state": dict(enumerate(states.values())), "param_groups": [group]})
    progress = {"global_step": position.step, "epoch": position.epoch}
    return checkpoint | progress | {"optimizer_states": saved, "lr_schedulers": []}


def named_tensors(contents: Any) -> dict[str, Tensor]:
    """The tensors in a state dict, floats as float32, without the prefixes of DataParallel and Apex."""
    items = contents.items() if isinstance(contents, Mapping) else ()
    found = {re.sub(r"^(module\.(1\.)?)+", "", str(name)): as_tensor(value) for name, value in items}
    return {name: x.float() if x.is_floating_point() else x for name, x in found.items() if x is not None}


def only_parameters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict without its batch norms' statistics."""
    return {name: x for name, x in tensors.items() if ".running_" not in name and "num_batches" not in name}


def renamed(tensors: Mapping[str, Tensor], rules: Mapping[str, str], network: str = "network") -> dict[str, Tensor]:
    """Apply each regular expression in turn to every name, and put the result under `network`."""
    result = {}
    for name, tensor in tensors.items():
        for old, new in rules.items():
            name = re.sub(old, new, name)
        result[f"{network}.{name}"] = tensor
    return result


def count_numbered(tensors: Mapping[str, Tensor], pattern: str) -> int:
    """How many different values the group in `pattern` has at the start of the names."""
    return len({match[1] for name in tensors if (match := re.match(pattern, name))})


def settle(
    origin: object,
    *,
    determined: Mapping[str, Any],
    assumed: Mapping[str, Any],
    given: Mapping[str, Any],
    recorded: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A model's settings from what the file determines, the original's defaults, and what the user gives.

    Names are dotted where settings nest. The defaults that are taken are logged. `recorded` are those
    that the file has and the user may change.
    """
    chosen = flatten(plain(given))
    for name, value in determined.items():
        if chosen.get(name, value) != value:
            raise InputError(f"{origin} has {name} {value}, so it cannot be {chosen[name]}. Leave that setting out.")
    assumed = {name: value for name, value in flatten(assumed).items() if name not in determined}
    if defaults := ", ".join(f"{name}={value}" for name, value in assumed.items() if name not in chosen):
        say(f"{origin} does not record these settings, so they are the original's defaults: {defaults}")
    settings: dict[str, Any] = {}
    for name, value in {**assumed, **(recorded or {}), **determined, **chosen}.items():
        section, _, last = name.rpartition(".")
        (settings.setdefault(section, {}) if section else settings)[last] = value
    return settings


def adam_states(
    saved: Any, parameters: Mapping[str, Tensor], convert: Callable[[dict[str, Tensor]], dict[str, Tensor]]
) -> tuple[OptimizerStates, int]:
    """Adam's states under our names, and its step. Nothing, if `saved` is no state of `parameters` in their order.

    `convert` renames and regroups tensors, and serves weights and their moments alike.
    """
    try:
        keys: Sequence[Any] = [key for group in saved["param_groups"] for key in group["params"]]
        states = {name: saved["state"][key] for name, key in zip(parameters, keys, strict=True)}
        step = int(states[next(iter(states))]["step"])
        kinds = [kind for kind in _MOMENTS if kind in _MOMENTS[:2] or all(kind in state for state in states.values())]
        if any(states[name][kind].shape != parameters[name].shape for name in states for kind in kinds):
            return {}, 0
        moments = {kind: convert({name: state[kind].float() for name, state in states.items()}) for kind in kinds}
    except (AttributeError, LookupError, TypeError, ValueError):
        return {}, 0
    return {
        name: {"step": torch.tensor(float(step)), **{kind: moments[kind][name].contiguous().clone() for kind in kinds}}
        for name in moments[kinds[0]]
    }, step
