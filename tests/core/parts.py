"""What the tests of the core share."""

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import stepwell as sw
from stepwell.loops import Loop
from tests.models import Regressor, loader


def bare(**flags):
    """A runtime without plugins that trains one epoch and doesn't validate, unless the flags say otherwise."""
    return sw.Runtime(**{"max_epochs": 1, "limit_val_batches": 0, "num_sanity_val_steps": 0, **flags})


def validating(**flags):
    return bare(**{"limit_val_batches": 1.0, **flags})


def listen(runtime, pattern="*", read=lambda event: event.name, **options):
    """A list that gains `read(event)` at each signal that matches."""
    heard = []
    runtime.on(pattern, lambda event: heard.append(read(event)), **options)
    return heard


def ask_to_stop(event):
    event.trainer.should_stop = True


def assert_same_bits(first, second):
    """Compares two modules, optimizers or nests of tensors, with no tolerance."""
    first, second = (each.state_dict() if hasattr(each, "state_dict") else each for each in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class Stream(IterableDataset):
    """The batches of `loader(batches)`, without a length."""

    def __init__(self, batches):
        self.batches = list(loader(batches, generator=torch.Generator()))

    def __iter__(self):
        return iter(self.batches)


def stream(batches):
    return DataLoader(Stream(batches), batch_size=None)


class Several(Regressor):
    """Layers in a row, with an optimizer for each."""

    def __init__(self, count=3):
        super().__init__()
        self.layer = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count - 1)), nn.Linear(4, 2))

    def training_step(self, batch, batch_idx, optimizer_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in self.layer]


class Manual(Regressor):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer, loss = self.optimizers(), self.loss(batch)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        return loss


class Scheduled(Regressor):
    """Halves its learning rate of 1/8 whenever its scheduler steps."""

    def __init__(self, **config):
        super().__init__()
        self.config = config

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.125)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, **self.config}]


class CountUp(Loop):
    def __init__(self, until=2):
        super().__init__()
        self.until, self.count = until, 0

    @property
    def done(self):
        return self.count >= self.until

    def reset(self):
        if not self.restarting:
            self.count = 0

    def advance(self):
        self.count += 1

    def on_run_end(self):
        return self.count

    def on_save_checkpoint(self):
        return {"count": self.count}

    def on_load_checkpoint(self, state_dict):
        self.count = state_dict["count"]
