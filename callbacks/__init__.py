"""The run folder: checkpoints, stopping, logs, samples and reports. `trainer_arguments` puts them together."""

from lightning_models.callbacks.arguments import trainer_arguments
from lightning_models.callbacks.averaging import AveragingSettings
from lightning_models.callbacks.checkpoints import CheckpointSettings
from lightning_models.callbacks.predictions import PredictionWriter
from lightning_models.callbacks.stopping import StoppingSettings

__all__ = ["AveragingSettings", "CheckpointSettings", "PredictionWriter", "StoppingSettings", "trainer_arguments"]
