"""The row on what `heal=True` costs a healthy run, whose step takes about 5 ms."""

import statistics
import time
from functools import partial

import torch
from measure import at_most, heading, line, ratio, scratch, take_turns
from torch import nn

import stepwell as sw


class Net(sw.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001, momentum=0.9)


def seconds(heal, steps, size, clock=time.perf_counter):
    """For each step of a whole `fit`, with its set-up and its points."""
    torch.manual_seed(0)
    module, batches = Net(), [(torch.randn(size, 256), torch.randint(10, (size,))) for _ in range(50)]
    with scratch() as folder:
        trainer = sw.Trainer(accelerator="cpu", max_steps=steps, heal=heal, default_root_dir=folder)
        began = clock()
        trainer.fit(module, (batches * steps)[:steps])
        spent = clock() - began
    if trainer.incidents:
        raise SystemExit(f"A healthy run had incidents: {trainer.incidents}")
    return spent / steps


def healthy_step(options) -> None:
    rounds, steps, size = options.rounds or 14, 3 if options.smoke else 600, 128
    seconds(True, 3, size)
    for _ in range(0 if options.smoke else 2):
        size = max(1, round(size * 0.005 / seconds(False, 100, size)))
    heading(f"heal=True on a healthy run of {steps} steps: {rounds} rounds, set-up inside")
    plain, healing = take_turns(
        {str(heal): partial(seconds, heal, steps, size) for heal in (False, True)}, rounds
    ).values()
    line("heal=False", f"{statistics.median(plain) * 1e3:.2f} ms a step")
    line("heal=True", (found := ratio(healing, plain)).text(), at_most(found, 1.02))
