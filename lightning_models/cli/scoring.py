"""The `score` command."""

import json
from typing import Any

import torch

from lightning_models.accelerators import runtime
from lightning_models.accelerators.selection import uses_npu
from lightning_models.biggan import score_images
from lightning_models.callbacks.logs.report import as_table
from lightning_models.errors import InputError


def run(device: str | None, **settings: Any) -> None:
    is_json = settings.pop("json")
    if uses_npu((device or "auto").partition(":")[0]):
        runtime.torch_npu()  # Torch knows the device only once this is imported.
    device = device or str(torch.accelerator.current_accelerator(True) or "cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"There is no device {device} here. Give --device cpu.") from None
    scores = score_images(**settings, device=device)
    print(json.dumps(scores, indent=2) if is_json else as_table(scores))
