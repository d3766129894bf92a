"""A training script whose second rank takes its launcher down with it. Each rank notes its samples in `<folder>`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint

SAMPLES, EPOCHS, RATE = 30, 2, 0.05
POINTS = torch.randn(SAMPLES, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def loss_of(weight, samples):
    return (POINTS[samples] @ weight - 1).square().mean()


class Line(sw.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        return loss_of(self.weight, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(range(SAMPLES), batch_size=2, shuffle=True)


def train(folder, die_at=None, with_launcher=False):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    trainer = sw.Trainer(
        accelerator="cpu",
        strategy="ddp",
        max_epochs=EPOCHS,
        default_root_dir=folder,
        callbacks=[ModelCheckpoint(every_n_train_steps=2)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )

    @trainer.on("train_batch.started")
    def note(event):
        size, rank = trainer.world_size, trainer.global_rank
        with (folder / f"samples.{size}.{rank}").open("a") as file:
            print(json.dumps([trainer.global_step, trainer.current_epoch, event.batch.tolist()]), file=file)
        if trainer.global_step == die_at and rank == size - 1 and not (folder / "died").exists():
            while not list(folder.glob("checkpoints/*.ckpt")):  # It is written in the background.
                time.sleep(0.05)
            (folder / "died").touch()
            for process in [os.getppid()] * with_launcher + [os.getpid()]:
                os.kill(process, signal.SIGKILL)

    trainer.fit(module := Line(), ckpt_path="auto")
    torch.save(module.weight.detach(), folder / f"weight.{trainer.global_rank}")


if __name__ == "__main__":
    train(sys.argv[1], die_at=3, with_launcher=True)
