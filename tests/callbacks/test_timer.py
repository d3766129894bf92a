from datetime import timedelta

import pytest

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint, Timer
from tests.callbacks.helpers import trainer
from tests.models import Regressor


@pytest.fixture
def make(monkeypatch):
    """Makes trainers under a clock on which a training batch takes a second, and a test batch ten."""
    now = [1000.0]
    monkeypatch.setattr("stepwell.callbacks.timer.monotonic", lambda: now[0])

    def make(*callbacks, **flags):
        run = trainer(*callbacks, **flags)
        run.on("train_batch.started", lambda event: now.append(now.pop() + 1))
        run.on("test_batch.started", lambda event: now.append(now.pop() + 10))
        return run

    return make


@pytest.mark.parametrize("duration", ["01:02:03:04", timedelta(seconds=93784), {"hours": 26, "seconds": 184}])
def test_a_duration_is_text_a_timedelta_or_a_dict(duration):
    assert Timer(duration).time_remaining() == 93784


@pytest.mark.parametrize("duration", ["10:00", "a:b:c:d", 60, {"hour": 1}, timedelta(seconds=-1)])
def test_anything_else_is_refused(duration):
    with pytest.raises(sw.MisconfigurationException, match="DD:HH:MM:SS"):
        Timer(duration)


@pytest.mark.parametrize(
    ("interval", "flags", "steps"), [("step", {}, 5), ("epoch", {}, 8), ("step", {"min_steps": 7}, 7)]
)
def test_training_ends_at_the_first_check_after_the_time_is_up(make, interval, flags, steps):
    (run := make(timer := Timer({"seconds": 5}, interval), max_epochs=9, **flags)).fit(Regressor())
    assert (run.global_step, timer.time_elapsed(), timer.time_remaining()) == (steps, steps, 5 - steps)


def test_each_stage_is_timed(make):
    (run := make(timer := Timer(), max_epochs=1)).fit(Regressor())
    run.test(Regressor(), verbose=False)
    assert (timer.time_elapsed("train"), timer.time_elapsed("test"), timer.time_remaining()) == (4, 20, None)
    assert (timer.start_time("test"), timer.end_time("test"), timer.start_time("predict")) == (1004, 1024, None)


@pytest.mark.parametrize(
    ("interval", "saved", "seconds", "steps"),
    [("step", 2, 6, 6), ("step", 5, 6, 6), ("step", 5, 7, 7), ("epoch", 6, 6, 8)],
)
def test_the_time_used_and_the_decision_survive_a_resume(make, interval, saved, seconds, steps):
    def run(seconds, **options):
        saver = ModelCheckpoint("out", "{step}", save_top_k=-1, every_n_train_steps=1)
        (run := make(Timer({"seconds": seconds}, interval), saver, max_epochs=9)).fit(Regressor(), **options)
        return run.global_step

    run(6)
    assert run(seconds, ckpt_path=f"out/step={saved}.ckpt") == steps
