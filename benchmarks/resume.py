"""What exact resume costs: restore points on each step, and the way back to a batch late in an epoch."""

import argparse
import statistics
import tempfile
import time

import torch
from measure import ratio, take_turns
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell as sw
from stepwell.checkpoints import Checkpoints
from stepwell.data import SeededLoader
from stepwell.recovery import Recovery


class Net(sw.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        parts = [(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.1)) for _ in range(blocks)]
        self.layers = nn.Sequential(*(layer for part in parts for layer in part), nn.Linear(width, 1))

    def training_step(self, batch, batch_idx):
        return self.layers(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def seconds_a_step(plugins: list, batches: list) -> float:
    runtime, times = sw.Runtime(max_epochs=1, plugins=plugins), []
    runtime.on("train_batch.completed", lambda _: times.append(time.perf_counter()))
    runtime.fit(Net(320, 4), batches)
    return statistics.median(later - earlier for earlier, later in zip(times, times[1:], strict=False))  # noqa: RUF007


def restore_points(rounds: int) -> None:
    batches = [(torch.randn(64, 320),)] * 40
    contenders = {
        "bare": lambda: seconds_a_step([], batches),
        "kept": lambda: seconds_a_step([Checkpoints(), Recovery()], batches),
    }
    bare, kept = take_turns(contenders, rounds).values()
    print(f"restore points on a {statistics.median(bare) * 1e3:.1f} ms step: {ratio(kept, bare).text()}")


class Idle(sw.Module):
    """Trains nothing, so that getting to a late batch for the first time doesn't take long."""

    def training_step(self, batch, batch_idx):
        return None

    def configure_optimizers(self):
        return torch.optim.SGD([nn.Parameter(torch.zeros(1))])


def seconds_to_resume(make_loader, batch: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        first = sw.Runtime(max_steps=batch, plugins=[connector := Checkpoints(folder), Recovery()])
        first.fit(Idle(), make_loader())
        connector.save(f"{folder}/saved.ckpt")
        found = []
        for _ in range(3):
            runtime, began = (
                sw.Runtime(max_steps=batch + 1, plugins=[Checkpoints(folder), Recovery()]),
                time.perf_counter(),
            )
            runtime.fit(Idle(), make_loader(), ckpt_path=f"{folder}/saved.ckpt")
            found.append(time.perf_counter() - began)
    return statistics.median(found)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data: TensorDataset) -> None:
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


def way_back(late: int) -> None:
    data = TensorDataset(torch.randn(4 * (late + 10), 2))
    loaders = {
        "SeededLoader": lambda: SeededLoader(DataLoader(data, 4, shuffle=True)),
        "DataLoader, skipping indices": lambda: DataLoader(data, 4, shuffle=True),
        "a stream, replayed": lambda: DataLoader(Stream(data), 4),
    }
    for name, make_loader in loaders.items():
        early, far = (seconds_to_resume(make_loader, batch) for batch in (10, late))
        print(f"{name:<30}batch 10: {early:.3f} s; batch {late}: {far:.3f} s, {far / early:.1f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--late", type=int, default=100_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    restore_points(options.rounds)
    way_back(options.late)
