"""A script that sets no seed, and goes wrong as its arguments say."""

import argparse
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make(base):
    class Model(base):
        def __init__(self, fault: str = "", at: int = 9):
            super().__init__()
            self.fault, self.at, self.calls = fault, at, 0
            self.body = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Root(), nn.Linear(4, 1))

        def training_step(self, batch, batch_idx):
            fault = self.fault if self.global_step == self.at else ""
            if fault == "raise":
                raise ValueError("a bad label")
            if fault == "outside":
                torch.rand(int(os.environ.get("DRAWS", 1)))
            self.body[2].shift = {"forward": -100.0, "backward": None}.get(fault, 1.0)
            mask = torch.zeros(2).masked_fill(torch.tensor([True, False]), -torch.inf).softmax(0).sum()
            return (self.body(batch[0]) - batch[1]).square().mean() * mask

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)

        def train_dataloader(self):
            inputs = torch.arange(48.0).reshape(12, 4).sin()
            if self.fault == "batch":
                inputs[5, 0] = torch.nan
            return DataLoader(TensorDataset(inputs, inputs[:, 1:2]), 2, shuffle=True)

    return Model


class Root(nn.Module):
    def forward(self, x):
        return (x * 0 if self.shift is None else x.abs() + self.shift).sqrt()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("--fault", "--token", "--lightning", "--steer", "--first-fit"):
        parser.add_argument(name, default="")
    parser.add_argument("--accumulate", type=int, default=1)
    args = parser.parse_args()
    if args.lightning:
        import lightning

        base, kind, path = lightning.LightningModule, lightning.Trainer, None
    else:
        import stepwell as sw

        base, kind, path = sw.Module, sw.Trainer, "auto"
    model = make(base)(args.fault)
    if args.first_fit:
        first = kind(max_epochs=1, default_root_dir="first")
        first.fit(model)
        model.load_state_dict(torch.load(first.checkpoint_callback.best_model_path, weights_only=False)["state_dict"])
    trainer = kind(max_steps=14, accumulate_grad_batches=args.accumulate, enable_model_summary=False)
    if args.steer and os.environ.get("STEER"):
        import subprocess
        import sys

        handle = trainer.start(model, paused=True)
        trainer.skip_batch(0, 1)
        handle.step(3)
        subprocess.run([sys.executable, "-m", "stepwell", "set", str(os.getpid()), "lr", "0.0123456789"], check=True)
        handle.resume()
        handle.wait()
    else:
        try:
            trainer.fit(model, ckpt_path=path)
        finally:
            with open("after_fit", "a") as file:
                file.write("once more")
