"""Checks and conversions for settings, which are stored as plain values so that checkpoints load without code."""

import dataclasses
import difflib
import enum
import inspect
import os
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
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
        value = getattr(settings, name, None)
        if type(None) in get_args(hint) and value is not None:
            hint = get_args(hint)[0]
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


def fields_among(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are fields of the dataclass `kind`."""
    return {field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}


def plain(value: Any) -> Any:
    """`value` as built-in numbers, strings, lists and dicts."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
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


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as plain values, without those that hold objects: a checkpoint could not open with them."""
    values = plain(settings)
    return {name: value for name, value in values.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | bytes | int | float)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def parameter_types(kind: type) -> dict[str, Any]:
    """The constructor's arguments and their annotations, following `**kwargs` up to the base classes."""
    types: dict[str, Any] = {}
    for ancestor in kind.__mro__:
        if (constructor := vars(ancestor).get("__init__")) is not None:
            parameters = inspect.signature(constructor).parameters
            for name, parameter in list(parameters.items())[1:]:
                if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                    types.setdefault(name, _annotation(constructor, parameter))
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return types


def _annotation(function: Any, parameter: inspect.Parameter) -> Any:
    """Resolved one at a time, so that a name that exists only for type checkers leaves the others known."""
    if parameter.annotation is parameter.empty:
        return Any if parameter.default is None or parameter.default is parameter.empty else type(parameter.default)
    holder = SimpleNamespace(__annotations__={"": parameter.annotation})
    try:
        return get_type_hints(holder, inspect.unwrap(function).__globals__)[""]
    except (NameError, TypeError):
        return parameter.annotation


def accepted_by(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings that `kind` takes, which a class and its subclasses need not agree on."""
    known = parameter_types(kind)
    return {name: value for name, value in settings.items() if name in known}


def check_names(kind: type, settings: Iterable[str]) -> None:
    """Refuse settings that `kind` does not take."""
    known = parameter_types(kind)
    for name in settings:
        if name not in known:
            groups = [group for group, hint in known.items() if name in _field_names(hint)]
            advice = f"It belongs in {groups[0]}: {as_nested(groups[0], name)}." if groups else suggest(name, known)
            raise InputError(f"{kind.__name__} has no setting {name!r}. {advice}")


def _field_names(hint: Any) -> list[str]:
    groups = (kind for kind in (hint, *get_args(hint)) if dataclasses.is_dataclass(kind))
    return [field.name for group in groups for field in dataclasses.fields(group)]


def as_nested(group: str, *names: str) -> str:
    """How to give settings of a group of the model's."""
    values, flags = ", ".join(f'"{name}": ...' for name in names), " ".join(f"--model.{group}.{x} ..." for x in names)
    return f"give {group}={{{values}}} in Python, or {flags} on the command line"


def as_list(value: Any) -> list[Any]:
    """The items of a Trainer argument that takes one item, several, or a switch."""
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, Iterable) else [value]
