"""`every` in updates and in time."""

from datetime import timedelta

import pytest

import stepwell as sw
from stepwell_runtime import clock
from tests.distributed.ranks import rank, results_of
from tests.models import Boom, Regressor, boom, fail_at, loader, quiet_trainer


def listening(signal="train_batch.completed", every="3 steps", heard=None, **flags):
    trainer, heard = quiet_trainer(limit_val_batches=0, **flags), [] if heard is None else heard
    trainer.on(signal, lambda event: heard.append((trainer.global_step, event.batch_idx)), every=every)
    return trainer, heard


@pytest.mark.parametrize(
    ("signal", "expected"),
    [("train_batch.completed", [(3, 5), (6, 1), (9, 7)]), ("forward.started", [(3, 6), (6, 2), (9, 8)])],
)
def test_steps_count_updates_across_epochs(signal, expected):
    trainer, heard = listening(signal, accumulate_grad_batches=2)
    trainer.fit(Regressor(), loader(10))
    assert heard == expected


@pytest.mark.parametrize("step", range(2, 8))
@pytest.mark.parametrize("failing", ["backward.started", "train_batch.processed", "train_batch.completed"])
def test_a_resume_neither_loses_a_turn_nor_doubles_it(step, failing):
    trainer, heard = listening(accumulate_grad_batches=2)
    with pytest.raises(Boom):
        fail_at(trainer, step, failing).fit(Regressor(), loader(10))
    listening(heard=heard, accumulate_grad_batches=2)[0].fit(Regressor(), loader(10), ckpt_path="auto")
    assert heard == [(3, 5), (6, 1), (9, 7)]


def test_a_turn_inside_a_batch_that_is_repeated_comes_again():
    trainer, heard = listening("forward.started", max_epochs=1)
    with pytest.raises(Boom):
        fail_at(trainer, 3, "backward.started").fit(Regressor(), loader(5))
    listening("forward.started", heard=heard, max_epochs=1)[0].fit(Regressor(), loader(5), ckpt_path="auto")
    assert heard == [(3, 3), (3, 3)]


def test_a_handler_that_is_new_to_a_resumed_run_waits_for_its_next_turn():
    with pytest.raises(Boom):
        fail_at(quiet_trainer(limit_val_batches=0), 4).fit(Regressor())
    trainer, heard = listening()
    trainer.fit(Regressor(), ckpt_path="auto")
    assert heard == [(6, 1)]


def test_a_rewind_brings_the_turn_back():
    trainer, heard = listening()
    points = []
    trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()), every=2, once=True)
    trainer.on("train_batch.completed", lambda _: trainer.rewind(points[0]), every=4, once=True)
    trainer.fit(Regressor())
    assert [step for step, _ in heard] == [3, 3, 6]


def taking_a_minute_for_each_batch(trainer, now, speed=1.0):
    trainer.on("forward.started", lambda _: now.append(now[-1] + 60 * speed))
    return trainer


@pytest.mark.parametrize("every", ["3min", "180 s", "0.05h", timedelta(minutes=3)])
def test_time_goes_on_after_a_resume_without_the_time_between(every, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "monotonic", lambda: now[-1])
    trainer, heard = listening(every=every)
    trainer.on("train_batch.completed", lambda _: trainer.suspend(), every=5)
    taking_a_minute_for_each_batch(trainer, now).fit(Regressor())
    now.append(1e6)
    taking_a_minute_for_each_batch(listening(every=every, heard=heard)[0], now).fit(Regressor(), ckpt_path="auto")
    assert [step for step, _ in heard] == [3, 6]


def ranks_with_clocks_of_their_own():
    now = [0.0]
    clock.monotonic = lambda: now[-1]
    trainer, heard = listening(every="4min", strategy="ddp", devices=2, accelerator="cpu", max_epochs=1)
    trainer.on("train_batch.completed", lambda _: trainer.ranks.barrier(), every="4min")
    taking_a_minute_for_each_batch(trainer, now, speed=1 + 2 * rank()).fit(Regressor(), loader(40))
    return heard


def test_ranks_agree_on_the_time():
    first, second = results_of(ranks_with_clocks_of_their_own, 2)
    assert first == second and 3 <= len(first) <= 5


@pytest.mark.parametrize("every", ["0 steps", "1.5 steps", "10", "ten minutes", "3 epochs", "-1s", timedelta(0), 2.5])
def test_what_is_no_interval_is_refused(every):
    with pytest.raises(sw.MisconfigurationException, match="100 steps"):
        sw.Runtime().on("train_batch.completed", boom, every=every)
