"""The `lightning-models` command."""

from lightning_models.cli.entry import main

__all__ = ["main"]
