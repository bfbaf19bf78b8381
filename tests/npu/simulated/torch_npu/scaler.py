"""Torch's loss scaler with the habits of Huawei's. The real one is tested in `test_real_wheel.py`."""

import torch


class GradScaler(torch.amp.GradScaler):
    def __init__(self, init_scale=2.0**16, dynamic=True):
        super().__init__("npu", init_scale)
        self._dynamic = dynamic

    def unscale_(self, optimizer):
        """Torch's goes through float64."""
        state = self._per_optimizer_states[id(optimizer)]
        found_inf = torch.zeros_like(self._scale)
        state["found_inf_per_device"] = self._unscale_grads_(optimizer, self._scale.reciprocal(), found_inf, False)
        state["stage"] = torch.amp.grad_scaler.OptState.UNSCALED

    def _maybe_opt_step(self, optimizer, optimizer_state, *args, **kwargs):
        if self._dynamic and any(found.item() for found in optimizer_state["found_inf_per_device"].values()):
            print("overflow")
            return None
        return optimizer.step(*args, **kwargs)

    def state_dict(self):
        return super().state_dict() | {"dynamic": self._dynamic}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self._dynamic = state_dict["dynamic"]
