"""Small models and data that many tests share."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell as sw


def loader(batches=4, batch_size=2, **options):
    """Always the same `(inputs, targets)` pairs, of 4 and 2 features."""
    generator = torch.Generator().manual_seed(1)
    inputs, targets = (torch.randn(batches * batch_size, width, generator=generator) for width in (4, 2))
    return DataLoader(TensorDataset(inputs, targets), batch_size=batch_size, **options)


class Regressor(sw.Module):
    """One linear layer, with every step and every loader. It logs nothing, and has no hooks."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, inputs):
        return self.layer(inputs)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.loss(batch)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(2)

    def test_dataloader(self):
        return loader(2)

    def predict_dataloader(self):
        return loader(2)


class Boom(Exception):
    """The failure that a test brings about."""


def boom(*_):
    raise Boom


def quiet_trainer(**flags):
    """A `Trainer` that prints nothing and logs nothing."""
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 2}
    return sw.Trainer(**{**defaults, **flags})


def fail_at(trainer, step, signal="forward.started"):
    """Makes the trainer's next `fit` raise `Boom` at `signal`, when it has done `step` steps."""
    trainer.on(signal, boom, when=lambda _: trainer.training and trainer.global_step == step, once=True)
    return trainer
