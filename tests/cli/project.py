"""A user's project, which the tests copy into their working directory."""

import os
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

import stepwell as sw


class Net(sw.Module):
    def __init__(self, width: int = 4, lr=0.1, name: str = "net"):
        super().__init__()
        self.lr, self.net = lr, nn.Sequential(nn.Linear(3, width), nn.Dropout(0.2), nn.Linear(width, 1))

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch, batch_idx):
        if os.environ.get("SIGNAL") and self.global_step == 4 and self.global_rank == 0:
            os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))
        if os.environ.get("STOP") and self.global_step == 4:
            self.trainer.suspend()
        return (self(batch) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (self(batch) - 1).square().mean())
        self.log("age", float(self.current_epoch))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


@dataclass(frozen=True)
class Shape:
    depth: int = 1
    flat: bool = False


@dataclass
class Label:
    text: str = ""


class Block(nn.Linear):
    def __init__(self, features: int = 2):
        super().__init__(3, features)


class Composed(Net):
    def __init__(
        self,
        block: nn.Module | None = None,
        shape: Shape | None = None,
        optimizer: Callable[[Iterable], Optimizer] = torch.optim.Adam,
        extra=None,
        sizes=(1, 2),
        **kwargs,
    ):
        super().__init__(**kwargs)
        self.block, self.make = block, optimizer
        print(f"built with {block}, {shape}, {extra}, {sizes}, {kwargs}")

    def configure_optimizers(self):
        return self.make(self.parameters())


class Typed(Net):
    """Takes one of each.

    Args:
        norm: what follows 100% of the layers.
    """

    def __init__(
        self,
        norm: nn.Module | None = None,
        maybe: Shape | None = None,
        shape: Shape = Shape(7),
        shapes: list[Shape] | None = None,
        shares: dict[str, float] | None = None,
        lang: str = "en",
        values: set[str] = set("abcdefgh"),  # noqa: B006
        rate: int = 0.5,
        labels: list[Label] | None = None,
        version: int | str = 0,
    ):
        super().__init__()
        print(f"built with {maybe}, {shape}, {shapes}, {shares}, {lang}")


class Faulty(Net):
    def __init__(self):
        raise ValueError("the user's own")


class Data(sw.DataModule):
    def __init__(self, batch_size: int = 4, pin_memory: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.points, self.batch_size = torch.randn(12, 3), batch_size

    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points, self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader
