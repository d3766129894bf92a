"""What being watched costs: a 5 ms step with the inspector, a client polling at 10 Hz and the journal, as a ratio.

The step is a real network, sized at the start to take about 5 ms on one thread. The same Trainer runs with and without
them in turns, so that each round gives one ratio under the same load; the median and the quartiles are printed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import ratio
from torch import nn

import stepwell as sw
from stepwell.journal import Journal, read_journal

WIDTH = 256
WARM_UP = 10

# For each line "start" it polls until the next line, and then prints how many snapshots it got.
CLIENT = """
import select, sys, time
from stepwell.remote import RemoteError, ask, live_runs

print("ready", flush=True)
while sys.stdin.buffer.raw.readline():
    answers, due = 0, time.monotonic()
    while not select.select([sys.stdin], [], [], max(0, due - time.monotonic()))[0]:
        due += 0.1
        try:
            answers += sum("machines" in ask(run, "snapshot") for run in live_runs())
        except RemoteError:
            pass
    sys.stdin.buffer.raw.readline()
    print(answers, flush=True)
"""


class Network(sw.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self.layers(batch), batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def seconds_a_step(rows: int, steps: int, folder: str, watched: bool) -> float:
    trainer = sw.Trainer(
        max_epochs=1,
        accelerator="cpu",
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        inspector=watched,
        watchdog=watched,
        plugins=[Journal(Path(folder, "journal"))] if watched else [],
    )
    moments: list[float] = []
    trainer.on("train_batch.ready", lambda _: moments.append(time.perf_counter()), durable=True)
    trainer.fit(Network(), [torch.randn(rows, WIDTH)] * (WARM_UP + steps + 1))
    return (moments[-1] - moments[WARM_UP]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=160)
    parser.add_argument("--step-ms", type=float, default=5.0)
    options = parser.parse_args()
    if options.rounds < 2 or options.steps < 1 or not options.step_ms > 0:
        parser.error("give at least 2 rounds and 1 step, and a positive --step-ms")
    torch.set_num_threads(1)
    plain: list[float] = []
    watched: list[float] = []
    answers = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STEPWELL_RUNTIME_DIR"] = os.path.join(folder, "sockets")
        rows = 256
        for _ in range(4):
            rows = max(1, round(rows * options.step_ms / 1e3 / seconds_a_step(rows, 40, folder, False)))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLIENT], **pipes) as client:
            client.stdout.readline()
            for turn in range(2 * options.rounds):
                if turn % 4 in (0, 3):  # Each goes first in every other round, which cancels a drift.
                    plain.append(seconds_a_step(rows, options.steps, folder, False))
                    continue
                print("start", file=client.stdin, flush=True)
                watched.append(seconds_a_step(rows, options.steps, folder, True))
                print("stop", file=client.stdin, flush=True)
                answers += int(client.stdout.readline())
        if not answers or read_journal(Path(folder, "journal")).runs[-1].outcome != "finished":
            sys.exit("The client got no answer, or the journal wasn't written, so there is nothing to compare.")
    rate = answers / (sum(watched) * (options.steps + WARM_UP + 1))
    print(f"{'unwatched':<12}{statistics.median(plain) * 1e3:.2f} ms a step")
    print(f"{'watched':<12}{ratio(watched, plain).text()}, with {rate:.1f} snapshots a second")


if __name__ == "__main__":
    main()
