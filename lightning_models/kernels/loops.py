"""The way to the compiled loops, which loads numba only once one of them is needed."""

import functools
import importlib
from types import ModuleType


@functools.cache
def loops() -> ModuleType:
    return importlib.import_module("lightning_models.kernels.compiled")
