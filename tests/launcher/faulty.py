"""Trains, and meets each fault that its arguments name, as "kill@5", once. With "!", as in "raise@5!", every time."""

import ctypes
import os
import re
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import stepwell as sw

FAULTS = {
    "raise": lambda: 1 / 0,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "hang": lambda: time.sleep(1000),
    "hold": lambda: ctypes.PyDLL(None).sleep(1000),  # It keeps the GIL.
    "wait": lambda: (Path("waiting").touch(), time.sleep(0.5)),
    "nan": lambda: float("nan"),
}


class Net(sw.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        loss = self.layers(batch).square().mean()
        if self.trainer.global_rank == self.trainer.world_size - 1:
            with open("steps", "a") as steps:
                steps.write(f"{self.global_step}\n")
            for fault in sys.argv[1:]:
                name, step, always = re.fullmatch(r"(\w+)@(\d+)(!?)", fault).groups()
                if int(step) == self.global_step and (always or not Path(fault).exists()):
                    Path(fault).touch()
                    loss = loss * (FAULTS[name]() if name == "nan" else (FAULTS[name](), 1)[1])
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def main(devices=1):
    sw.seed_everything(0)
    flags = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = sw.Trainer(max_steps=12, devices=devices, strategy="ddp" if devices > 1 else "auto", **flags)
    trainer.fit(net := Net(), DataLoader(torch.randn(32, 4), 4, shuffle=True))
    if trainer.is_global_zero:
        torch.save(net.state_dict(), "weights.pt")


if __name__ == "__main__":
    main(int(os.environ.get("DEVICES", "1")))
