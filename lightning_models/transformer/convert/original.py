"""A model and a run to continue, from either program's files."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_models.checkpoints.format import RECORD, RUN_SETTINGS
from lightning_models.checkpoints.importing import continuation
from lightning_models.checkpoints.loading import Model, with_weights
from lightning_models.core.loops import Position
from lightning_models.transformer.convert import fairseq, huggingface


def _comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """Published scores are of whole, unprotected lines."""
    return settings | {"documents": {"in_scoring": False} | settings.get("documents", {})}


def read_model(kind: type[Model], path: Path, settings: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    if (files := huggingface.locate(path, settings)) is not None:
        published = huggingface.read(files, settings)
        model = with_weights(kind, _comparable(published.settings), published.assets, published.weights, path)
        return model, continuation(model, Position(), {})
    original = fairseq.read(path, settings)
    model = with_weights(kind, _comparable(original.settings), original.assets, original.weights, path)
    checkpoint = continuation(model, original.run.position, original.optimizer_states)
    checkpoint[RECORD] |= {"plateau": asdict(original.run.plateau), RUN_SETTINGS: original.run.run_settings()}
    return model, checkpoint | {"datamodule_hyper_parameters": original.run.data_settings()}
