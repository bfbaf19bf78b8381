"""Torch's optimisers with the habits of Huawei's fused ones. The real ones are tested in `test_real_wheel.py`."""

import inspect

import torch


def _fused(kind):
    class Fused(kind):
        is_fused_optimizer = True
        _linked = None  # The gradient tensors that were there at first. No others are ever read.

        def _link(self):
            weights = [weight for group in self.param_groups for weight in group["params"]]
            self._linked = self._linked or {weight: weight.grad for weight in weights if weight.grad is not None}
            return weights

        def zero_grad(self, set_to_none=False):
            if set_to_none:
                raise ValueError("set_to_none is not supported")
            self._link()
            for gradient in self._linked.values():
                gradient.zero_()

        @torch.no_grad()
        def step(self, closure=None):
            loss = closure and closure()
            actual = {weight: weight.grad for weight in self._link()}
            for weight in actual:
                weight.grad = self._linked.get(weight)
            for state in self.state.values():
                state.update({"step": torch.tensor(float(state["step"]))} if "step" in state else {})
            inspect.unwrap(kind.step, stop=lambda step: not hasattr(step, "hooked"))(self)
            for weight, gradient in actual.items():
                weight.grad = gradient
            return loss

    return Fused


NpuFusedAdam, NpuFusedAdamW, NpuFusedSGD = map(_fused, (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD))
