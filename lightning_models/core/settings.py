"""Checks and conversions for settings, which are stored as plain values so that checkpoints load without code."""

import dataclasses
import difflib
import enum
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeGuard, TypeVar, get_args, get_origin, get_type_hints

from lightning_models.errors import InputError

_Settings = TypeVar("_Settings")
_Function = TypeVar("_Function", bound=Callable[..., Any])
if TYPE_CHECKING:
    OrChanges: TypeAlias = _Settings | Mapping[str, Any]
else:

    class OrChanges:
        """To a type checker, a settings dataclass or a dict of changes. The parser must see the dataclass alone."""

        def __class_getitem__(cls, kind: type) -> type:
            return kind


# The scheme, any login and the place, before any query. A place ends where a chained URL begins.
_URL = re.compile(r"""(\b\w+://)(?:([^\s/?"]*)@)?((?:(?!\b\w+://)[^\s?"'])*)(?:\?[^\s"']*)?""")


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user has typed it. A shell leaves the `~` in `--output=~/x`, and a name may start with one."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for `~draft.txt`.)


def without_credentials(text: str) -> str:
    """`text` with the login and the query, which may hold a signature, cut from each URL in it."""

    def cut(url: re.Match[str]) -> str:
        scheme, user, place = url.groups()
        is_address = user and ":" not in user and not scheme.lower().startswith("http")  # Such as Azure's container.
        return f"{scheme}{user}@{place}" if is_address else scheme + place

    return _URL.sub(cut, text) if "://" in text else text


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
        is_group = dataclasses.is_dataclass(values[name])
        values[name] = with_changes(values[name], value) if is_group else plain(value) if is_list(value) else value
    return type(default)(**values)


def fields_among(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are fields of the dataclass `kind`."""
    return {field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Hydra's lists count too, which are no `list`."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def plain(value: Any) -> Any:
    """`value` as built-in numbers, strings, lists and dicts."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if is_list(value):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return plain(value.value)
    return value.tolist() if hasattr(value, "tolist") else value


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as plain values, without credentials, and without the objects that a checkpoint cannot hold."""
    return {name: _cleaned(value) for name, value in plain(settings).items() if _is_plain(value)}


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _cleaned(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(_cleaned, value)]
    return without_credentials(value) if isinstance(value, str) else value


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


@functools.lru_cache
def parameter_types(kind: type) -> Mapping[str, Any]:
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


def is_default(kind: type, name: str, value: object) -> bool:
    """Whether the constructor would take that very `value` if it were not given `name`."""
    signatures = (
        inspect.signature(vars(one)["__init__"]).parameters for one in kind.__mro__ if "__init__" in vars(one)
    )
    return next((parameters[name].default is value for parameters in signatures if name in parameters), False)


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


def with_keywords(settings: type) -> Callable[[_Function], _Function]:
    """Show a TypedDict's keys in place of a method's `**settings`, so that notebooks complete them."""

    def decorate(function: _Function) -> _Function:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        named = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
        hints = get_type_hints(settings).items()
        more = [inspect.Parameter(name, keyword, default=..., annotation=hint) for name, hint in hints]
        function.__signature__ = signature.replace(parameters=[*named, *more])  # type: ignore[attr-defined]
        return function

    return decorate
