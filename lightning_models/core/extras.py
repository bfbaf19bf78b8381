"""Optional dependencies, which are imported when they are first used."""

import importlib
from typing import Any

from lightning_models.errors import InputError


def how_to_install(extra: str) -> str:
    """The package is on no index, so its name alone would not do."""
    return f"Run pip install '.[{extra}]' in a clone of lightning-models."


def require(module: str, extra: str, purpose: object = "This") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(f"{purpose} needs {package}. {how_to_install(extra)}") from None
