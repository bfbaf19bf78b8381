"""Making Huawei's fused optimisers (`torch_npu.optim.NpuFused*`) work under Lightning."""

from typing import Any

import torch


def is_fused(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(optimizer, "is_fused_optimizer", False)


class FusedOptimizerGuard:
    """Such an optimiser turns gradients into views of one flat buffer, once, and from then on reads only the buffer."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        for weight in weights:  # One that has no gradient now would be left out for good.
            weight.grad = torch.zeros_like(weight)
        optimizer.zero_grad(set_to_none=False)  # This builds the buffer.
        self._views = {weight: weight.grad for weight in weights}
        optimizer.register_step_pre_hook(self._run_closure_first)
        optimizer.register_load_state_dict_post_hook(_count_steps_in_integers)

    def relink(self) -> None:
        """Undo `Module.zero_grad`, which Lightning calls before each validation, and whatever else replaced a view."""
        for weight, view in self._views.items():
            if weight.grad is not view:
                weight.grad = view.zero_() if weight.grad is None else view.copy_(weight.grad)

    def _run_closure_first(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Their `step` calls the closure with gradients off, so Lightning's backward pass would fail in it."""
        if (closure := options.get("closure")) is not None:
            with torch.enable_grad():
                loss = closure()
            options = options | {"closure": lambda: loss}
        self.relink()
        return args, options


def _count_steps_in_integers(optimizer: torch.optim.Optimizer) -> None:
    """Torch's Adam saves its step as a tensor, which Huawei's would share between two counters and so raise twice."""
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = int(state["step"])
