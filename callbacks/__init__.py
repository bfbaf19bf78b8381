"""Callbacks for any LightningModule. `trainer_arguments` puts them together into a run folder."""

from lightning_models.callbacks.arguments import trainer_arguments
from lightning_models.callbacks.averaging import AveragingSettings
from lightning_models.callbacks.checkpoints import CheckpointSettings
from lightning_models.callbacks.predictions import PredictionWriter
from lightning_models.callbacks.resume import ExactResume
from lightning_models.callbacks.signals import SafeStop
from lightning_models.callbacks.stopping import StoppingSettings

__all__ = [
    "AveragingSettings",
    "CheckpointSettings",
    "ExactResume",
    "PredictionWriter",
    "SafeStop",
    "StoppingSettings",
    "trainer_arguments",
]
