"""Counting the operators at which the host would wait for a real device."""

import json
import traceback
from pathlib import Path

import torch
from pytorch_lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAIT_FLAGS = ["--trainer.callbacks+=tests.waits.WaitCounter"]
FIRST_STEP, LAST_STEP = 2, 6
_READING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "_linalg_check_errors", "bincount")


def _waits(operator, args, kwargs, result):
    name, tensors = operator.overloadpacket.__name__, [x for x in tree_leaves((args, result)) if torch.is_tensor(x)]
    if all(tensor.is_cpu for tensor in tensors):
        return False
    if name in ("_to_copy", "copy_"):
        is_queued = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        return any(tensor.is_cpu for tensor in tensors) and (result.is_cpu or not is_queued)
    is_masked = name.startswith("index") and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    return name in _READING or is_masked


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if _waits(operator, args, kwargs or {}, result):
            caller = next(f for f in reversed(traceback.extract_stack()[:-1]) if "/torch/" not in f.filename)
            self.places.append(f"{operator} in {Path(caller.filename).name}:{caller.lineno}")
        return result


class WaitCounter(Callback):
    """Writes the waits of whole turns of the loop to `waits.json`."""

    def on_train_batch_end(self, trainer, *_, **__):
        if trainer.global_step == FIRST_STEP:
            self.mode = Waits().__enter__()
        elif trainer.global_step == LAST_STEP:
            self.mode.__exit__(None, None, None)
            Path("waits.json").write_text(json.dumps(self.mode.places))
