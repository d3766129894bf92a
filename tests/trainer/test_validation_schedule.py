"""Validation by steps and by time, and the last one. An epoch has 4 batches."""

from contextlib import nullcontext
from datetime import timedelta
from itertools import pairwise

import pytest
import torch

import stepwell as sw
from stepwell_runtime import clock
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.models import Boom, Regressor, boom, loader, quiet_trainer


@pytest.fixture
def now(monkeypatch):
    seconds = [0.0]
    monkeypatch.setattr(clock, "monotonic", lambda: seconds[0])
    return seconds


def watched(now, make=quiet_trainer, batch_takes=60, validation_takes=0, **flags):
    """A trainer, and the steps at which its validations end."""
    trainer, steps = make(**{"max_epochs": -1, "max_steps": 10, "num_sanity_val_steps": 0, **flags}), []

    def wait(seconds):
        now[0] += seconds

    trainer.on("backward.completed", lambda _: wait(batch_takes))
    trainer.on("validation.started", lambda _: wait(validation_takes))
    trainer.on("validation.completed", lambda _: steps.append(trainer.global_step))
    return trainer, steps


@pytest.mark.parametrize("make", [sw.Runtime, quiet_trainer])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"val_check_interval": "3 steps"}, [3, 6, 9]),
        ({"val_check_interval": "3 steps", "accumulate_grad_batches": 2}, [3, 6, 9]),
        ({"val_check_interval": "3 steps", "check_val_every_n_epoch": 2}, [6]),
        ({"val_check_interval": "3min"}, [3, 6, 9]),
        ({"val_check_interval": timedelta(seconds=290)}, [5, 10]),
        ({"val_check_interval": "3min", "validation_takes": 600}, [3, 6, 9]),
        ({}, [4, 8]),
        ({"validate_at_end": True}, [4, 8, 10]),
        ({"validate_at_end": True, "max_steps": 8}, [4, 8]),
        ({"validate_at_end": True, "val_check_interval": "5 steps"}, [5, 10]),
        ({"validate_at_end": True, "val_check_interval": "5 steps", "max_epochs": 2}, [5, 8]),
        ({"validate_at_end": True, "check_val_every_n_epoch": 2}, [8, 10]),
        ({"validate_at_end": True, "limit_val_batches": 0}, []),
    ],
    ids=str,
)
def test_validations_fall_on_these_steps(now, make, flags, expected):
    trainer, steps = watched(now, make, **flags)
    trainer.fit(Regressor())
    assert steps == expected


def test_a_batch_that_steps_twice_does_not_jump_over_a_validation(now):
    class Twice(Regressor):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.optimizers().step()

    trainer, steps = watched(now, val_check_interval="3 steps")
    trainer.fit(Twice())
    assert steps == [4, 6, 10]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("interval", "expected"), [("2 steps", [2, 4]), ("3 steps", [3, 4])])
def test_data_that_ends_before_its_length_has_one_last_validation(now, interval, expected):
    class Short:
        def __len__(self):
            return 6

        def __iter__(self):
            return iter(loader())

    trainer, steps = watched(now, val_check_interval=interval, validate_at_end=True, max_epochs=1)
    trainer.fit(Regressor(), Short())
    assert steps == expected


@pytest.mark.parametrize("interval", ["3 steps", "3min"])
@pytest.mark.parametrize(
    ("step", "signal"),
    [
        (5, "forward.started"),
        (6, "train_batch.completed"),
        (6, "validation_batch.started"),
        (8, "train_epoch.completed"),
        (10, "train_batch.completed"),
        (10, "validation_batch.started"),
    ],
)
def test_a_resume_keeps_the_schedule(now, interval, step, signal):
    def run(failing=False, **options):
        torch.manual_seed(0)
        module, (trainer, steps) = Regressor(), watched(now, val_check_interval=interval, validate_at_end=True)
        if failing:
            trainer.on(signal, boom, when=lambda _: trainer.global_step == step)
        with pytest.raises(Boom) if failing else nullcontext():
            trainer.fit(module, **options)
        return module.layer.weight, steps

    unbroken, _ = run()
    _, before = run(failing=True)
    now[0] += 10_000
    resumed, after = run(ckpt_path=".pl_auto_save.ckpt")
    assert before + after == [3, 6, 9, 10]
    assert torch.equal(resumed, unbroken)


@pytest.mark.parametrize("interval", ["3 steps", "3min"])
def test_a_rewind_takes_the_schedule_back(now, interval):
    (trainer, steps), points = watched(now, val_check_interval=interval), []

    def at(step, act):
        trainer.on("train_batch.completed", act, when=lambda _: trainer.global_step == step, once=True)

    at(2, lambda _: points.append(trainer.capture()))
    at(7, lambda _: trainer.rewind(points[0]))
    trainer.fit(Regressor())
    assert steps == [3, 6, 3, 6, 9]


def with_a_clock_of_its_own():
    now = [0.0]
    clock.monotonic = lambda: now[0]
    flags = ddp_flags(val_check_interval="3min", max_epochs=-1, validation_takes=600)
    trainer, steps = watched(now, batch_takes=[60, 1000][rank()], **flags)
    trainer.fit(Regressor(), loader(8))
    return steps


@pytest.mark.slow
def test_all_ranks_validate_by_the_first_ranks_clock():
    first, second = results_of(with_a_clock_of_its_own, 2)
    assert first == second
    # A meeting may be a batch late.
    assert len(first) >= 2 and all(later - earlier in (3, 4) for earlier, later in pairwise([0, *first]))


@pytest.mark.parametrize("interval", ["3 epochs", "0 steps", timedelta(0)])
def test_what_is_no_interval_is_refused(interval):
    with pytest.raises(sw.MisconfigurationException, match=r"val_check_interval=.* is no interval"):
        sw.Runtime(val_check_interval=interval)
