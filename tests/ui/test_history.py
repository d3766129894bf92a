import math

import pytest

import stepwell as sw
from stepwell.history import find_runs
from stepwell.remote import ask, live_runs
from stepwell.ui.curves import MAX_CURVES, MAX_POINTS, SampledCurves, extended
from stepwell.ui.progress import Progress
from stepwell.ui.records import BATCH_LOSS, Recorded
from stepwell.ui.timing import Timing
from stepwell.ui.tree import Tree
from stepwell.ui.watched import WatchedRun
from tests.models import Regressor, loader, quiet_trainer


def points(curves):
    return curves.describe()["curves"][0]["points"]


def test_a_long_curve_stays_bounded_and_keeps_its_ends_spike_and_gap():
    kept, odd = [], {1234: 99.0, 4321: math.nan}
    for start in range(0, 30_000, 100):
        kept = extended(kept, [(step, odd.get(step, math.sin(step))) for step in range(start, start + 100)])
    assert len(extended([], [(7, float(at)) for at in range(1000)])) <= MAX_POINTS
    assert len(kept) <= MAX_POINTS
    assert {(0, 0.0), (1234, 99.0), (4321, "NaN"), (29_999, math.sin(29_999))} <= set(kept)
    assert {step // 1000 for step, _ in kept} == set(range(30))


def test_a_curve_has_a_point_for_each_change_and_follows_a_run_that_goes_back():
    curves = SampledCurves()
    for step, value in [(0, 5.0), (2, 5.0), (3, 9.0), (3, 4.0), (8, 3.0), (5, math.inf)]:
        curves.add(step, {"loss": value})
    assert points(curves) == [(0, 5.0), (3, 4.0), (5, "∞")]


def test_a_value_that_was_there_before_the_server_gets_no_step():
    curves = SampledCurves()
    for step in (500, 501):
        curves.add(step, {"val": 0.25})
    assert curves.describe()["curves"] == [{"name": "val", "points": [], "latest": 0.25}]


def test_metrics_beyond_the_limit_are_counted():
    curves = SampledCurves()
    curves.add(0, {str(at): 0.0 for at in range(MAX_CURVES + 3)})
    assert (len(curves.describe()["curves"]), curves.describe()["left_out"]) == (MAX_CURVES, 3)


def snapshot(step, seconds=0.0, active=("train_batch", "backward"), handler=None, paused=False):
    machines = {"train": {"total": {"ready": 1}, "seconds": 1e6}, "any": {"total": {"ready": step}, "seconds": seconds}}
    return {"global_step": step, "machines": machines, "active": list(active), "handler": handler, "paused": paused}


def test_shares_count_the_innermost_machine_and_handler_and_not_a_pause():
    timing = Timing()
    for step in range(3):
        timing.add(step, snapshot(step))
    timing.add(3, snapshot(3, active=("validation", "validation_batch"), handler="Slow.hook"))
    timing.add(4, snapshot(3, paused=True))
    assert timing.shares()["places"] == [
        {"machine": "backward", "stage": "", "handler": "", "share": 0.75},
        {"machine": "validation_batch", "stage": "validation", "handler": "Slow.hook", "share": 0.25},
    ]


@pytest.mark.parametrize("pace", [0.05, 200])
def test_the_pace_is_right_for_slow_and_fast_steps(pace):
    timing = Timing()
    for tick in range(1150):
        timing.add(tick / 10, snapshot(int(tick * pace / 10)))
    assert timing.steps_per_second == pytest.approx(pace, rel=0.02)


def test_stuck_means_far_longer_than_usual_and_never_paused():
    timing = Timing()
    timing.add(0, snapshot(0, seconds=4))
    assert timing.stuck_seconds is None
    timing.add(16, snapshot(0, seconds=20))
    assert timing.stuck_seconds == 20
    timing.add(46, snapshot(1, seconds=30))
    assert timing.stuck_seconds is None
    timing.add(136, snapshot(1, seconds=120))
    assert timing.stuck_seconds == 120
    for now, paused in ((900, True), (901, False)):
        timing.add(now, snapshot(1, seconds=now, paused=paused))
        assert timing.stuck_seconds is None


@pytest.mark.parametrize("call", ["fit", "validate", "test", "predict"])
def test_the_open_rows_are_the_open_machines_at_every_transition(call):
    runtime, tree, seen = sw.Runtime(max_epochs=1, num_sanity_val_steps=0), Tree(), set()
    own = runtime.machine("own")

    def check(event):
        now = runtime.snapshot()
        opened = [row["path"] for row in tree.rows(now) if row["open"]]
        assert [path[-1] for path in opened] == now["active"]
        seen.update(opened)
        if "forward" in now["active"]:
            assert opened[-1] == tuple(now["active"])

    runtime.on("*.started", check)
    runtime.on("forward.started", lambda _: own.run(lambda: None), once=True)
    getattr(runtime, call)(Regressor())
    assert any(path[-2:] == ("forward", "own") for path in seen)


def test_a_curve_shows_neither_the_sanity_check_nor_half_a_validation():
    class Validated(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("val", 10.0 * self.current_epoch + batch_idx)

    trainer, watched = quiet_trainer(max_epochs=3, enable_checkpointing=False), WatchedRun(None)
    for signal in ("train_batch.started", "validation_batch.started"):
        trainer.on(signal, lambda _: watched.take(ask(live_runs()[0], "snapshot", timeout=20)))
    trainer.fit(Validated())
    assert points(watched.curves) == [(3, 0.5), (7, 10.5)]


def test_reading_a_record_bit_by_bit_gives_the_loggers_steps_and_every_loss():
    losses = []

    class Jumping(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("score", 0.5 if batch_idx < 4 else 0.9)
            losses.append((self.global_step, (loss := self.loss(batch)).item()))
            return loss

    trainer, recorded = quiet_trainer(max_epochs=1, logger=True, log_every_n_steps=1), []

    @trainer.on("train_batch.started")
    def read(event):
        recorded.append(Recorded(ask(live_runs()[0], "snapshot", timeout=20)["record"]))
        recorded[0].read()

    trainer.fit(Jumping(), loader(5))
    recorded[0].read()
    assert {each["name"]: each["points"] for each in recorded[0].curves["curves"]} == {
        BATCH_LOSS: losses,
        "score": [(0, 0.5), (1, 0.5), (2, 0.5), (3, 0.5), (4, pytest.approx(0.9))],
    }


def test_what_a_resume_takes_back_leaves_the_curves_and_the_resume_is_marked():
    class Scored(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("score", self.score)
            return self.loss(batch)

    def fit(score, epochs, **options):
        model, trainer = Scored(), quiet_trainer(max_epochs=epochs, history="record", logger=True, log_every_n_steps=1)
        model.score = score
        trainer.on("train_epoch.completed", lambda _: trainer.save_checkpoint("early.ckpt"), once=True)
        trainer.fit(model, loader(2), **options)

    fit(1.0, 3)
    (recorded := Recorded(find_runs("record")[0].path)).read()
    fit(2.0, 4, ckpt_path="early.ckpt")
    recorded.read()
    assert recorded.curves["curves"][1]["points"] == [(step, 1.0 + (step >= 2)) for step in range(8)]
    assert [(mark["kind"], mark["step"]) for mark in recorded.curves["marks"]] == [("resumed", 2)]


def followed(trainer):
    """Each run's progress at every transition."""
    runs = []

    def note(event):
        if event.name == "run.started":
            runs.append((Progress(), []))
        progress, seen = runs[-1]
        progress.add(len(seen), ask(live_runs()[0], "snapshot", timeout=20))
        seen.append((progress.share, progress.batches_done))

    trainer.on("run.started", note)
    for machine in ("train", "train_epoch", "train_batch", "validation", "validation_batch", "test_batch", "teardown"):
        trainer.on(f"{machine}.*", note)
    return runs


def test_progress_never_falls_back_and_an_evaluation_counts_its_own_batches():
    trainer = quiet_trainer(max_epochs=3, enable_checkpointing=False)
    runs, model = followed(trainer), Regressor()
    trainer.fit(model, loader(2), loader(1))
    trainer.validate(model, loader(3), verbose=False)
    for _ in range(2):
        trainer.test(model, [loader(2), loader(1)], verbose=False)
    shares = [share for share, _ in runs[0][1]]
    assert shares == sorted(shares) and set(shares) == {done / 6 for done in range(7)}
    for _, seen in runs[1:]:
        assert list(dict.fromkeys(done for _, done in seen)) == [0, 1, 2, 3] and seen[-1] == (1.0, 3)


def test_the_time_left_leaves_out_pauses():
    progress, idle = Progress(), {"current": {"completed": 0}}
    fixed = {"fn": "fit", "active": [], "epoch": 0, "max_epochs": None, "max_steps": 100, "batches_per_epoch": None}
    for now, step, paused in [(0, 0, 0), (2, 1, 0), (20, 10, 0), (20, 10, 1), (900, 10, 0), (920, 20, 0)]:
        machines = {"train_batch": idle}
        progress.add(now, {**fixed, "machines": machines, "global_step": step, "paused": paused})
    assert progress.seconds_left == pytest.approx(160)
