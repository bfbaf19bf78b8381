"""Eval mode for a module that several threads use at once."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

# Kept apart from the modules, which must stay fit to copy and pickle.
_LOCK = threading.RLock()
_USERS = Counter[nn.Module]()
_MODES: dict[nn.Module, dict[nn.Module, bool]] = {}


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """The first user to come notes every submodule's mode, and the last to leave puts them back."""
    with _LOCK:
        if not _USERS[model]:
            _MODES[model] = {module: module.training for module in model.modules()}
            model.eval()
        _USERS[model] += 1
    try:
        yield
    finally:
        with _LOCK:
            _USERS[model] -= 1
            if not _USERS[model]:
                del _USERS[model]
                for module, training in _MODES.pop(model).items():
                    module.training = training
