"""What ten times as much costs: steps, epochs, subscribers, metrics, files and layers.

The trainer has its defaults, but prints nothing.
Each row is the CPU time of one unit at the usual size and at ten times that, and their ratio. The ratio should be
about 1 where the unit's own work stays the same, and at most about 10 where it grows tenfold.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.recovery.buffers import Buffers

BATCH = torch.ones(4, 32)


class Tiny(sw.Module):
    """Its BatchNorm layers are never called, so that what they cost is the trainer's work alone."""

    def __init__(self, metrics: int = 1, norms: int = 0) -> None:
        super().__init__()
        self.layer = nn.Linear(32, 2)
        self.norms = nn.ModuleList(nn.BatchNorm1d(32) for _ in range(norms))
        self.names = [f"loss{index or ''}" for index in range(metrics)]

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss: Tensor = self.layer(batch).square().mean()
        for name in self.names:
            self.log(name, loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self.layer(batch).square().mean())

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.layer.parameters(), lr=1e-3)


def gaps(module: Tiny, signal: str, batches: int, every: int = 1, listeners: int = 0, **flags: Any) -> list[float]:
    """The CPU time of all threads from one `signal` to the next, as means over `every` of them."""
    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = sw.Trainer(default_root_dir=folder, accelerator="cpu", **{"max_epochs": 1, **quiet, **flags})
        trainer.on(signal, lambda _: times.append(time.process_time()), every=every)
        for _ in range(listeners):
            trainer.on("test_batch.completed", lambda _: None)
        trainer.fit(module, [BATCH] * batches, [BATCH])
    return [(after - before) / every for before, after in pairwise(times)]


def step(module: Tiny, batches: int = 500, **flags: Any) -> float:
    """A late step. Each mean takes in one logged line."""
    found = gaps(module, "train_batch.completed", batches, every=50, **flags)
    return statistics.median(found[-max(5, len(found) // 10) :])


def epoch(epochs: int) -> float:
    return statistics.median(gaps(Tiny(), "train_epoch.completed", 2, max_epochs=epochs)[-15:])


def with_kept_files(files: int) -> tuple[float, float]:
    """A step that saves, and an accumulation window that doesn't, once `files` are kept."""
    saver = ModelCheckpoint(monitor="loss", save_top_k=-1, every_n_train_steps=1)

    def stop_saving(trainer: sw.Trainer, *_: Any) -> None:
        saver.every_n_train_steps = int(trainer.global_step <= files)

    callbacks = [saver, sw.callbacks.LambdaCallback(on_train_batch_end=stop_saving)]
    batches = 2 * (files + 100)
    found = gaps(Tiny(), "optimizer_step.completed", batches, callbacks=callbacks, accumulate_grad_batches=2)
    return statistics.median(found[files - 20 : files]), statistics.median(found[-50:])


def restore_point(norms: int) -> float:
    buffers = Buffers(Tiny(norms=norms))
    return statistics.median(timeit.repeat(buffers.keep, timer=time.process_time, repeat=30, number=5)) / 5


def validation(norms: int) -> float:
    return statistics.median(
        gaps(Tiny(norms=norms), "validation.completed", 15, val_check_interval=1, enable_checkpointing=False)
    )


#: What grows, its usual size, the units with the ratio that each may have, and the measurement.
CASES: list[tuple[str, int, dict[str, int], Callable[[int], Any]]] = [
    ("steps", 2000, {"step": 1}, lambda size: step(Tiny(), size)),
    ("epochs", 30, {"epoch": 1}, epoch),
    ("other subscribers", 100, {"step": 1}, lambda size: step(Tiny(), listeners=size)),
    ("logged metrics", 10, {"step": 10}, lambda size: step(Tiny(metrics=size))),
    ("kept checkpoints", 100, {"save": 10, "window of 2 steps": 1}, with_kept_files),
    ("BatchNorm layers", 100, {"restore point": 10}, restore_point),
    ("BatchNorm layers", 100, {"step and validation": 10}, validation),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="measure only what has this in its name")
    only = parser.parse_args().only
    torch.set_num_threads(1)
    step(Tiny())
    print("| Ten times the | Sizes | Time of one | Usual, µs | Tenfold, µs | Ratio | Limit |\n" + "|---" * 7 + "|")
    for name, size, units, measure in CASES:
        if only in name:
            usual, tenfold = (each if len(units) > 1 else [each] for each in (measure(size), measure(10 * size)))
            for (unit, limit), small, large in zip(units.items(), usual, tenfold, strict=True):
                times = f"{small * 1e6:,.0f} | {large * 1e6:,.0f} | {large / small:.2f}"
                print(f"| {name} | {size:,} and {10 * size:,} | {unit} | {times} | {limit} |", flush=True)


if __name__ == "__main__":
    main()
