"""How the device computes: compilation, TensorFloat-32, cuDNN's modes, and what an fp16 overflow leaves behind."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.core.framework import Callback, LightningModule, Trainer
from lightning_models.core.loops import ends_update, has_loss_scaler

_Calls = dict[nn.Module, Callable[..., Any]]


def compile_parts(module: Any) -> _Calls:
    """The module's `compiled_parts` or, if it names none, its children that have weights."""
    if hasattr(module, "compiled_parts"):
        parts, dynamic = module.compiled_parts(), not module.has_fixed_shapes
    else:
        parts, dynamic = [child for child in module.children() if list(child.parameters())], None
    return {part: torch.compile(part._call_impl, dynamic=dynamic) for part in parts}


@contextmanager
def compiled(calls: _Calls) -> Iterator[None]:
    """`nn.Module.compile`, for the length of a block."""
    before = {part: part._compiled_call_impl for part in calls}
    try:
        for part, call in calls.items():
            part._compiled_call_impl = call
        yield
    finally:
        for part, earlier in before.items():
            part._compiled_call_impl = earlier


class Numerics(Callback):
    """Training steps may be compiled and rounded. Outside them the model is as it was, and scores keep all digits.

    Args:
        compile: Run training steps through `torch.compile`.
        tf32: Whether a GPU may round their products. Null leaves that to the program.
        benchmark: Let cuDNN time its algorithms for them.
    """

    def __init__(self, *, compile: bool = False, tf32: bool | None = None, benchmark: bool = False) -> None:
        self.compile, self.tf32, self.benchmark = compile, tf32, benchmark
        self._calls: _Calls = {}
        self._step, self._scoring = ExitStack(), ExitStack()
        self._statistics: Tensor | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._calls = compile_parts(pl_module) if self.compile else {}
        self._statistics = _joined(buffers) if has_loss_scaler(trainer) and (buffers := _floats(pl_module)) else None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self.tf32 is not None:
            self._step.enter_context(kernels.tensor_float32(pl_module.device, self.tf32))
        self._step.enter_context(kernels.tuned_convolutions(pl_module.device, self.benchmark))
        self._step.enter_context(compiled(self._calls))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._step.close()
        if self._statistics is None or not ends_update(trainer, trainer.fit_loop.batch_idx):
            return
        # The loss scaler skips an update that overflowed, but its forward pass has spoilt running statistics.
        # They are mended after every update, since asking whether it was skipped would make the host wait.
        now = _joined(buffers := _floats(pl_module))
        self._statistics = now.where(now.isfinite(), self._statistics)
        parts = self._statistics.split([buffer.numel() for buffer in buffers])
        torch._foreach_copy_(buffers, [part.view_as(buffer) for part, buffer in zip(parts, buffers, strict=True)])

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoring.enter_context(kernels.exact_convolutions(trainer.strategy.root_device))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scoring.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._step.close()
        self._scoring.close()
        self._calls, self._statistics = {}, None

    on_exception = on_train_end


def _joined(buffers: list[Tensor]) -> Tensor:
    return torch.cat([buffer.detach().flatten() for buffer in buffers])


def _floats(module: LightningModule) -> list[Tensor]:
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]
