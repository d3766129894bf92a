"""Projects that use Lightning's rarer flags, or reach into its loops."""

from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from stepwell.lightning.unified import Trainer
from tests.lightning.project import IGNORE_ADVICE, QUIET, Net, Recorder, build, loader, outcome
from tests.lightning.test_same_as_lightning import same

pytestmark = pytest.mark.filterwarnings(IGNORE_ADVICE)


def test_a_time_as_the_interval_validates_as_under_lightning():
    def run(kind):
        always = {"seconds": 0}
        trainer, module = build(kind, "plain", callbacks=[recorder := Recorder()], val_check_interval=always)
        trainer.fit(module)
        assert sum(name == "on_validation_end" for name, *_ in recorder.heard) > trainer.global_step
        return recorder.heard, outcome(trainer, module)

    same(run)


@pytest.mark.parametrize("skipped_epoch", [None, 1])
def test_a_wrapper_around_the_validation_is_called_and_may_leave_it_out(skipped_epoch):
    def run(kind):
        trainer, module = build(kind, "plain", callbacks=[recorder := Recorder()])
        loop, calls, signals = trainer.fit_loop.epoch_loop.val_loop, [], []
        validate = loop.run

        def wrapper():
            calls.append(trainer.global_step)
            return [] if trainer.current_epoch == skipped_epoch else validate()

        loop.run = wrapper
        if kind is Trainer:
            trainer.on("validation.completed", signals.append)
        trainer.fit(module)
        assert kind is pl.Trainer or len(signals) == len(calls) - (skipped_epoch is not None)
        return calls, recorder.heard, outcome(trainer, module)

    same(run)


@pytest.mark.parametrize("name", ["run", "advance", "on_advance_end"])
def test_an_assigned_method_that_would_never_be_called_is_refused(name):
    trainer = Trainer(max_epochs=1, **QUIET)
    setattr(trainer.fit_loop.epoch_loop, name, print)
    with pytest.raises(MisconfigurationException, match=f"overrides the {name} "):
        trainer.fit(Net())


@pytest.mark.parametrize("kind", [pl.Trainer, Trainer])
def test_a_step_that_fetches_must_give_the_batch_size_every_time(kind):
    class Forgetful(Net):
        def training_step(self, dataloader_iter):
            batch, index, _ = next(dataloader_iter)
            with pytest.raises(MisconfigurationException) if index == 2 else nullcontext():
                self.log("size", 1.0, batch_size=None if index == 2 else len(batch))
            return self.loss(batch)

    trainer = kind(max_steps=4, **QUIET)
    trainer.fit(Forgetful())
    assert trainer.global_step == 4


def test_a_dataset_may_hold_an_empty_subclass_of_list():
    class Cache(list):
        pass

    def run(kind):
        trainer, module = build(kind, "plain", max_epochs=1)
        batches = loader()
        batches.dataset.cache = Cache()
        trainer.fit(module, batches)
        return outcome(trainer, module)

    same(run)
