"""What `doctor` tries on a device."""

from datetime import timedelta
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_models import kernels
from lightning_models.accelerators import NPUDDPStrategy, with_npu
from lightning_models.core import catalog
from lightning_models.core.distributed import all_ranks_together, from_all_ranks
from lightning_models.core.framework import Callback, DDPStrategy, LightningModule, Trainer
from lightning_models.core.randomness import seeded_cpu
from lightning_models.errors import LightningModelsError

_TOLERANCE = 1e-2  # Accelerators may multiply float32 matrices in a shorter format.
_QUIET: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def usable_precisions(kind: str) -> list[str]:
    has_bf16 = kernels.has_bfloat16(torch.device(kind))
    if kind == "cpu":  # Lightning turns 16-mixed into bfloat16 there.
        return ["32", "bf16-mixed" if has_bf16 else "bf16-mixed (emulated, so slower than 32)"]
    return ["32", "16-mixed", *(["bf16-mixed"] if has_bf16 else [])]


class _Fallbacks(TorchDispatchMode):
    """Notes the operators that meet NPU tensors and have a kernel for the CPU but none for the NPU."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_kernel, packet = torch._C._dispatch_has_kernel_for_dispatch_key, func.overloadpacket
        if any(isinstance(leaf, torch.Tensor) and leaf.device.type == "npu" for leaf in tree_leaves(args)):
            forms = [getattr(packet, name).name() for name in packet.overloads()]
            is_native = any(torch._C._dispatch_has_kernel(form) and has_kernel(form, "PrivateUse1") for form in forms)
            if not is_native and torch._C._dispatch_has_kernel(func.name()) and has_kernel(func.name(), "CPU"):
                self.names.add(packet.__name__)
        return func(*args, **(kwargs or {}))


class _FirstUpdate(Callback):
    """Keeps the first batch's loss and gradients. Dropout is off, since each device draws its own numbers."""

    def __init__(self) -> None:
        self.values: list[torch.Tensor] = []

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        for module in pl_module.modules():
            module.training = isinstance(module, torch.nn.RNNBase)  # cuDNN's have no backward pass in eval mode.

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self.values.append(loss.detach().cpu())

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        gradients = [weight.grad.flatten().cpu() for weight in pl_module.parameters() if weight.grad is not None]
        self.values.append(torch.cat(gradients))


def _first_update(name: str, kind: str) -> list[torch.Tensor]:
    recipe, recorder = catalog.load_recipe(f"{name}/demo"), _FirstUpdate()
    with seeded_cpu(0):
        model = catalog.model_class(name)(**recipe["model"])
    options = with_npu(accelerator=kind, devices=1, max_steps=1, limit_val_batches=0, callbacks=[recorder], **_QUIET)
    Trainer(**options).fit(model, datamodule=catalog.datamodule_class(name)(**recipe["data"]))
    return recorder.values[:2]


def compare_with_cpu(name: str, kind: str) -> str:
    """Train the model's demo for one step on the CPU and on the device."""
    expected = _first_update(name, "cpu")
    with _Fallbacks() as fallbacks:
        found = _first_update(name, kind)
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, expected, strict=True)]
    report = f"the loss differs from the CPU's by {errors[0]:.1e}, and the gradients by {errors[1]:.1e}"
    if not all(error <= _TOLERANCE for error in errors):
        raise LightningModelsError(report)
    return f"ok: {report}" + (
        f"; these fall back to the CPU: {', '.join(sorted(fallbacks.names))}" if fallbacks.names else ""
    )


class _Exchanges(LightningModule):
    """One update, with an exchange of each kind that a run makes."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def setup(self, stage: str) -> None:
        with all_ranks_together():
            if (ranks := from_all_ranks(self.global_rank)) != [0, 1]:
                raise LightningModelsError(f"the ranks 0 and 1 came through the host as {ranks}")

    def training_step(self, batch: object, batch_idx: int) -> torch.Tensor:
        return self.weight * (self.global_rank + 1)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.weight.grad != 1.5:
            raise LightningModelsError(f"the mean of 1 and 2 was {self.weight.grad} on rank {self.global_rank}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def try_collective(kind: str) -> str:
    """Through the strategy that `fit` takes. Its usual launcher would run the whole command again."""
    strategy = (NPUDDPStrategy if kind == "npu" else DDPStrategy)(start_method="spawn", timeout=timedelta(minutes=2))
    Trainer(accelerator=kind, strategy=strategy, devices=2, max_steps=1, **_QUIET).fit(_Exchanges(), range(1))
    return "ok: an update on two devices, and an exchange through their hosts"
