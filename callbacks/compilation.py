"""Compilation, TensorFloat-32 and cuDNN's benchmark mode, for training steps alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from lightning_models import kernels
from lightning_models.core.framework import Callback, LightningModule, Trainer

_Forwards = list[tuple[nn.Module, Callable[..., Any]]]


def compile_forwards(module: Any) -> _Forwards:
    """Of the module's `compiled_parts` or, if it names none, of its children that have weights."""
    if hasattr(module, "compiled_parts"):
        parts, dynamic = module.compiled_parts(), not module.has_fixed_shapes
    else:
        parts, dynamic = [child for child in module.children() if list(child.parameters())], None
    return [(part, torch.compile(part.forward, dynamic=dynamic)) for part in parts]


@contextmanager
def replaced_forwards(forwards: _Forwards) -> Iterator[None]:
    for part, forward in forwards:
        part.forward = forward
    try:
        yield
    finally:
        for part, _ in forwards:
            del part.forward


class CompileAndTF32(Callback):
    """Outside a training step the model is as it was, so checkpoints keep their keys and scores stay exact."""

    def __init__(self, *, compile: bool, tf32: bool, benchmark: bool = False) -> None:
        self.compile, self.tf32, self.benchmark = compile, tf32, benchmark
        self._forwards: _Forwards = []
        self._step = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._forwards = compile_forwards(pl_module) if self.compile else []

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._step.enter_context(kernels.tensor_float32(pl_module.device, self.tf32))
        self._step.enter_context(kernels.tuned_convolutions(pl_module.device, self.benchmark))
        self._step.enter_context(replaced_forwards(self._forwards))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._step.close()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._step.close()
        self._forwards = []

    on_exception = on_train_end
