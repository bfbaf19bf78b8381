"""Inference with a module that several threads use at once."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_models import kernels

# Kept apart from the modules, which must stay fit to copy and pickle.
_LOCK = threading.RLock()
_USERS = Counter[nn.Module]()
_MODES: dict[nn.Module, bool] = {}


@contextmanager
def inference(network: nn.Module, gradients: bool = False) -> Iterator[None]:
    """Eval mode, by default without gradients. The last thread to leave a submodule puts its mode back.

    It sets the flags, and calls no `train`, in which some adapters would merge their weights.
    """
    modules, device = list(network.modules()), next(network.parameters()).device
    with _LOCK:
        for module in modules:
            _MODES.setdefault(module, module.training)
            # cuDNN gives a recurrent layer no gradients in eval mode. Without dropout, its modes are alike.
            is_kept = gradients or (_USERS[module] > 0 and module.training)
            module.training = isinstance(module, nn.RNNBase) and not module.dropout and is_kept
            _USERS[module] += 1
    try:
        with torch.set_grad_enabled(gradients), kernels.exact_convolutions(device):
            yield
    finally:
        with _LOCK:
            for module in modules:
                _USERS[module] -= 1
                if not _USERS[module]:
                    del _USERS[module]
                    module.training = _MODES.pop(module)
