"""The rows on what one feature costs a run whose step takes about 5 ms."""

import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from measure import at_most, heading, line, ratio, scratch, spread, take_turns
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


def seconds(flags, steps, size):
    """For each step of a whole `fit`, with its set-up and its points."""
    torch.manual_seed(0)
    module, batches = Net(), [(torch.randn(size, 256), torch.randint(10, (size,))) for _ in range(50)]
    with scratch() as folder:
        trainer = sw.Trainer(accelerator="cpu", max_steps=steps, default_root_dir=folder, **flags)
        began = time.perf_counter()
        trainer.fit(module, (batches * steps)[:steps])
        spent = time.perf_counter() - began
    if trainer.incidents:
        raise SystemExit(f"A healthy run had incidents: {trainer.incidents}")
    return spent / steps


def compare(name, without, with_it, limit, options) -> None:
    rounds, steps, size = options.rounds or 14, 3 if options.smoke else 600, 128
    seconds(with_it, 3, size)
    for _ in range(0 if options.smoke else 2):
        size = max(1, round(size * 0.005 / seconds(without, 100, size)))
    heading(f"{name}, on a healthy run of {steps} steps: {rounds} rounds, set-up inside")
    contenders = {"off": partial(seconds, without, steps, size), "on": partial(seconds, with_it, steps, size)}
    off, on = take_turns(contenders, rounds).values()
    line("without", f"{statistics.median(off) * 1e3:.2f} ms a step")
    line("with", (found := ratio(on, off)).text(), at_most(found, limit))


healing = partial(compare, "heal=True", {}, {"heal": True}, 1.02)
record = partial(compare, "The record", {"history": False}, {}, 1.01)


class Sleeper:
    """One handler takes five steps' time after every tenth batch, and another 3 ms after each."""

    def attach(self, runtime):
        runtime.on("train_batch.completed", lambda event: time.sleep(0.025), every=10, background=True)
        runtime.on("train_batch.completed", lambda event: time.sleep(0.003), background=True)


background = partial(compare, "Two handlers that sleep in the background", {}, {"plugins": Sleeper()}, 1.02)


def listing(options) -> None:
    """Whole commands, with Python's start, among copies of one run whose record fills a block."""
    count = 3 if options.smoke else 1000
    with scratch() as folder:
        trainer = sw.Trainer(accelerator="cpu", max_steps=900, default_root_dir=folder, enable_checkpointing=False)
        trainer.fit(Net(), [(torch.randn(1, 256), torch.zeros(1, dtype=torch.long))] * (3 if options.smoke else 900))
        (original,) = Path(folder).rglob("*.history")
        for number in range(1, count):
            (home := original.parents[1] / f"version_{number}").mkdir()
            shutil.copy(original, home / f"run-{number:08x}.history")

        def command(*words):
            began = time.perf_counter()
            subprocess.run([sys.executable, "-m", "stepwell", *words], cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - began

        commands = ("runs", "why 00000001", "compare 00000001 00000002")
        found = take_turns({each: partial(command, *each.split()) for each in commands}, options.rounds or 5)
    heading(f"Asking about {count} runs")
    for name, times in found.items():
        line(name.split()[0], spread(times).text(" s", 2), ("under 1 s", statistics.median(times) < 1))
