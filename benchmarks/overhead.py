"""The cost of a tiny step under Stepwell, as a ratio to a hand-written loop.

The step is `Linear(32, 2)` with SGD on batches of 8, on one thread. The contenders take turns, so that each round
gives one ratio under the same load; the median and the quartiles of those ratios are printed.
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout

import torch
from torch.nn.functional import mse_loss

import stepwell as sw

Batches = list[tuple[torch.Tensor, torch.Tensor]]


class Tiny(sw.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(32, 2)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return mse_loss(self.layer(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def by_hand(batches: Batches) -> None:
    layer = torch.nn.Linear(32, 2)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for inputs, targets in batches:
        loss = mse_loss(layer(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def bare_runtime(batches: Batches) -> None:
    sw.Runtime(max_epochs=1).fit(Tiny(), batches)


class Logging(Tiny):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss)
        return loss


def default_trainer(batches: Batches) -> None:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        sw.Trainer(max_epochs=1, default_root_dir=folder).fit(Logging(), batches)


CONTENDERS: dict[str, Callable[[Batches], None]] = {"bare Runtime": bare_runtime, "default Trainer": default_trainer}


def seconds(train: Callable[[Batches], None], batches: Batches) -> float:
    began = time.perf_counter()
    train(batches)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    torch.set_num_threads(1)
    batches = [(torch.randn(8, 32), torch.randn(8, 2)) for _ in range(options.steps)]
    for train in (by_hand, *CONTENDERS.values()):
        train(batches[:200])
    baseline: list[float] = []
    ratios: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for _ in range(options.rounds):
        baseline.append(seconds(by_hand, batches))
        for name, train in CONTENDERS.items():
            ratios[name].append(seconds(train, batches) / baseline[-1])
    print(f"{'hand-written loop':<20}{statistics.median(baseline) / options.steps * 1e6:.0f} µs a step")
    for name, found in ratios.items():
        low, median, high = statistics.quantiles(found, n=4)
        print(f"{name:<20}{median:.2f}× (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
