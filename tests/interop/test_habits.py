"""Ways in which real projects are written, under both trainers."""

import abc
import copy
import dataclasses
import os
from argparse import Namespace
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks as theirs
from omegaconf import OmegaConf

import stepwell as sw
from stepwell.tuning import Tuner
from tests.interop.project import QUIET, Manual, Model, assert_same_weights, fitted, loader
from tests.interop.test_checkpoints import Seen, Twin
from tests.torch_versions import SWA_STATE_IS_PLAIN

BOTH = (pl.Trainer, sw.Trainer)


def test_a_run_does_not_count_as_a_new_subclass():
    known = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args, **kwargs):
            super().__init__(*args)
            known.append(cls)

    class Base(Model, metaclass=Registering):
        def __init_subclass__(cls, scale=1):
            super().__init_subclass__()
            cls.scale = scale

        def loss(self, batch):
            return super().loss(batch) ** self.scale

    class Cubed(Base, scale=3):
        pass

    assert_same_weights(*(fitted(each, Cubed, max_epochs=1) for each in BOTH))
    assert known == [Base, Cubed]


def test_a_mixin_of_hooks_is_heard_after_the_module_class_too():
    class Hooks(pl.core.hooks.ModelHooks):
        def on_train_epoch_end(self):
            self.log("mixed in", 1.0)

    class Mixed(Twin, Hooks):
        pass

    assert [fitted(each, Mixed, loader, max_epochs=1).callback_metrics["mixed in"] for each in BOTH] == [1, 1]


def test_of_the_old_hooks_only_those_that_lightning_refuses_are_heard():
    class Old(Twin):
        def training_epoch_end(self, outputs):
            self.log("outputs", float(len(outputs)))

        def get_progress_bar_dict(self):
            raise AssertionError

    class Greeting(pl.Callback):
        def on_init_start(self, trainer):
            raise AssertionError

    assert fitted(sw.Trainer, Old, loader, callbacks=[Greeting()], max_epochs=1).callback_metrics["outputs"] == 4


@pytest.mark.parametrize("flags", [{"max_epochs": 1}, {"max_epochs": None, "max_steps": 2, "precision": 64}])
def test_the_module_reads_the_same_off_its_trainer(flags):
    class Reading(Model):
        def note(self, *args):
            trainer = self.trainer
            limits = trainer.max_steps, trainer.max_epochs, trainer.min_epochs
            steps = trainer.fit_loop.epoch_loop._batches_that_stepped
            distributed = trainer._accelerator_connector.is_distributed
            read[-1].append((*limits, steps, distributed, trainer.precision, trainer.training, self.dtype))

        on_fit_start = on_train_batch_end = on_train_epoch_end = note

        def val_dataloader(self):
            read[-1].insert(0, self.trainer.training)
            return loader(4)

    read = []
    for trainer_class in BOTH:
        read.append([])
        fitted(trainer_class, Reading, loader, **flags)
    assert read[0] == read[1]


def test_a_trial_reads_as_lightnings_trainer_too():
    class Reading(Model):
        def on_fit_start(self):
            read.append((self.trainer.max_steps, self.trainer.precision))

    read = []
    Tuner(sw.Trainer(logger=False, **QUIET)).lr_find(Reading(), loader(), num_training=2, update_attr=False)
    assert read == [(-1, "32-true")]


def test_a_submodule_from_setup_can_log_and_knows_its_type():
    class Outer(Twin):
        def setup(self, stage):
            self.inner = Twin()

        def on_train_epoch_end(self):
            self.inner.log("bytes", float(self.inner.dtype.itemsize))

    trainer = fitted(sw.Trainer, Outer, loader, max_epochs=1, precision=64)
    assert trainer.callback_metrics["bytes"] == 8
    assert (type(trainer.module.inner), trainer.module.inner.dtype) == (Twin, torch.float64)


def test_the_module_can_be_scripted_during_a_run():
    class Exported(Twin):
        def forward(self, x):
            return self.head(x)

        def on_train_end(self):
            scripted.append(torch.jit.script(self))

    scripted = []
    module = fitted(sw.Trainer, Exported, loader, max_epochs=1).module
    assert torch.equal(scripted[0](torch.ones(4)), module(torch.ones(4)))


def test_a_copy_of_a_callback_keeps_its_slots():
    @dataclasses.dataclass(slots=True)
    class Slotted(pl.Callback):
        count: int

        def on_train_end(self, trainer, pl_module):
            copies.append(copy.copy(self))

    copies = []
    fitted(sw.Trainer, Twin, loader, callbacks=[Slotted(3)], max_epochs=1)
    assert copies == [Slotted(3)]


