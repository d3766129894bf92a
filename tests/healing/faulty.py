"""A small run whose batches can be made to go wrong, and the same run as a hand-written loop."""

import math
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell as sw
from tests.models import quiet_trainer

BATCHES = 24


def data(rank=0):
    inputs = torch.randn(4 * BATCHES, 4, generator=torch.Generator().manual_seed(1 + rank))
    return DataLoader(TensorDataset(inputs, torch.arange(len(inputs))), batch_size=4, shuffle=True)


#: What a fault makes of the loss. The last three leave its value alone.
HARM = {
    "nan": lambda loss, net: loss * math.nan,
    "inf": lambda loss, net: loss + math.inf,
    "spike": lambda loss, net: loss * 1e4,
    "backward": lambda loss, net: loss + (0 * loss).sqrt(),
    "gradient": lambda loss, net: loss + (0 * net[-1].bias.sum()).sqrt(),
    "wreck": lambda loss, net: loss + 1e5 * (net[-1].bias.sum() - net[-1].bias.sum().detach()),
}


class Faulty(sw.Module):
    """`faults` maps `(epoch, batch_idx)` to a key of `HARM`. Those in `once` come only the first time."""

    def __init__(self, faults=None, once=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))
        self.faults, self.once, self.samples = dict(faults or {}), dict(once or {}), {}

    def loss(self, inputs):
        return (self.net(inputs).squeeze(1) - inputs[:, 0]).square().mean()

    def training_step(self, batch, batch_idx):
        place, loss = (self.current_epoch, batch_idx), self.loss(batch[0])
        if harm := self.once.pop(place, None) or self.faults.get(place):
            self.samples[place] = batch[1].cpu().tolist()
            return HARM[harm](loss, self.net)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)


def by_hand(skipped, window=1, epochs=2):
    module, loader = Faulty(), data()
    optimizer = module.configure_optimizers()
    for epoch in range(epochs):
        for index, (inputs, _) in enumerate(loader):
            if (epoch, index) not in skipped:
                (module.loss(inputs) / window).backward()
            if (index + 1) % window == 0:
                optimizer.step()
                optimizer.zero_grad()
    return module.state_dict()


def healing_trainer(**flags):
    return quiet_trainer(**{"heal": True, "enable_checkpointing": False, "accelerator": "cpu", **flags})


def fit(trainer, module, *loaders, **options):
    """The texts of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        trainer.fit(module, *(loaders or [data()]), **options)
    return [str(each.message) for each in caught if each.category is UserWarning]


def story(trainer):
    return [(each["kind"], each["epoch"], each["batch_idx"], each["action"]) for each in trainer.incidents]
