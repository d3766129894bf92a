"""`fit` against the loops that a user would write by hand."""

import random

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import stepwell as sw
from tests.core.parts import Several, assert_same_bits, bare, stream, validating
from tests.models import Regressor, loader

EPOCHS = 3
LOADERS = {
    "shuffled": lambda: loader(5, 4, shuffle=True),
    "own generator": lambda: loader(5, 4, shuffle=True, generator=torch.Generator().manual_seed(7)),
    "stream": lambda: stream(5),
}


class Noisy(Regressor):
    def __init__(self, interval="epoch"):
        super().__init__()
        self.interval = interval
        self.layer = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))

    def loss(self, batch):
        return super().loss((batch[0] + random.random() + torch.rand(()), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.9), "interval": self.interval}]


def seeded(kind, *args):
    torch.manual_seed(3)
    random.seed(3)
    return kind(*args)


def by_hand(module, data, window=1, clip=None):
    (optimizer,), (config,) = module.configure_optimizers()
    for _ in range(EPOCHS):
        for index, batch in enumerate(data):
            (module.loss(batch) / window).backward()
            if (index + 1) % window == 0 or index == 4:
                if clip is not None:
                    clip(module.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
                if module.interval == "step":
                    config["scheduler"].step()
        if module.interval == "epoch":
            config["scheduler"].step()
    return outcome(module, optimizer)


def outcome(module, optimizer):
    state = optimizer.state_dict()["state"]
    return module.state_dict(), state, optimizer.param_groups[0]["lr"], torch.rand(1), random.random()


@pytest.mark.parametrize("data", LOADERS)
@pytest.mark.parametrize("interval", ["epoch", "step"])
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("algorithm", [None, "norm", "value"])
def test_adam_with_dropout_batch_norm_and_a_scheduler(data, interval, window, algorithm):
    clip = algorithm and getattr(nn.utils, f"clip_grad_{algorithm}_")
    expected = by_hand(seeded(Noisy, interval), LOADERS[data](), window, clip)
    flags = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm} if algorithm else {}
    runtime, module = bare(max_epochs=EPOCHS, accumulate_grad_batches=window, **flags), seeded(Noisy, interval)
    runtime.fit(module, LOADERS[data]())
    assert_same_bits(outcome(module, runtime.optimizers[0]), expected)


@pytest.mark.parametrize("data", LOADERS)
@pytest.mark.parametrize("flags", [{}, {"num_sanity_val_steps": -1}, {"val_check_interval": 2}], ids=str)
@pytest.mark.parametrize("on_training_data", [False, True])
def test_validation_and_the_sanity_check_change_nothing(data, flags, on_training_data):
    expected = by_hand(seeded(Noisy), LOADERS[data](), window=3)
    runtime, module = validating(max_epochs=EPOCHS, accumulate_grad_batches=3, **flags), seeded(Noisy)
    training = LOADERS[data]()
    runtime.fit(module, training, training if on_training_data else [LOADERS["shuffled"](), stream(2)])
    assert runtime.fit_loop.epoch_loop.val_loop.dataloader_progress.total.completed >= EPOCHS
    assert_same_bits(outcome(module, runtime.optimizers[0]), expected)


def test_a_trainer_with_all_its_plugins():
    expected = by_hand(seeded(Noisy), LOADERS["shuffled"](), window=2)
    trainer, module = sw.Trainer(max_epochs=EPOCHS, accumulate_grad_batches=2, accelerator="cpu"), seeded(Noisy)
    trainer.fit(module, LOADERS["shuffled"]())
    assert_same_bits(outcome(module, trainer.optimizers[0]), expected)


def test_lbfgs():
    class Quasi(Noisy):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    expected = seeded(Quasi)
    optimizer = expected.configure_optimizers()
    for batch in LOADERS["shuffled"]():

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = expected.loss(batch)
            loss.backward()
            return loss

        optimizer.step(closure)
    runtime, module = bare(), seeded(Quasi)
    runtime.fit(module, LOADERS["shuffled"]())
    assert_same_bits(module, expected)
    assert runtime.global_step == 5


def in_turns(module, window=1):
    optimizers = module.configure_optimizers()
    for index, batch in enumerate(loader(5, shuffle=True)):
        for layer, optimizer in zip(module.layer, optimizers, strict=True):
            (module.loss(batch) / window).backward(inputs=list(layer.parameters()))
            if (index + 1) % window == 0 or index == 4:
                optimizer.step()
                optimizer.zero_grad()
    return module


@pytest.mark.parametrize("window", [1, 2])
def test_several_optimizers(window):
    expected = in_turns(seeded(Several), window)
    module = seeded(Several)
    bare(accumulate_grad_batches=window).fit(module, loader(5, shuffle=True))
    assert_same_bits(module, expected)


def test_manual_optimization():
    class ByItself(Several):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                self.manual_backward(self.loss(batch))
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    expected = in_turns(seeded(Several))
    runtime, module = bare(), seeded(ByItself)
    runtime.fit(module, loader(5, shuffle=True))
    assert_same_bits(module, expected)
    assert runtime.global_step == 15
