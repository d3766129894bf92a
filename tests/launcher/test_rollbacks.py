"""Under `--heal`, what a script keeps in plain attributes goes back with the weights."""

import os

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.healing import RollBack
from stepwell.lightning import Trainer

FLAGS = {"max_epochs": 3, "accelerator": "cpu", "logger": False, "enable_progress_bar": False}


class Annealing:
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.steps, self.losses, self.means, self.rng, self.counts = 0, [], [], np.random.default_rng(0), np.zeros(2)
        self.register_buffer("level", torch.ones(()), persistent=False)

    def on_train_epoch_start(self):
        self.file = open(os.devnull, "w")  # noqa: SIM115

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.level += 0.01
        self.counts[batch_idx % 2] += 1
        self.losses.append(self.layer(batch).square().mean() * float(self.level) + self.rng.random() / self.steps)
        print(self.steps, file=self.file)
        return self.losses[-1]

    def on_train_epoch_end(self):
        self.means.append(torch.stack(self.losses).mean().item())
        self.losses.clear()
        self.file.close()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit(kind, prepare):
    torch.manual_seed(0)
    data = torch.randn(24, 4)
    data[13] = float("nan")
    make, base, callback = (Trainer, pl.LightningModule, pl.Callback) if kind else (sw.Trainer, sw.Module, sw.Callback)

    class Counter(callback):
        seen = 0

        def on_train_batch_end(self, *args):
            self.seen += 1

    trainer = make(callbacks=[counter := Counter()], enable_checkpointing=False, **FLAGS)
    prepare(getattr(trainer, "runtime", trainer))
    trainer.fit(net := type("Net", (Annealing, base), {})(), DataLoader(data, 4, shuffle=True))
    return trainer.skipped_batches, (net.layer.weight.tolist(), net.steps, net.means, [*net.counts], counter.seen)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("max_memory", [2**30, 0], ids=["in memory", "in files"])
@pytest.mark.parametrize("lightnings", [False, True])
def test_a_healed_script_ends_as_one_that_never_saw_the_batches(started, lightnings, max_memory):
    with started(heal=True):
        skipped, healed = fit(lightnings, lambda runtime: runtime.add_plugin(RollBack(max_memory=max_memory)))
    assert len(skipped) == 3
    assert fit(lightnings, lambda runtime: [runtime.skip_batch(*each) for each in skipped]) == (skipped, healed)


def test_a_script_that_rewinds_by_itself_keeps_its_count(started):
    class Twice(sw.Callback):
        point, attempts = None, 0

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.point = self.point or trainer.capture()
            if batch_idx == 2 and self.attempts < 2:
                self.attempts += 1
                rewinds.append(trainer.rewind(self.point))
            assert len(rewinds) < 3

    rewinds = []
    with started(heal=True):
        trainer = sw.Trainer(callbacks=[Twice()], enable_checkpointing=False, **FLAGS)
        trainer.fit(type("Net", (Annealing, sw.Module), {})(), DataLoader(torch.randn(16, 4), 4))
    assert len(rewinds) == 2
