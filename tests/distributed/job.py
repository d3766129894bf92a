"""A training script for the tests of launchers. Each rank leaves a digest of its weights in `<folder>/bits.<rank>`."""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import stepwell as sw
from stepwell.distributed import DDP


class Net(sw.Module):
    """Depends on the generators, the order of the data and the optimizer's state."""

    def __init__(self, workers=0):
        super().__init__()
        self.workers = workers
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        self.log("error", self.training_step(batch, batch_idx), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def train_dataloader(self):
        collate = with_noise if self.workers else None
        return DataLoader(data(), batch_size=2, shuffle=True, num_workers=self.workers, collate_fn=collate)

    def test_dataloader(self):
        return DataLoader(data(), batch_size=2)


def data():
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(*(torch.randn(20, width, generator=generator) for width in (4, 2)))


def with_noise(samples):
    inputs, targets = default_collate(samples)
    return inputs + torch.randn_like(inputs), targets


def bits(module):
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in module.state_dict().values())).hexdigest()


def train(folder, *, die_at=None, dawdle_at=None, link_timeout=None, workers=0, seed=None, **flags):
    """What goes wrong does so on the first attempt only. With `seed`, that ends the names of its files."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    sw.seed_everything(seed or 0, verbose=False)
    module, own = Net(workers), "" if seed is None else f".{seed}"
    trainer = sw.Trainer(
        accelerator="cpu",
        strategy="ddp" if link_timeout is None else DDP(link_timeout=link_timeout),
        max_epochs=3,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        resume="strict",
        **flags,
    )
    untroubled = not any((folder / name).exists() for name in ("died", f"dawdling{own}"))

    @trainer.on("train_batch.started", when=lambda _: untroubled)
    def trouble(event):
        if trainer.global_step == die_at and trainer.global_rank == 1:
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if dawdle_at is not None and trainer.global_step >= dawdle_at:
            (folder / f"dawdling{own}").touch()
            time.sleep(2)

    trainer.fit(module, ckpt_path="auto")
    (folder / f"bits.{trainer.global_rank}{own}").write_text(bits(module))
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    for option in ("--die-at", "--dawdle-at", "--link-timeout", "--workers", "--seed", "--devices"):
        parser.add_argument(option, type=int)
    train(**{name: value for name, value in vars(parser.parse_args()).items() if value is not None})
