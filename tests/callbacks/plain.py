"""A LightningModule and a datamodule that know nothing of us."""

import random

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    """Every item is augmented anew, by all three of the usual generators."""

    def __init__(self, size=22):
        self.points = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = torch.randn(3) + random.random() + np.random.rand()
        return self.points[index] + 0.1 * noise, self.points[index].sum()


class Regression(LightningModule):
    def __init__(self, width: int, lr: float = 0.01, schedule: str = "step"):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))
        self.register_buffer("epochs_begun", torch.zeros(()))

    def on_train_epoch_start(self):
        self.epochs_begun += 1

    def training_step(self, batch, batch_idx):
        return (self.layers(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("error", self.training_step(batch, batch_idx), sync_dist=True)
        self.log("worsening", float(self.current_epoch), sync_dist=True)

    def predict_step(self, batch):
        return self.layers(batch[0])

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.Adam(self.parameters(), self.hparams.lr), torch.optim.lr_scheduler
        if self.hparams.schedule == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "worsening"}
        if self.hparams.schedule == "cycle":
            cycle = schedulers.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
        return [optimizer], [schedulers.StepLR(optimizer, 1, 0.5)]


class TakingTurns(Regression):
    """Two optimisers, each of which advances Lightning's `global_step`."""

    def __init__(self, width: int):
        super().__init__(width)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers() if self.training else ():
            optimizer.zero_grad()
            self.manual_backward(loss := super().training_step(batch, batch_idx))
            optimizer.step()
            self.log("loss", loss)
        return super().training_step(batch, batch_idx).detach()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.01) for part in (self.layers[:2], self.layers[2:])]


class Points(LightningDataModule):
    def __init__(self, batch_size: int = 4, num_workers: int = 0):
        super().__init__()
        self.batch_size, self.num_workers = batch_size, num_workers

    def train_dataloader(self):
        return DataLoader(Noisy(), self.batch_size, shuffle=True, num_workers=self.num_workers, drop_last=True)

    def val_dataloader(self):
        return DataLoader(Noisy(8), batch_size=4)

    predict_dataloader = val_dataloader
