"""What Lightning's Tuner and its averaging and fine-tuning callbacks need of a model."""

from typing import Any

from lightning_models.core.framework import (
    BaseFinetuning,
    Callback,
    LearningRateFinder,
    LightningModule,
    StochasticWeightAveraging,
    Trainer,
    WeightAveraging,
)
from lightning_models.core.loops import callbacks_of
from lightning_models.errors import InputError

NEED_NETWORK = (BaseFinetuning, StochasticWeightAveraging, WeightAveraging)


class EarlyNetwork(Callback):
    """Those callbacks copy or freeze the network in their `setup`, before Lightning would have it built."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        pl_module.seed = trainer.strategy.broadcast(pl_module.seed)
        pl_module.configure_model()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """On a resume, `BaseFinetuning` restores the groups that it had added, but leaves their layers frozen."""
        trained = {x for optimizer in trainer.optimizers for group in optimizer.param_groups for x in group["params"]}
        for layer in pl_module.modules() if trainer.global_step and callbacks_of(trainer, BaseFinetuning) else ():
            if any(x in trained and not x.requires_grad for x in layer.parameters(recurse=False)):
                BaseFinetuning.make_trainable(layer)


def refuse_one_optimizer_tools(trainer: Trainer, averaging: str, rates: str) -> None:
    """Lightning refuses these too, but cannot name what replaces them."""
    if callbacks_of(trainer, StochasticWeightAveraging):
        raise InputError(f"StochasticWeightAveraging serves one optimiser, and this model has two. Use {averaging}.")
    if callbacks_of(trainer, LearningRateFinder):
        raise InputError(
            f"lr_find serves one optimiser, and this model has two. Compare short runs with several {rates}, as "
            "examples/optuna_study.py does."
        )
