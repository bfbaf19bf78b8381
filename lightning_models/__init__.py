"""Classic networks on PyTorch Lightning. A model is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_models.core import catalog
from lightning_models.core.allocator import keep_freed_memory
from lightning_models.core.catalog import load_recipe
from lightning_models.errors import InputError, LightningModelsError, TrainingDivergedError

if TYPE_CHECKING:
    from lightning_models.biggan import BigGAN
    from lightning_models.core.module import BaseModule
    from lightning_models.postnet import PostNet
    from lightning_models.rawnet2 import RawNet2
    from lightning_models.transformer import Transformer
    from lightning_models.waveglow import WaveGlow

__all__ = [
    "BaseModule",
    "BigGAN",
    "InputError",
    "LightningModelsError",
    "PostNet",
    "RawNet2",
    "TrainingDivergedError",
    "Transformer",
    "WaveGlow",
    "keep_freed_memory",
    "load_recipe",
]


def __getattr__(name: str) -> Any:
    if name == "BaseModule":
        return importlib.import_module(f"{__name__}.core.module").BaseModule
    if name != name.lower() and name.lower() in catalog.model_names():
        return catalog.model_class(name.lower())
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
