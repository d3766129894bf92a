"""A model whose result depends on every random draw and on its mode, and ways to compare runs."""

import threading

import torch
from torch import nn

from tests.models import Regressor, loader, quiet_trainer

WAIT = 20


class Noisy(Regressor):
    def __init__(self):
        torch.manual_seed(3)
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train_dataloader(self):
        return loader(4, 4, shuffle=True)


class Block:
    """A handler that stays until it's released."""

    def __init__(self, trainer, signal):
        self.entered, self.released = threading.Event(), threading.Event()
        trainer.on(signal, self.stay, once=True)

    def stay(self, event):
        self.entered.set()
        assert self.released.wait(WAIT)


def trainer_for(**flags):
    return quiet_trainer(**{"enable_checkpointing": False, "auto_save": True, "resume": "strict", **flags})


def bits(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


def trained(ckpt_path=None, **flags):
    module = Noisy()
    trainer_for(**flags).fit(module, ckpt_path=ckpt_path)
    return bits(module)


def resumed(ckpt_path="auto", **flags):
    """The bits after a resume, and the number of batches that it trained."""
    trainer, module, batches = trainer_for(**flags), Noisy(), []
    trainer.on("train_batch.started", batches.append)
    torch.manual_seed(99)
    trainer.fit(module, ckpt_path=ckpt_path)
    return bits(module), len(batches)
