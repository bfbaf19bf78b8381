"""Optional dependencies, which are imported when they are first used."""

import importlib
from typing import Any

from lightning_models.errors import InputError


def require(module: str, extra: str, purpose: object = "This") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(f"{purpose} needs {package}. Install it: pip install 'lightning-models[{extra}]'") from None
