"""Finding out before training whether a batch fits in memory."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from lightning_models.callbacks.scores import is_tuning
from lightning_models.core.framework import Trainer
from lightning_models.errors import is_out_of_memory

_Batch = TypeVar("_Batch")
_STATES_PER_WEIGHT = 2  # Adam's.


def fits_in_memory(trainer: Trainer, loss: Callable[[_Batch], Tensor], batch: _Batch) -> bool:
    """Go forward and backward, with room held for an optimiser state that is yet to come. Nothing is changed."""
    weights = [weight for weight in trainer.lightning_module.parameters() if weight.requires_grad]
    has_state = any(optimizer.state for optimizer in trainer.optimizers)
    try:
        held = [] if has_state else [torch.empty_like(weight) for weight in weights * _STATES_PER_WEIGHT]
        with trainer.precision_plugin.train_step_context():
            value = loss(batch)
        torch.autograd.grad(value, weights, allow_unused=True)  # Unlike `backward`, this wakes no DDP hook.
        held.clear()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or is_tuning(trainer):  # The Tuner waits for this very error.
            raise
        return False
    return True
