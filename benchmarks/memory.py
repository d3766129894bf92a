"""Whether memory stays flat over a long run of a default Trainer, with logging and validation on.

    python benchmarks/memory.py [--steps 100000] [--logger csv]

Reads the process's resident memory from /proc (Linux) after each epoch of 1,000 steps, and reports its highest
rise above the reading at the end of the warm-up. Exits with 1 if that is over the limit.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch

import stepwell as sw

EPOCH, WARM_UP_EPOCHS, LIMIT_MB = 1000, 5, 5.0


class Model(sw.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 2)

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.layer(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--logger", choices=["default", "csv"], default="default")
    arguments = parser.parse_args()
    if arguments.steps <= EPOCH * WARM_UP_EPOCHS:
        parser.error(f"--steps must be more than the {EPOCH * WARM_UP_EPOCHS} of the warm-up")
    torch.set_num_threads(1)
    train, validation = (torch.utils.data.DataLoader(torch.randn(8 * n, 32), batch_size=8) for n in (EPOCH, 50))
    readings = []
    with tempfile.TemporaryDirectory() as root:
        logger = sw.loggers.CSVLogger(root) if arguments.logger == "csv" else True
        trainer = sw.Trainer(max_steps=arguments.steps, default_root_dir=root, logger=logger)
        trainer.on("train_epoch.completed", lambda event: readings.append(resident_mb()))
        trainer.fit(Model(), train, validation)
    warm = readings[WARM_UP_EPOCHS - 1 :]
    growth = max(warm) - warm[0]
    print(f"{trainer.global_step:,} steps with {type(trainer.logger).__name__}: {warm[0]:.1f} MB after the warm-up,")
    print(f"{warm[-1]:.1f} MB at the end. Highest growth: {growth:.2f} MB, with a limit of {LIMIT_MB:g}.")
    return int(growth > LIMIT_MB)


if __name__ == "__main__":
    sys.exit(main())
