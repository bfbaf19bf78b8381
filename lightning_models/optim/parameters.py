"""Choosing parameters by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from lightning_models.core.settings import suggest
from lightning_models.errors import InputError


def select_parameters(module: nn.Module, patterns: Iterable[str], option: str | None) -> set[nn.Parameter]:
    """The parameters whose dotted names contain a pattern as whole parts: `bias`, `encoder.layers.0` or `*norm`.

    A tied parameter is chosen under any of its names. A pattern that matches nothing is an error in `option`, if given.
    """
    named = list(module.named_parameters(remove_duplicate=False))
    chosen = set()
    for pattern in patterns:
        matches = {parameter for name, parameter in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches and option:
            parts = {part for name, _ in named for part in name.split(".") if not part.isdigit()}
            raise InputError(f"{option}: no parameter's name has the part {pattern!r}. {suggest(pattern, parts)}")
        chosen |= matches
    return chosen
