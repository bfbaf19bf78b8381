"""The `lightning-models` command. `CLI` is imported when it is first used, since it needs torch."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_models.cli.entry import main

if TYPE_CHECKING:
    from lightning_models.cli.lightning_cli import CLI

__all__ = ["CLI", "main"]


def __getattr__(name: str) -> Any:
    if name == "CLI":
        return importlib.import_module(f"{__name__}.lightning_cli").CLI
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
