"""A plateau scheduler and early stopping count each score once, however often they look."""

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import EarlyStopping
from tests.core.test_odd_optimization import BATCHES, Table, trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*has not been logged. Its step is skipped")


class Recording(torch.optim.lr_scheduler.ReduceLROnPlateau):
    given = ()

    def step(self, score):
        self.given = (*self.given, float(score))


class Watched(Table):
    def __init__(self, *intervals, monitor="val"):
        super().__init__()
        self.intervals, self.monitor = intervals, monitor

    def validation_step(self, batch, batch_idx):
        self.log("val", float(self.global_step))
        self.log("constant", 1.0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        entries = [{"scheduler": Recording(optimizer), "monitor": self.monitor, "interval": i} for i in self.intervals]
        return [optimizer], entries


def given(run, module, **options):
    run.fit(module, BATCHES, BATCHES[:1], **options)
    return [each.scheduler.given for each in run.lr_scheduler_configs]


@pytest.mark.parametrize(
    ("flags", "by_step", "by_epoch"),
    [
        ({}, (4, 8, 12), (4, 8, 12, 16)),
        ({"check_val_every_n_epoch": 2}, (8,), (8, 16)),
        ({"val_check_interval": 2}, (2, 4, 6, 8, 10, 12, 14), (4, 8, 12, 16)),
        ({"val_check_interval": 7, "check_val_every_n_epoch": None}, (7, 14), (7, 14)),
    ],
)
def test_each_scheduler_is_given_each_score_once(flags, by_step, by_epoch):
    assert given(trainer(max_epochs=4, **flags), Watched("step", "epoch")) == [by_step, by_epoch]


def test_an_equal_score_that_is_logged_again_counts_again():
    assert given(trainer(max_epochs=3), Watched("step", monitor="constant")) == [(1, 1)]


def test_a_monitor_that_the_first_validation_did_not_log_is_an_error():
    run = trainer(max_epochs=4, check_val_every_n_epoch=2)
    with pytest.raises(sw.MisconfigurationException, match="'lost', which has not been logged"):
        given(run, Watched("epoch", monitor="lost"))
    assert run.current_epoch == 1


@pytest.mark.parametrize(
    "signal",
    [f"scheduler_step.{state}" for state in ("ready", "started", "processed", "completed")]
    + ["train_batch.completed", "validation.completed"],
)
def test_a_resume_neither_repeats_a_score_nor_drops_one(tmp_path, signal):
    class Restating(Watched):
        def on_train_start(self):
            self.log("val", 0.0)

    flags, paths = {"max_steps": 6, "max_epochs": 2, "val_check_interval": 2, "resume": "strict"}, []
    first = trainer(**flags)

    @first.on(signal, durable=True)
    def save(event):
        if not first.sanity_checking:
            paths.append(tmp_path / f"{len(paths)}.ckpt")
            first.save_checkpoint(paths[-1])

    assert given(first, Restating("step")) == [(0, 2, 4)]
    assert len(paths) >= 3
    for path in paths:
        assert given(trainer(**flags), Restating("step"), ckpt_path=path) == [(0, 2, 4)]


def test_early_stopping_spends_no_patience_on_an_old_score():
    class Rare(Watched):
        def on_validation_epoch_end(self):
            if self.current_epoch % 3 == 0:
                self.log("costly", 1.0)

    run = trainer(max_epochs=20, callbacks=EarlyStopping("costly", patience=2))
    given(run, Rare())
    assert run.current_epoch == 6
