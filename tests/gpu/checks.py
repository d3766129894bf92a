"""A small model and its hand-written loop, for checks that run on a GPU and, more slowly, on the CPU."""

import multiprocessing

import pytest
import torch
from torch import nn

import stepwell as sw
from tests.models import boom, loader, quiet_trainer

on_each_device = pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
EPOCHS, BATCHES = 3, 6


class Net(sw.Module):
    """It draws from the device's generator and moves buffers. Its first weights are always the same."""

    def __init__(self, plain=False):
        super().__init__()
        torch.manual_seed(0)
        noisy = [] if plain else [nn.BatchNorm1d(8), nn.Dropout(0.3)]
        convolution = [nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 8, 3, bias=False)]
        self.layers = nn.Sequential(*convolution, *noisy, nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return loader(BATCHES, 8, shuffle=True, pin_memory=self.device.type == "cuda")


def trainer_on(kind, **flags):
    return quiet_trainer(**{"accelerator": kind, "devices": 1, "max_epochs": EPOCHS, "deterministic": True, **flags})


def weights(module):
    state = module.state_dict().items()
    return {name: (each.full_tensor() if hasattr(each, "full_tensor") else each).cpu().clone() for name, each in state}


def fitted(trainer, module, **options):
    trainer.fit(module, **options)
    return weights(module)


def by_hand(kind, module, dtype=torch.float32, step=None):
    optimizer = module.to(kind, dtype).configure_optimizers()
    batches = module.train_dataloader()
    for _ in range(EPOCHS):
        for index, batch in enumerate(batches):
            loss = (step or module.training_step)([each.to(kind, dtype) for each in batch], index)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return weights(module)


def midway(trainer):
    """Whether this is the fourth batch of the second epoch. Steps wouldn't tell, since an overflow skips one."""
    return lambda event: (trainer.current_epoch, event.batch_idx) == (1, 3)


def failing_midway(trainer):
    """It fails once, when the forward pass has drawn random numbers and moved the buffers."""
    trainer.on("backward.started", boom, when=midway(trainer), once=True)
    return trainer


def reseeded(module):
    """Leaves the generators as a new process might find them."""
    torch.manual_seed(99)
    return module


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def in_a_new_process(function, *args):
    """It's spawned, since a fork can't use CUDA. The result must hold no tensors."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, args).get(timeout=180)
