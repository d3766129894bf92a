import csv
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import LearningRateMonitor
from stepwell.loggers import CSVLogger
from tests.callbacks.helpers import fail_at, trainer
from tests.models import Boom, Regressor


class Halving(Regressor):
    def __init__(self, **config):
        super().__init__()
        self.config = config

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), **self.config}]


def make(monitor, **flags):
    return trainer(monitor, **{"logger": CSVLogger("logs"), "max_epochs": 2, "log_every_n_steps": 2, **flags})


def logged(run, key):
    with Path(run.log_dir, "metrics.csv").open() as file:
        return [(int(row["step"]), float(row[key])) for row in csv.DictReader(file) if row[key]]


BY_STEP = [(1, 2**-2), (3, 2**-4), (5, 2**-6), (7, 2**-8)]


@pytest.mark.parametrize(
    ("logging_interval", "interval", "expected"),
    [
        (None, "epoch", [(0, 0.5), (4, 0.25)]),
        (None, "step", BY_STEP),
        ("epoch", "step", [(0, 0.5), (4, 2**-5)]),
        ("step", "epoch", [(1, 0.5), (3, 0.5), (5, 0.25), (7, 0.25)]),
    ],
)
def test_it_logs_the_rate_that_a_step_used(logging_interval, interval, expected):
    (run := make(monitor := LearningRateMonitor(logging_interval))).fit(Halving(interval=interval))
    assert logged(run, "lr-SGD") == expected
    assert monitor.lrs == {"lr-SGD": [rate for _, rate in expected]}


def test_an_accumulation_window_is_logged_once_under_the_schedulers_name():
    (run := make(LearningRateMonitor(), accumulate_grad_batches=2)).fit(Halving(interval="step", name="mine"))
    assert logged(run, "mine") == BY_STEP[:2]


def test_groups_and_optimizers_get_distinct_names():
    class Two(Regressor):
        def training_step(self, batch, batch_idx, optimizer_idx):
            return self.loss(batch)

        def configure_optimizers(self):
            groups = [{"params": [self.layer.weight]}, {"params": [], "name": "head", "lr": 0.25}]
            return torch.optim.Adam(groups, lr=0.5), torch.optim.Adam([self.layer.bias], 0.125, weight_decay=0.5)

    (run := make(monitor := LearningRateMonitor("epoch", True, True), max_epochs=1)).fit(Two())
    assert monitor.lrs == {"lr-Adam/pg1": [0.5], "lr-Adam/head": [0.25], "lr-Adam-1": [0.125]}
    assert (logged(run, "lr-Adam-1-momentum"), logged(run, "lr-Adam-1-weight_decay")) == ([(0, 0.9)], [(0, 0.5)])


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("signal", ["train_batch.ready", "forward.started", "scheduler_step.ready"])
def test_a_resume_neither_loses_nor_doubles_a_rate(signal, count):
    flags = {"auto_save": True, "limit_val_batches": 0}
    with pytest.raises(Boom):
        fail_at(make(LearningRateMonitor(), **flags), signal, count).fit(Halving(interval="step"))
    run = make(LearningRateMonitor(), **flags)
    run.fit(Halving(interval="step"), ckpt_path=".pl_auto_save.ckpt")
    assert logged(run, "lr-SGD") == BY_STEP


@pytest.mark.parametrize(("signal", "count"), [("train_epoch.started", 2), ("forward.started", 7)])
def test_nor_that_of_an_epoch(signal, count):
    flags = {"auto_save": True, "limit_val_batches": 0}
    with pytest.raises(Boom):
        fail_at(make(LearningRateMonitor(), **flags), signal, count, order=sw.Order.REPORT + 1).fit(Halving())
    (run := make(LearningRateMonitor(), **flags)).fit(Halving(), ckpt_path=".pl_auto_save.ckpt")
    assert logged(run, "lr-SGD") == [(0, 0.5), (4, 0.25)]


def test_it_needs_a_logger_and_a_known_interval():
    with pytest.raises(sw.MisconfigurationException, match="no logger"):
        trainer(LearningRateMonitor()).fit(Regressor())
    with pytest.raises(sw.MisconfigurationException, match="'batch'"):
        LearningRateMonitor("batch")
