"""A run that is interrupted anywhere, and resumed, leaves the logs of an unbroken one."""

import csv
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor as LightningsMonitor
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from stepwell import Order
from stepwell.callbacks import LearningRateMonitor
from stepwell.loggers import CSVLogger, Logger, TensorBoardLogger
from tests.models import Boom, Regressor, boom, loader, quiet_trainer


class Overflows(Regressor):
    """Loss scaling skips the second batch's update. There are more validation steps than training steps."""

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss * (1e9 if batch_idx == 1 else 1e-3)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), on_step=True)
        self.loggers[1].experiment.add_scalar("direct", batch_idx, 100 * self.current_epoch + batch_idx)

    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


MONITORS = {
    "ours": lambda: [LearningRateMonitor("step"), LearningRateMonitor("epoch", log_momentum=True)],
    "lightning's": lambda: [LightningsMonitor("step"), LightningsMonitor("epoch")],
}


def trainer(root, monitors, version=None, more=()):
    torch.manual_seed(0)
    loggers = [CSVLogger(root, "csv", version, flush_logs_every_n_steps=1), TensorBoardLogger(root, "board", version)]
    return quiet_trainer(
        default_root_dir=root,
        logger=[*loggers, *more],
        callbacks=MONITORS[monitors](),
        log_every_n_steps=1,
        precision=16,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        auto_save=True,
        inspector=False,
        watchdog=False,
    )


def fit(run, ckpt_path="auto"):
    run.fit(Overflows(), loader(3), loader(3), ckpt_path=ckpt_path)
    with open(Path(run.loggers[0].log_dir, "metrics.csv"), newline="") as file:
        rows = [{key: cell for key, cell in row.items() if cell} for row in csv.DictReader(file)]
    scalars = defaultdict(list)
    for path in Path(run.loggers[1].log_dir).glob("*tfevents*"):
        for event in LegacyEventFileLoader(str(path)).Load():
            for each in event.summary.value:
                scalars[each.tag].append((event.step, each.simple_value))
    return rows, {tag: sorted(points) for tag, points in scalars.items()}


def check_interruptions(monitors, places):
    unbroken = fit(trainer("unbroken", monitors))
    for signal, passes, order, action in places:
        first = trainer("cut", monitors)
        handler = boom if action == "fail" else lambda event: event.trainer.suspend()
        first.on(signal, handler, every=passes, once=True, order=order, durable=True)
        with suppress(Boom):
            fit(first)
        assert fit(trainer("cut", monitors)) == unbroken, (signal, passes, order, action)
        shutil.rmtree("cut")


@pytest.mark.parametrize("monitors", MONITORS)
def test_each_row_is_logged_once(monitors):
    places = [
        ("forward.started", 1, Order.USER, "fail"),
        ("train_batch.completed", 2, Order.USER, "suspend"),
        ("forward.started", 3, Order.USER, "fail"),
        ("validation_batch.started", 2, Order.USER, "fail"),
        ("train_epoch.ready", 2, Order.PLACE, "fail"),
        ("backward.ready", 4, Order.USER, "fail"),
    ]
    check_interruptions(monitors, places)


@pytest.mark.slow
@pytest.mark.parametrize("monitors", MONITORS)
@pytest.mark.parametrize(
    ("machine", "passes"), [("train", 1), ("train_epoch", 2), ("train_batch", 3), ("validation", 1)]
)
def test_each_row_is_logged_once_wherever_the_run_fails(monitors, machine, passes):
    states, orders = ("ready", "started", "processed", "completed"), (Order.PLACE + 1, Order.REPORT + 1)
    check_interruptions(monitors, [(f"{machine}.{each}", passes, at, "fail") for each in states for at in orders])


@pytest.mark.parametrize("signal", ["train.started", "validation.completed"])
def test_going_back_in_the_same_version_sets_later_rows_aside(signal):
    """As after a hard kill, the logs are ahead of the checkpoint, and end in the middle of a record."""
    first = trainer("run", "ours", version=0)
    first.on(signal, lambda _: first.save_checkpoint("early.ckpt"), once=True, durable=True)
    unbroken = fit(first)
    (events,) = Path("run/board/version_0").glob("*tfevents*")
    events.write_bytes(events.read_bytes()[:-7])
    assert fit(trainer("run", "ours", version=0), "early.ckpt") == unbroken
    assert sorted(path.name for path in Path("run").rglob("*.bak")) == ["events.1.bak", "metrics.csv.1.bak"]


def test_a_later_run_under_the_same_number_keeps_its_scalars():
    first = trainer("first", "ours", version=0)
    first.on("validation.completed", lambda _: first.save_checkpoint("early.ckpt"), once=True, durable=True)
    fit(first)
    _, theirs = fit(trainer("second", "ours", version=0))
    _, both = fit(trainer("second", "ours", version=0), "early.ckpt")
    assert set(theirs["loss"]) <= set(both["loss"]) and len(both["loss"]) > len(theirs["loss"])


@pytest.mark.parametrize("monitors", MONITORS)
def test_a_logger_that_cant_go_back_gets_no_rate_twice_after_a_suspension(monitors):
    class Lines(Logger):
        def __init__(self):
            self.lines = []

        def log_metrics(self, metrics, step=None):
            self.lines.append((step, metrics))

    fit(trainer("unbroken", monitors, more=[unbroken := Lines()]))
    first = trainer("cut", monitors, more=[resumed := Lines()])
    first.on("train_batch.completed", lambda _: first.suspend(), every=2, once=True)
    fit(first)
    fit(trainer("cut", monitors, more=[resumed]))
    assert resumed.lines == unbroken.lines
