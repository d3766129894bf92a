"""A default Trainer on two ranks against a hand-written DDP loop, on a step of about 5 ms.

Run it with `python benchmarks/ddp.py`. The two take turns in the same processes, and the ratio is the median over
the rounds.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stepwell as sw

WIDTH = 128


class Net(sw.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))

    def forward(self, inputs):
        return self.layers(inputs).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self(batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def by_hand(batches):
    model = DistributedDataParallel(Net())
    optimizer, times = model.module.configure_optimizers(), []
    for batch in batches:
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter())
    return seconds_per_step(times)


def by_trainer(batches, folder):
    trainer, times = sw.Trainer(max_epochs=1, strategy="ddp", devices=2, accelerator="cpu", default_root_dir=folder), []
    trainer.on("train_batch.completed", lambda _: times.append(time.perf_counter()))
    trainer.fit(Net(), batches)
    return seconds_per_step(times)


def seconds_per_step(times, warm_up=10):
    return (times[-1] - times[warm_up]) / (len(times) - 1 - warm_up)


def measure(arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    batches = arguments.steps * [torch.randn(arguments.rows, WIDTH)]
    pairs = []
    for number in range(arguments.rounds):
        if number % 2:
            pairs.append((by_hand(batches), by_trainer(batches, arguments.folder)))
        else:
            pairs.append((by_trainer(batches, arguments.folder), by_hand(batches))[::-1])
    if dist.get_rank() == 0:
        low, middle, high = statistics.quantiles([ours / hand for hand, ours in pairs], n=4)
        print(f"\nhand-written DDP: {statistics.median(hand for hand, _ in pairs) * 1e3:.2f} ms a step")
        print(f"Trainer: {middle:.3f}x (quartiles {low:.3f} to {high:.3f}, {len(pairs)} rounds)")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--steps", type=int, default=110)
    parser.add_argument("--rows", type=int, default=704, help="the batch size, which sets the length of a step")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder:
        measure(arguments)
    else:
        with tempfile.TemporaryDirectory() as folder:
            launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
            command = [*launch, __file__, *sys.argv[1:], "--folder", folder]
            printed = subprocess.run(command, capture_output=True, text=True)
        print(printed.stderr if printed.returncode else "\n".join(printed.stdout.splitlines()[-2:]))
        sys.exit(printed.returncode)
