"""Profilers that record a few training batches and write a Chrome trace."""

import os
from pathlib import Path
from typing import Any

import torch

from lightning_models.accelerators import runtime
from lightning_models.core.framework import Profiler
from lightning_models.core.settings import local_path


class TraceProfiler(Profiler):
    """Records `active` training batches after `warmup` others, on the CPU and on CUDA.

    Each process writes `<dirpath>/trace-<local rank>.json`, which opens in Perfetto or at chrome://tracing.
    """

    def __init__(self, dirpath: str | os.PathLike[str] | None = None, warmup: int = 3, active: int = 5) -> None:
        super().__init__(None if dirpath is None else local_path(dirpath))
        self.warmup, self.active = warmup, active
        self._batches = 0
        self._recording: Any = None

    @property
    def trace_path(self) -> Path:
        return Path(self.dirpath or ".") / f"trace-{self.local_rank}.json"

    def _recorder(self) -> Any:
        return torch.profiler.profile(record_shapes=True)  # By default it records every device that it can.

    def start(self, action_name: str) -> None:
        if action_name == "run_training_batch" and self._batches == self.warmup:
            self._recording = self._recorder()
            self._recording.start()

    def stop(self, action_name: str) -> None:
        if action_name == "run_training_batch":
            self._batches += 1
            if self._batches == self.warmup + self.active:
                self._write()

    def teardown(self, stage: str | None) -> None:
        self._write()
        super().teardown(stage)

    def _write(self) -> None:
        if self._recording is not None:
            recording, self._recording = self._recording, None
            recording.stop()
            self.trace_path.parent.mkdir(parents=True, exist_ok=True)
            recording.export_chrome_trace(str(self.trace_path))


class NPUProfiler(TraceProfiler):
    """The same through torch-npu's profiler, since torch's own does not see the NPU."""

    def _recorder(self) -> Any:
        profiler = runtime.torch_npu().profiler
        activities = [profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU]
        return profiler.profile(activities=activities, record_shapes=True)
