"""A LightningDataModule for each model, imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_models.core import catalog

if TYPE_CHECKING:
    from lightning_models.datamodules.base import BaseDataModule
    from lightning_models.datamodules.biggan import BigGANDataModule
    from lightning_models.datamodules.postnet import PostNetDataModule
    from lightning_models.datamodules.rawnet2 import RawNet2DataModule
    from lightning_models.datamodules.transformer import TransformerDataModule
    from lightning_models.datamodules.waveglow import WaveGlowDataModule

__all__ = [
    "BaseDataModule",
    "BigGANDataModule",
    "PostNetDataModule",
    "RawNet2DataModule",
    "TransformerDataModule",
    "WaveGlowDataModule",
]


def __getattr__(name: str) -> Any:
    if name == "BaseDataModule":
        return importlib.import_module(f"{__name__}.base").BaseDataModule
    model = name.removesuffix("DataModule").lower()
    if name.endswith("DataModule") and model in catalog.model_names():
        return catalog.datamodule_class(model)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
