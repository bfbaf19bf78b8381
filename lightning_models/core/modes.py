"""Inference with a module that several threads use at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_models import kernels

# Kept apart from the modules, which must stay fit to copy and pickle.
_LOCK = threading.RLock()
_HELD: dict[nn.Module, tuple[int, bool]] = {}  # How many blocks are open, and the mode before the first.


def _set_mode(module: nn.Module, training: bool) -> None:
    if module.training != training:  # A module's attributes are slow to set.
        module.training = training


@contextmanager
def inference(network: nn.Module, gradients: bool = False) -> Iterator[None]:
    """Eval mode, by default without gradients. The last thread to leave a submodule puts its mode back.

    It sets the flags, and calls no `train`, in which some adapters would merge their weights.
    """
    modules, device = kernels.parts_of(network), next(network.parameters()).device
    with _LOCK:
        for module in modules:
            users, mode = _HELD.get(module, (0, module.training))
            _HELD[module] = users + 1, mode
            # cuDNN gives a recurrent layer no gradients in eval mode. Without dropout, its modes are alike.
            is_kept = gradients or (users > 0 and module.training)
            _set_mode(module, is_kept and isinstance(module, nn.RNNBase) and not module.dropout)
    try:
        with torch.set_grad_enabled(gradients), kernels.exact_convolutions(device):
            yield
    finally:
        with _LOCK:
            for module in modules:
                users, mode = _HELD.pop(module)
                if users > 1:
                    _HELD[module] = users - 1, mode
                else:
                    _set_mode(module, mode)
