"""Runs under the released code: pickles trained modules whole, and saves their weights after more training."""

from functools import partial

import torch
from torch import nn

import stepwell as sw

DATA = [(torch.full((2, 4), index / 4), torch.ones(2, 2)) for index in range(3)]


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


class Tuned(sw.Module):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(4, 2)

    def training_step(self, batch, batch_idx):
        self.log("loss", value := loss(self.layer, batch))
        return value

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


def train(module):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    sw.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(module, DATA)
    return module


def main():
    model = nn.Linear(4, 2)
    modules = {
        "module": Tuned(lr=0.1),
        "wrapped": sw.wrap(nn.Linear(4, 2), loss, partial(torch.optim.SGD, lr=0.1), hparams={"lr": 0.1}),
        "with its optimizer": sw.wrap(model, loss, torch.optim.Adam(model.parameters()), hparams={"lr": 0.1}),
    }
    for name, module in modules.items():
        torch.save(train(module), f"{name}.pt")
    expected = {name: train(torch.load(f"{name}.pt", weights_only=False)).state_dict() for name in modules}
    torch.save((sw.__file__, expected), "expected.pt")
