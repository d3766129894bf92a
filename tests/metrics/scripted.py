"""A module whose steps and hooks are given as functions, and a trainer that leaves nothing behind."""

from functools import partial

import stepwell as sw
from tests.models import Regressor


class Scripted(Regressor):
    """`train`, `val` and `test` are called in the steps as `(module, batch, batch_idx)`, and hooks as `(module)`."""

    def __init__(self, train=None, val=None, test=None, **hooks):
        super().__init__()
        self.scripts = {"train": train, "val": val, "test": test}
        for name, hook in hooks.items():
            setattr(self, name, partial(lambda hook, *_: hook(self), hook))

    def _step(self, stage, batch, batch_idx):
        if self.scripts[stage] is not None:
            self.scripts[stage](self, batch, batch_idx)
        return self.loss(batch)

    def training_step(self, batch, batch_idx):
        return self._step("train", batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.loader = dataloader_idx
        return self._step("val", batch, batch_idx)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.loader = dataloader_idx
        return self._step("test", batch, batch_idx)


def quiet_trainer(**flags):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return sw.Trainer(**{"max_epochs": 1, "num_sanity_val_steps": 0, **off, **flags})


def floats(metrics):
    return {key: float(value) for key, value in metrics.items()}
