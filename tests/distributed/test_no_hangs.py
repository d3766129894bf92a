"""Whatever one rank does alone, all go on in agreement or all end, and say why."""

import os
import signal
import time
import warnings

import pytest
import torch
from torch import nn

import stepwell as sw
from tests.distributed.ranks import be_impatient, ddp_flags, rank, results_of, run_ranks
from tests.models import Boom, Regressor, loader, quiet_trainer


def outcome(name, signal_name=None, action=None, who=(1,), step=2, module=Regressor, **flags):
    trainer = quiet_trainer(**ddp_flags(default_root_dir=name, **flags))
    if action is not None and rank() in who:
        trainer.on(signal_name, action, when=lambda _: trainer.global_step >= step, once=True, durable=True)
    try:
        trainer.fit(module(), loader(24))
    except BaseException as error:
        return type(error).__name__, str(error)
    return trainer.global_step, trainer.module.layer.weight.sum().item()


def fail(event):
    raise Boom("out of luck")


def stop(event):
    event.trainer.should_stop = True


def veto(event):
    event.skip_update = rank() == 1 and event.batch_idx == 2


class Vetoing(Regressor):
    def setup(self, stage):
        self.trainer.on("closure.processed", veto)


class Unused(Regressor):
    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.extra if rank() != 1 else 0)


class ManualSkip(Regressor):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        if (rank(), batch_idx) != (1, 2):
            self.manual_backward(self.loss(batch))


class Sleepy(Regressor):
    def training_step(self, batch, batch_idx):
        if rank() == 0 and batch_idx == 2:
            time.sleep(600)
        return self.loss(batch)


PLACES = ("setup.ready", "fetch.started", "backward.processed", "validation_batch.ready", "train.completed")


def alone():
    be_impatient()
    found = {place: outcome(place, place, fail, step=0 if place == PLACES[0] else 2) for place in PLACES}
    found["while another sleeps"] = outcome("sleepy", "forward.started", fail, module=Sleepy)
    found["teardown"] = outcome("teardown", "teardown.processed", fail)
    found["unused"] = outcome("unused", module=Unused)
    found["manual skip"] = outcome("manual", module=ManualSkip)
    found["gather in a step"] = outcome("gather", "forward.started", lambda event: event.module.all_gather(1))
    found["barrier at the end"] = outcome("barrier", "train.processed", lambda event: event.trainer.strategy.barrier())
    found["stop"] = outcome("stop", "train_batch.processed", stop)
    found["stop at the end"] = outcome("stop2", "train_epoch.processed", stop)
    found["stop with a minimum"] = outcome("stop3", "train_batch.processed", stop, min_steps=6)
    found["all stop"] = outcome("stop4", "train_batch.processed", stop, who=(0, 1, 2))
    found["suspend"] = outcome("suspend", "forward.started", lambda event: event.trainer.suspend())
    found["veto"] = outcome("veto", module=Vetoing)
    with warnings.catch_warnings(record=True) as heard:
        found["save"] = outcome("save", "train_batch.completed", lambda event: event.trainer.save_checkpoint("1.ckpt"))
    found["warned"] = any("saves" in str(each.message) and "alone" in str(each.message) for each in heard)
    return found


def test_what_one_rank_does_alone():
    ranks = results_of(alone, 3)
    assert [each.pop("warned") for each in ranks] == [False, True, False]
    assert "alone" in sw.load_checkpoint("1.ckpt")["stepwell"]["inexact"]
    first = ranks[0]
    for each in ranks:
        assert each == first
    reasons = {
        **dict.fromkeys([*PLACES, "while another sleeps", "teardown"], "Rank 1 failed with Boom: out of luck"),
        "unused": "Rank 1 failed with MisconfigurationException: Some parameters had no part in the loss",
        "manual skip": "'manual_backward in batch 2' and rank 1 at 'manual_backward in batch 3'",
        "gather in a step": "Rank 1 waits at 'all_gather",
        "barrier at the end": "and rank 1 at 'barrier'",
    }
    for name, reason in reasons.items():
        assert first[name][0] == "DeadlockDetectedException", name
        assert reason in first[name][1], name
    steps = {name: found[0] for name, found in first.items() if name not in reasons}
    assert steps.pop("stop") in (2, 3)
    assert steps.pop("suspend") in (3, 4)
    assert steps == {"stop at the end": 8, "stop with a minimum": 6, "all stop": 2, "veto": 14, "save": 16}


def all_fail():
    return outcome("all", "forward.started", fail, who=(0, 1))


def test_ranks_that_all_fail_raise_their_own_exception():
    assert results_of(all_fail, 2) == 2 * [("Boom", "out of luck")]


def killed(victim):
    be_impatient()
    return outcome("killed", "forward.started", lambda _: os.kill(os.getpid(), signal.SIGKILL), who=(victim,))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named(victim):
    ranks = run_ranks(killed, 3, victim, timeout=30)
    assert ranks.pop(victim).kind == "killed"
    for kind, message in ranks:
        assert kind == "DeadlockDetectedException"
        assert f"Rank {victim} is gone" in message
