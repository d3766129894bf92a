"""Two fits of 12 steps, with either trainer. Each step goes to steps.txt. It segfaults once, in step CRASH."""

import importlib
import json
import os
import signal
import sys

import torch
from torch.utils.data import DataLoader

package = importlib.import_module(sys.argv[1])


class Model(package.Module if sys.argv[1] == "stepwell" else package.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        if str(self.global_step) == os.environ.get("CRASH") and not os.path.exists("crashed"):
            open("crashed", "w").close()
            signal.raise_signal(signal.SIGSEGV)
        if str(self.global_step) == os.environ.get("RAISE"):
            raise ValueError("a bad batch")
        loss = self.layer(batch).square().mean()
        if self.trainer.is_global_zero:
            with open("steps.txt", "a") as file:
                print(json.dumps([self.global_step + 1, loss.item()]), file=file)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    flags = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
    for fold in range(2):
        torch.manual_seed(fold)
        trainer = package.Trainer(max_steps=12, **flags, **json.loads(os.environ.get("FLAGS", "{}")))
        trainer.fit(Model(), DataLoader(torch.randn(8, 2), batch_size=2))
