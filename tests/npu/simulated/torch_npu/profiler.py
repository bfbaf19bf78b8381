"""Torch's profiler under torch-npu's names."""

import types

import torch

ProfilerActivity = types.SimpleNamespace(CPU="CPU", NPU="NPU")


class profile(torch.profiler.profile):
    def __init__(self, *, activities, record_shapes=False):
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=record_shapes)
        self.preset_metadata_json("simulated_npu_activities", f'"{" ".join(activities)}"')
