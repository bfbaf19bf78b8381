"""The runners that the models share: ours, the plain formula in eager PyTorch, and ONNX Runtime on that formula."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import CPU, Step, in_new_process
from benchmarks.race import Runner
from lightning_models import kernels
from lightning_models.core.extras import require
from lightning_models.optim.optimizers import OptimizerSettings, build_optimizer

Make = Callable[[bool, torch.device], Step]
"""Gives our step for True. For False it gives the plain one, which in inference is a `partial` over its inputs."""


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """The first one gives the loss and the logarithm of the gradient's norm, for runners to be compared by."""
    optimizer.zero_grad()
    with kernels.without_autocast(loss):
        loss.backward()
        is_first = not optimizer.state
        grads = [one.grad for group in optimizer.param_groups for one in group["params"] if one.grad is not None]
        size = nn.utils.get_total_norm(grads).log() if is_first else loss
        optimizer.step()
    return torch.stack([loss.detach(), size.detach()])


def training_step(network: nn.Module, loss: Callable[[], Tensor], *, tuned: bool, **adam: Any) -> Step:
    """An update by Adam: as our models build it, or as torch does by default."""
    fused = tuned and kernels.has_fused_optimizers(next(network.parameters()).device)
    optimizer = build_optimizer(network, OptimizerSettings("adam", lr=1e-4, **adam), fused=fused)
    return lambda: update(optimizer, loss())


def training_runners(make: Make, plain: str = "Plain PyTorch", tolerance: float = 1e-3) -> list[Runner]:
    return [Runner("Ours", partial(make, True)), Runner(plain, partial(make, False), tolerance)]


def inference_runners(make: Make) -> list[Runner]:
    return [*training_runners(make), Runner("ONNX Runtime", partial(_onnx_runtime, make), cpu_only=True)]


def _export(make: Make, path: Path) -> list[Any]:
    torch.manual_seed(0)
    step: Any = make(False, CPU)
    step()
    holder = nn.Module()
    holder.forward = step.func
    with warnings.catch_warnings(action="ignore"):  # The older exporter takes seconds, and writes ONNX's own GRU.
        torch.onnx.export(holder, step.args, path, dynamo=False)
    return [tensor.numpy() for tensor in step.args]


def _onnx_runtime(make: Make, device: torch.device) -> Step:
    runtime = require("onnxruntime", "bench")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or its idle threads slow the next runner.
    with tempfile.TemporaryDirectory() as folder:
        arrays = in_new_process(_export, make, path := Path(folder, "plain.onnx"))
        session = runtime.InferenceSession(path, options)
    feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feed)[0]
