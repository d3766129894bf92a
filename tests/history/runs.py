"""A small run with dropout and shuffling, which can be made to go wrong at any step."""

import os
import signal

import torch

import stepwell as sw
from stepwell.loggers import CSVLogger
from tests.models import Regressor, loader, quiet_trainer


class Noisy(Regressor):
    def __init__(self, lr=0.1, fault=None, at=None, api_key=None):
        super().__init__()
        self.save_hyperparameters(ignore=["fault", "at"])
        self.fault, self.at, self.losses = fault, at, {}

    def training_step(self, batch, batch_idx):
        fault = self.fault if self.global_step == self.at else None
        if fault == "raise":
            raise ValueError("a bad \x1b[31mlabel")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        loss = self.loss((torch.nn.functional.dropout(batch[0]), batch[1]))
        if fault == "draw":
            torch.rand(1)
        loss = loss * float("nan") if fault == "nan" else loss
        self.log("loss", loss)
        self.losses[self.global_step] = loss.item()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)

    def train_dataloader(self):
        return loader(6, shuffle=True)


def build(folder="logs", flags=None, **options):
    sw.seed_everything(0)
    usual = {"logger": CSVLogger(folder), "log_every_n_steps": 1, "default_root_dir": folder, "inspector": False}
    return quiet_trainer(**{**usual, **(flags or {})}), Noisy(**options)


def train(folder="logs", flags=None, ckpt_path=None, **options):
    trainer, module = build(folder, flags, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer
