"""Optimisers and learning rate schedules, chosen by plain settings from YAML or Python."""

from lightning_models.optim.muon import Muon
from lightning_models.optim.optimizers import OptimizerSettings
from lightning_models.optim.schedules import Schedule, ScheduleSettings

__all__ = ["Muon", "OptimizerSettings", "Schedule", "ScheduleSettings"]