def test_lightnings_model_checkpoint_gives_lightnings_names(monkeypatch):
    monkeypatch.setattr(theirs.ModelCheckpoint, "CHECKPOINT_NAME_LAST", "{epoch}-last")
    for trainer_class, folder in zip(BOTH, ("theirs", "ours"), strict=True):
        saver = theirs.ModelCheckpoint(folder, every_n_train_steps=4, save_top_k=-1, save_last=True)
        fitted(trainer_class, Twin, loader, callbacks=[saver], max_epochs=2)
        assert sorted(os.listdir(folder)) == ["epoch=0-step=4.ckpt", "epoch=1-last.ckpt", "epoch=1-step=8.ckpt"]


def test_a_test_from_a_checkpoint_gives_callbacks_their_state():
    def callbacks():
        averaging = [theirs.StochasticWeightAveraging(0.01, 1)] if SWA_STATE_IS_PLAIN else []
        return [Seen(), *averaging, theirs.EarlyStopping("val_loss")]

    module = partial(Model, norm=False)
    path = fitted(sw.Trainer, module, callbacks=callbacks(), max_epochs=2).checkpoint_callback.best_model_path
    for trainer_class in BOTH:
        given = callbacks()
        trainer_class(callbacks=given, logger=False, **QUIET).test(module(), loader(4), path, verbose=False)
        assert len(given[0].batches) == 8


@pytest.mark.parametrize(
    ("module", "options", "step"), [(Model, {}, 4), (Model, {"every_n_train_steps": 3}, 3), (Manual, {}, 8)]
)
def test_lightning_goes_on_from_our_file_as_from_its_own(module, options, step):
    resumed, seen = [], (Seen(), Seen())
    for trainer_class, folder, callback in zip(BOTH, ("theirs", "ours"), seen, strict=True):
        saver = partial(theirs.ModelCheckpoint, folder, "{step}", **options)
        fitted(trainer_class, module, callbacks=[Seen(), saver()], max_epochs=1)
        path = f"{folder}/step={step}.ckpt"
        resumed.append(fitted(pl.Trainer, module, ckpt_path=path, callbacks=[callback, saver()], max_epochs=2))
    assert seen[0].batches == seen[1].batches
    assert resumed[0].logger.lines == resumed[1].logger.lines
    assert_same_weights(*resumed)


def test_a_configuration_comes_back_from_lightning_with_attributes():
    extra = Namespace(config=OmegaConf.create({"layers": [{"width": 3}], "items": 2}))
    path = fitted(sw.Trainer, partial(Twin, extra), loader, max_epochs=1).checkpoint_callback.best_model_path
    config = Twin.load_from_checkpoint(path).hparams.extra.config
    assert (config.layers[0].width, config["items"], len(config.items())) == (3, 2, 2)
    assert sw.load_checkpoint(path)["hyper_parameters"]["extra"] == extra


def test_a_hyperparameter_that_was_left_out_does_not_come_back_as_the_default():
    class Activated(Twin):
        def __init__(self, first=torch.nn.ReLU, second=torch.nn.ReLU):
            super().__init__()
            self.save_hyperparameters()

    with pytest.warns(UserWarning, match="must be given them"):
        trainer = fitted(sw.Trainer, partial(Activated, torch.nn.GELU), loader, max_epochs=1)
    load = partial(Activated.load_from_checkpoint, trainer.checkpoint_callback.best_model_path)
    assert "first wasn't saved" in load().hparams.first
    assert load().hparams.second is torch.nn.ReLU
    assert load(first=torch.nn.GELU).hparams.first is torch.nn.GELU


class Publishing(pl.Callback):
    def subscribe(self, listener):
        pass


def assigning(owner, name):
    return theirs.LambdaCallback(on_train_start=lambda trainer, _: setattr(owner(trainer), name, []))


WITHOUT_EFFECT = {
    "Publishing.subscribe": Publishing,
    "_on_after_step": partial(assigning, lambda trainer: trainer.lightning_module.optimizers(), "_on_after_step"),
    "strategy.optimizers": partial(assigning, lambda trainer: trainer.strategy, "optimizers"),
    "strategy.lr_scheduler_configs": partial(assigning, lambda trainer: trainer.strategy, "lr_scheduler_configs"),
}


@pytest.mark.parametrize("name", WITHOUT_EFFECT)
def test_what_would_silently_do_something_else_is_refused(name):
    with pytest.raises(sw.MisconfigurationException, match=name):
        fitted(sw.Trainer, Twin, loader, callbacks=[WITHOUT_EFFECT[name]()], enable_checkpointing=False)
