"""What users add to a model. For each mixin and model there is a class, such as `TransformerWithHead`."""

from typing import Any

import torch
from pytorch_lightning import Callback
from torch import nn

from lightning_models.core import catalog


class WithHead:
    def __init__(self, **settings: Any):
        super().__init__(**settings)
        self.head = nn.Linear(4, 1)


class WithOwnScore:
    """Its score is highest at step 4, and lowest at step 6."""

    def validation_step(self, batch, batch_idx):
        self.predictions = super().validation_step(batch, batch_idx)
        self.log("val/cer", {4: 9.0, 6: 1.0}.get(self.global_step, 5.0), batch_size=1)


class WithOwnHarm:
    """Its score gets worse with every step."""

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.log("val/harm", float(self.global_step))


class WithOwnScheduler:
    def configure_optimizers(self):
        made = super().configure_optimizers()
        optimizers = [one["optimizer"] for one in (made if isinstance(made, list) else [made])]
        halving = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
        return optimizers, [{"scheduler": scheduler, "interval": "step"} for scheduler in halving]


class WithObjects:
    def __init__(
        self, activation: nn.Module | None = None, extra: Any = None, more: list | None = None, **settings: Any
    ):
        super().__init__(**settings)
        self.activation = activation


class WithOwnCallbacks:
    def configure_callbacks(self):
        return [Callback()]


def subclass(mixin, name):
    return globals()[catalog.model_class(name).__name__ + mixin.__name__]


def path_of(mixin, name):
    return f"{__name__}.{subclass(mixin, name).__name__}"


for _model in map(catalog.model_class, catalog.model_names()):
    for _mixin in (WithHead, WithOwnScore, WithOwnHarm, WithOwnScheduler, WithObjects, WithOwnCallbacks):
        _name = _model.__name__ + _mixin.__name__
        globals()[_name] = type(_name, (_mixin, _model), {"__module__": __name__})
