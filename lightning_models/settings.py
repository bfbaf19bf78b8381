"""Checks and conversions for settings, which are stored as plain values so that checkpoints load without code."""

import dataclasses
import difflib
import enum
import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from lightning_models.errors import InputError

_Settings = TypeVar("_Settings")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or lists them all."""
    known = sorted(known)
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def check_choices(settings: object) -> None:
    """Refuse a dataclass whose `Literal` fields hold other values."""
    for name, hint in get_type_hints(type(settings)).items():
        value = getattr(settings, name)
        if get_origin(hint) is Literal and value not in get_args(hint):
            raise InputError(f"{name} cannot be {value!r}. {suggest(str(value), get_args(hint))}")


def check_range(settings: object, *names: str, low: float, below: float = float("inf")) -> None:
    """Refuse named attributes that are set and lie outside [low, below)."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and (isinstance(value, str) or not low <= value < below):
            upper = "" if below == float("inf") else f" and below {below}"
            raise InputError(f"{name} must be at least {low}{upper}, but it is {value!r}.")


def with_changes(default: _Settings, changes: _Settings | Mapping[str, Any]) -> _Settings:
    """Take a settings dataclass as it is, or a mapping as changes to `default` and to the dataclasses in it."""
    if not isinstance(changes, Mapping):
        return changes
    check_names(type(default), changes)
    values = dict(vars(default))
    for name, value in changes.items():
        values[name] = with_changes(values[name], value) if dataclasses.is_dataclass(values[name]) else value
    return type(default)(**values)


def plain(value: Any) -> Any:
    """`value` as built-in numbers, strings, lists and dicts."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return plain(value.value)
    return value.tolist() if hasattr(value, "tolist") else value


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _parameter_names(kind: type) -> set[str]:
    """The constructor's arguments, following `**kwargs` up to the base classes."""
    names: set[str] = set()
    for ancestor in kind.__mro__:
        if "__init__" in vars(ancestor):
            parameters = inspect.signature(vars(ancestor)["__init__"]).parameters
            names |= parameters.keys()
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return names - {"self"}


def accepted_by(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings that `kind` takes, which a class and its subclasses need not agree on."""
    known = _parameter_names(kind)
    return {name: value for name, value in settings.items() if name in known}


def check_names(kind: type, settings: Iterable[str]) -> None:
    """Refuse settings that `kind` does not take."""
    known = _parameter_names(kind)
    for name in settings:
        if name not in known:
            raise InputError(f"{kind.__name__} has no setting {name!r}. {suggest(name, known)}")


def as_list(value: Any) -> list[Any]:
    """The items of a Trainer argument that takes one item, several, or a switch."""
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, Iterable) else [value]
