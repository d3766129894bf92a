"""Callbacks, loggers and tools see a run that goes back or tries again as one that never did."""

from contextlib import suppress
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks as theirs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepwell as sw
from stepwell import callbacks as ours
from stepwell.journal import Journal, read_journal
from stepwell.loggers import TensorBoardLogger
from tests.interop.project import Model, loader
from tests.models import Boom, Regressor, boom, fail_at, quiet_trainer
from tests.recovery.runs import differences
from tests.torch_versions import SWA_STATE_IS_PLAIN

SKIPPED = (1, 1)


class Collector(Regressor):
    """Keeps what `training_epoch_end` is given in its weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ends", torch.zeros(4, 2))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss

    def training_epoch_end(self, outputs):
        self.ends[self.current_epoch] = torch.tensor([len(outputs), sum(each["loss"] for each in outputs)])

    def loss(self, batch):
        return self(batch[0]).square().mean()


class Seen(sw.Callback):
    """Has no state until the second epoch."""

    def __init__(self):
        self.state = {}

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch:
            self.state["batches"] = self.state.get("batches", 0) + 1

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Legacy(theirs.Callback):
    """Keeps its state through the checkpoint hooks."""

    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1

    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        checkpoint["batches"] = self.batches

    def on_load_checkpoint(self, trainer, pl_module, checkpoint):
        self.batches = checkpoint["batches"]


def wrapped():
    model = Model(dropout=0.3).backbone
    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    return sw.wrap(model, lambda net, batch: net(batch[0]).mean(), torch.optim.Adam, scheduler=schedule)


def swa():
    return [theirs.StochasticWeightAveraging(0.01, 2, annealing_epochs=3)]


RANDOM = partial(Model, dropout=0.3)
CASES = {
    "ours": (
        partial(RANDOM, interval="step"),
        lambda: [
            ours.LearningRateMonitor("step"),
            ours.LearningRateMonitor("epoch", log_momentum=True),
            ours.EarlyStopping("val_loss", patience=2, min_delta=9),
            ours.GradientAccumulationScheduler({1: 2}),
            ours.Timer("01:00:00:00"),
            Seen(),
        ],
    ),
    "lightning's": (
        RANDOM,
        lambda: [
            theirs.LearningRateMonitor("step"),
            theirs.EarlyStopping("val_loss", patience=2, min_delta=9),
            theirs.GradientAccumulationScheduler({1: 2}),
            theirs.EMAWeightAveraging(decay=0.5),
            theirs.Timer("01:00:00:00"),
            Legacy(),
        ],
    ),
    "swa": (partial(RANDOM, norm=False), swa),
    "swa with BatchNorm": (RANDOM, swa),
    "finetuning": (RANDOM, lambda: [theirs.BackboneFinetuning(1)]),
    "outputs": (Collector, list),
    "wrap": (wrapped, list),
}


def build(case, folder, **flags):
    if "swa" in case and not SWA_STATE_IS_PLAIN:
        pytest.skip("this torch's SWALR has a function in its state, of which saving warns")
    torch.manual_seed(0)
    module, callbacks = (make() for make in CASES[case])
    flags = {"inspector": False, "watchdog": False, "enable_checkpointing": False, "max_epochs": 3, **flags}
    trainer = quiet_trainer(callbacks=callbacks, logger=TensorBoardLogger(folder), log_every_n_steps=1, **flags)
    trainer.skip_batch(*SKIPPED)
    return trainer, (module, loader(12, shuffle=True), loader(4, 1)), callbacks


def fit(trainer, given, callbacks):
    trainer.fit(*given)
    return outcome(trainer, callbacks)


def outcome(trainer, callbacks):
    board = EventAccumulator(trainer.logger.log_dir).Reload()
    kept = ("state", "batches", "wait_count", "stopped_epoch", "n_averaged")
    return {
        "weights": trainer.module.state_dict(),
        "optimizer": trainer.optimizers[0].state_dict(),
        "step": (trainer.current_epoch, trainer.global_step),
        "scalars": {tag: sorted((at.step, at.value) for at in board.Scalars(tag)) for tag in board.Tags()["scalars"]},
        "callbacks": [{name: getattr(each, name, None) for name in kept} for each in callbacks],
        "rates": [each.lrs for each in callbacks if isinstance(each, ours.LearningRateMonitor)],
    }


def rewind(trainer, to, signal, every=1):
    """Goes back once, from `signal` to the end of the `to`th batch."""
    points = []
    trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()), every=to, once=True)
    trainer.on(signal, lambda _: trainer.rewind(points[0]), every=every, once=True)


def retry(trainer, signal, every):
    trainer.on(signal, boom, every=every, once=True)
    trainer.on("train_epoch.failed", lambda _: trainer.rewind())


WAYS = {
    "from the end to the first epoch": partial(rewind, to=2, signal="train.processed"),
    "a batch again": partial(retry, signal="backward.started", every=7),
    "from the end to the last epoch": partial(rewind, to=7, signal="train.processed"),
    "over the skipped batch": partial(rewind, to=4, signal="train_batch.completed", every=7),
    "to an epoch's last batch": partial(rewind, to=3, signal="forward.started", every=8),
    "an epoch's first batch again": partial(retry, signal="train_batch.ready", every=4),
    "a validation again": partial(retry, signal="validation_batch.started", every=3),
}


def check(case, ways):
    expected = fit(*build(case, "whole"))
    assert len(expected["scalars"]) > 1
    for way in ways:
        trainer, *rest = build(case, way)
        WAYS[way](trainer)
        arrivals = []
        trainer.on("rewound", arrivals.append)
        assert differences(expected, fit(trainer, *rest)) == [] and len(arrivals) == 1, way


@pytest.mark.parametrize("case", ["ours", "lightning's", "swa with BatchNorm"])
def test_companions_end_as_in_an_unbroken_run(case):
    check(case, list(WAYS)[:2])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_companions_end_as_in_an_unbroken_run_whichever_way_it_goes_back(case):
    check(case, WAYS)


@pytest.mark.parametrize(
    "case", [each if each == "ours" else pytest.param(each, marks=pytest.mark.slow) for each in CASES]
)
@pytest.mark.parametrize(("leave", "batches"), [("suspend", 4), pytest.param("fail", 7, marks=pytest.mark.slow)])
def test_a_second_fit_ends_as_an_unbroken_run(case, leave, batches):
    expected = fit(*build(case, "whole"))
    trainer, given, callbacks = build(case, "run")
    trainer.on("backward.ready", boom if leave == "fail" else lambda _: trainer.suspend(), every=batches, once=True)
    with suppress(Boom):
        trainer.fit(*given)
    assert not trainer.state.finished
    found = fit(trainer, given, callbacks)
    assert differences({**expected, "rates": None}, {**found, "rates": None}) == []


@pytest.mark.parametrize(
    "profiler", ["simple", *(pytest.param(each, marks=pytest.mark.slow) for each in ("advanced", "pytorch"))]
)
def test_the_tools_that_watch_a_run_follow_it_back(profiler):
    expected = fit(*build("wrap", "whole"))
    trainer, *rest = build(
        "wrap", "run", profiler=profiler, inspector=True, watchdog=True, plugins=[Journal("journal")]
    )
    rewind(trainer, 2, "train_epoch.completed")
    retry(trainer, "backward.started", 7)
    steps = []
    trainer.on("rewound", lambda _: steps.append(trainer.snapshot()["global_step"]))
    assert differences(expected, fit(trainer, *rest)) == []
    assert steps[0] == 2 and len(steps) == 2
    assert "backward" in trainer.profiler.summary().lower()
    contents = read_journal("journal")
    assert [(run.outcome, run.exception, run.global_step) for run in contents.runs] == [("finished", None, 8)]


def test_a_paused_run_goes_back_from_another_thread():
    expected = fit(*build("wrap", "whole"))
    trainer, given, callbacks = build("wrap", "run")
    run = trainer.start(*given, paused=True)
    run.step(2)
    point = run.call(lambda each: each.capture()).result()
    run.step(4)
    run.call(lambda each: each.rewind(point)).result()
    run.step(1)
    step = trainer.snapshot()["global_step"]
    run.resume()
    run.wait()
    assert step == 3
    assert differences(expected, outcome(trainer, callbacks)) == []


def test_a_callback_that_cannot_be_emptied_again_is_named():
    class Strict(Seen):
        def load_state_dict(self, state):
            self.state = {"batches": state["batches"]}

    trainer = quiet_trainer(callbacks=[Strict()], enable_checkpointing=False)
    rewind(trainer, 1, "train.processed")
    with pytest.warns(UserWarning, match="Strict had no state then"):
        trainer.fit(Regressor())


@pytest.mark.parametrize("signal", ["checkpoint_loaded", "restore.started", "restore.processed", "restore.completed"])
@pytest.mark.parametrize("way", ["resume", "rewind"])
def test_a_plugins_reason_is_heard_whenever_it_is_sent(signal, way):
    trainer = quiet_trainer(enable_checkpointing=False, auto_save=True)
    if way == "resume":
        with suppress(Boom):
            fail_at(quiet_trainer(enable_checkpointing=False, auto_save=True), 2).fit(Regressor())
    else:
        rewind(trainer, 1, "train.processed")
    trainer.on(signal, lambda _: trainer.bus.send("inexact", reason="the cache is cold"))
    with pytest.warns(UserWarning, match="the cache is cold") as heard:
        trainer.fit(Regressor(), ckpt_path="auto")
    assert len(heard) == 1
