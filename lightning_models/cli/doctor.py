"""The `doctor` command: versions, devices and a short self-check, as text for a bug report."""

import importlib.metadata
import logging
import platform
from collections.abc import Callable, Iterator
from functools import partial

import torch

from lightning_models.accelerators import runtime
from lightning_models.cli import self_check
from lightning_models.core import catalog
from lightning_models.core.framework import AcceleratorRegistry
from lightning_models.core.reporting import LOGGER

_PACKAGES = ("lightning-models", "torch", "torch-npu", "pytorch-lightning", "jsonargparse", "numpy", "sentencepiece")


def run(accelerator: str) -> None:
    LOGGER.setLevel(logging.ERROR)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        _show(package, _version(package))
    _show("cpu", f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    present = [kind for kind in ("npu", "cuda", "mps") if AcceleratorRegistry[kind]["accelerator"].is_available()]
    _show("cuda", _devices("cuda") if "cuda" in present else "none")
    _show("npu", _devices("npu") if "npu" in present else f"none: {runtime.problem()}")
    kind = [*present, "cpu"][0] if accelerator == "auto" else accelerator
    failures = int(runtime.version_mismatch() is not None)
    print(f"\nChecks on {kind}")
    if kind not in (*present, "cpu"):
        _show("device", "FAILED: there is none")
        raise SystemExit(1)
    for name, check in _checks(kind):
        try:
            _show(name, check())
        except Exception as error:  # Whatever went wrong belongs in the report, and the other checks still run.
            _show(name, f"FAILED: {type(error).__name__}: {error}")
            failures += 1
    print(f"\n{failures} problem(s) found." if failures else "\nNo problems found.")
    if failures:
        raise SystemExit(1)


def _checks(kind: str) -> Iterator[tuple[str, Callable[[], str]]]:
    yield "precisions", lambda: ", ".join(self_check.usable_precisions(kind))
    for model in catalog.model_names():
        yield model, partial(self_check.compare_with_cpu, model, kind)
    if kind in ("cuda", "npu") and torch.get_device_module(kind).device_count() > 1:
        yield "collective", partial(self_check.try_collective, kind)


def _show(name: str, text: str) -> None:
    print(f"{name:<18} {text}", flush=True)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices(kind: str) -> str:
    module = torch.get_device_module(kind)
    return f"{module.device_count()} x {module.get_device_name(0)}"
