"""A LightningModule that is none of ours, and a way to run a test where the NPU is."""

import functools
import importlib

import torch
from pytorch_lightning import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

import lightning_models.accelerators  # noqa: F401
from tests.commands import call
from tests.npu import rig


def on_simulated_npu(ranks=1, **env):
    """Run the decorated test in processes that can import the simulated `torch_npu`."""

    def decorate(test):
        @functools.wraps(test)
        def in_subprocess(**parameters):
            call(_call, test.__module__, test.__name__, parameters, ranks=ranks, env=rig.simulated() | env).succeeded()

        return in_subprocess

    return decorate


def _call(module, name, parameters):
    importlib.import_module("torch_npu")  # `import torch` would, but the fork server has done that already.
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)


class Plain(LightningModule):
    def __init__(self, optimizer=torch.optim.SGD, middle=torch.nn.Tanh, batch_size=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 5), middle(), torch.nn.Linear(5, 1))
        self.make_optimizer, self.batch_size, self.seen = optimizer, batch_size, set()

    def training_step(self, batch, batch_idx):
        output = self.layers(batch[0])
        self.seen.add((str(output.device), output.dtype))
        return (output.float() - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.01)

    def train_dataloader(self):
        values = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
        mine = values[self.global_rank :: self.trainer.world_size]
        return DataLoader(TensorDataset(mine, mine.sum(1, keepdim=True) / 8), self.batch_size)

    val_dataloader = train_dataloader


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    npu = {"accelerator": "npu", "strategy": "npu_single", "devices": 1}
    return Trainer(**quiet | npu | {"max_steps": 6, "use_distributed_sampler": False} | options)


def trained(model, **options):
    trainer(**options).fit(model)
    return model.state_dict()


def trained_on_cpu(model, **options):
    return trained(model, accelerator="cpu", strategy="auto", **options)
