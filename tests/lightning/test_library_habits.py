"""What libraries on top of Lightning do to a fit. The answer is always that of an unbroken run under Lightning."""

import argparse
from itertools import cycle

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from stepwell.lightning.unified import Trainer
from tests.lightning.project import IGNORE_ADVICE, Net, build, loader, outcome

pytestmark = [pytest.mark.filterwarnings(IGNORE_ADVICE), pytest.mark.filterwarnings("error:Resuming from")]


def fit(kind, module, point=None, capture_at="train_batch.completed"):
    """The outcome, and the points that were captured."""
    (trainer, _), points = build(kind, "plain"), []
    if kind is Trainer:
        trainer.on(capture_at, lambda _: points.append(trainer.capture()))
    trainer.fit(module := module(), ckpt_path=point)
    return outcome(trainer, module), points


class Pairs(DataLoader):
    """A pass keeps the examples that there were when it was opened."""

    examples = torch.ones(2, 2, 3)

    def __iter__(self):
        return map(torch.add, super().__iter__(), cycle(self.examples))


class Resampling(Net):
    def on_train_start(self):
        self.shift = torch.rand(())

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.examples = torch.randn(2, 2, 3) + self.shift

    def train_dataloader(self):
        return Pairs(loader().dataset, batch_size=2, shuffle=True)


@pytest.mark.parametrize("batches", [2, 6], ids=["first epoch", "second epoch"])
def test_data_that_start_hooks_sample_is_the_same_after_a_resume(batches):
    point = fit(Trainer, Resampling)[1][batches - 1]
    assert fit(Trainer, Resampling, point)[0] == fit(pl.Trainer, Resampling)[0]


class Weight:
    def __init__(self):
        self.value = 1.0


class Annealing(pl.Callback):
    def __init__(self):
        self.weight = Weight()

    def on_train_batch_end(self, trainer, module, *args):
        self.weight.value *= 0.9
        module.scale = self.weight.value

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]


class KeepingObjects(Net):
    def __init__(self):
        super().__init__()
        self.criterion, self.scale = nn.L1Loss(), 1.0

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.scale * self.criterion(self(batch), batch[:, :1])

    def configure_callbacks(self):
        return Annealing()

    def on_save_checkpoint(self, checkpoint):
        checkpoint.update(criterion=self.criterion, options=argparse.Namespace(scale=self.scale))

    def on_load_checkpoint(self, checkpoint):
        self.criterion, self.scale = checkpoint["criterion"], checkpoint["options"].scale


def test_objects_that_hooks_and_callbacks_save_come_back_as_objects():
    point = fit(Trainer, KeepingObjects)[1][5]
    assert fit(Trainer, KeepingObjects, point)[0] == fit(pl.Trainer, KeepingObjects)[0]


class Exporting(Net):
    """Its hook goes by Lightning's keys, and leaves a file that is only good for predicting."""

    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.layers[0].requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        checkpoint[checkpoint["hparams_name"]] = checkpoint["hyper_parameters"]["width"]
        checkpoint["steps"] = checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"]
        checkpoint["state_dict"] = {"head": checkpoint["state_dict"]["layers.3.weight"]}
        del checkpoint["optimizer_states"]


def test_a_saving_hook_finds_lightnings_keys_and_takes_nothing_from_the_resume():
    point = fit(Trainer, Exporting)[1][5]
    assert "layers.0.weight" not in point.load().checkpoint["state_dict"]
    assert fit(Trainer, Exporting, point)[0] == fit(pl.Trainer, Exporting)[0]


class InPlace:
    def __init__(self):
        self.indices, self.generator, self.shift = np.arange(8), np.random.default_rng(0), 0

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return iter((self.indices + self.shift) % 8)

    def __len__(self):
        return 8


class Shuffling(Net):
    def train_dataloader(self):
        return DataLoader(loader().dataset, batch_size=2, sampler=InPlace())

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.sampler.shift += 1


@pytest.mark.parametrize(("signal", "index"), [("train_batch.completed", 5), ("train_epoch.completed", 1)])
def test_a_sampler_goes_on_from_what_its_earlier_passes_left(signal, index):
    point = fit(Trainer, Shuffling, capture_at=signal)[1][index]
    assert fit(Trainer, Shuffling, point)[0] == fit(pl.Trainer, Shuffling)[0]
