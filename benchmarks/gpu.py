"""The row for a GPU: a step that is bound by launching kernels, and one that is bound by running them.

Batches come from pinned host memory. The device is waited for only where the timing begins and ends, so a trainer that
waits for it in between pays for the overlap that it loses.
"""

import statistics
import time
from functools import partial

import torch
from measure import at_most, heading, line, ratio, scratch, take_turns
from tiny import WARM_UP, Tiny
from torch import nn

import stepwell as sw


class Work:
    def __init__(self, device: torch.device, width: int, layers: int, samples: int, steps: int) -> None:
        torch.manual_seed(0)
        self.device, self.calls = device, 0
        self.layer = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(layers)))
        self.optimizer = torch.optim.SGD(self.layer.parameters(), lr=0.01)
        batch = [torch.randn(samples, width, pin_memory=device.type == "cuda") for _ in range(2)]
        self.batches = [tuple(batch)] * (WARM_UP + steps + 1)
        self.moments: list[float] = []

    def loss(self, batch):
        if self.calls in (WARM_UP, len(self.batches) - 1):
            getattr(torch, self.device.type).synchronize()
            self.moments.append(time.perf_counter())
        self.calls += 1
        return nn.functional.mse_loss(self.layer(batch[0]), batch[1])


def by_hand(work, folder):
    for batch in work.batches:
        loss = work.loss([each.to(work.device, non_blocking=True) for each in batch])
        work.optimizer.zero_grad()
        loss.backward()
        work.optimizer.step()


def runtime(work, folder):
    sw.Runtime(max_epochs=1, plugins=[sw.strategies.SingleDevice(work.device)]).fit(Tiny(work), work.batches)


def trainer(work, folder):
    made = sw.Trainer(max_epochs=1, accelerator=work.device, devices=1, default_root_dir=folder)
    made.fit(Tiny(work, logs=True), work.batches)


CONTENDERS = {"hand-written loop": by_hand, "Stepwell Runtime": runtime, "Stepwell Trainer, one self.log": trainer}


def compare(title: str, make_work, steps: int, rounds: int, limits: tuple[float, float]) -> None:
    weights = {}

    def turn(name: str) -> float:
        work = make_work(steps)
        with scratch() as folder:
            CONTENDERS[name](work, folder)
        weights[name] = work.layer[0].weight.detach().cpu()
        return (work.moments[1] - work.moments[0]) / steps

    times = take_turns({name: partial(turn, name) for name in CONTENDERS}, rounds)
    hand, *others = CONTENDERS
    heading(f"{title}: {rounds} rounds of {steps} steps, set-up outside the ratio")
    line(hand, f"{statistics.median(times[hand]) * 1e6:.1f} µs a step")
    for name, limit in zip(others, limits, strict=True):
        if not torch.equal(weights[name], weights[hand]):
            raise SystemExit(f"{name} didn't end on the weights of the hand-written loop.")
        found = ratio(times[name], times[hand])
        line(name, found.text(digits=2), at_most(found, limit))


def step(options) -> None:
    device, rounds = torch.device(options.device), options.rounds or 6
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("The row gpu needs a CUDA device, and torch sees none. To try the script, give --device cpu.")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    compare(f"Tiny step on {name}", partial(Work, device, 32, 1, 8), 5 if options.smoke else 500, rounds, (1.15, 1.5))
    size = 32 if options.smoke else 2048
    compare(f"8 layers of {size} on {name}", partial(Work, device, size, 8, size), 30, rounds, (1.05, 1.05))
