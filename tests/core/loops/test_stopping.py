"""Limits, stopping rules, and when validation happens."""

import logging
import math

import pytest

import stepwell as sw
from tests.core.parts import Manual, Scheduled, Several, ask_to_stop, bare, listen, stream, validating
from tests.models import Boom, Regressor, boom, loader

DATA = pytest.mark.parametrize("data", [loader, stream])


def batches_done(runtime):
    return runtime.fit_loop.epoch_loop.batch_progress.total.completed


def validations(runtime):
    return listen(runtime, "validation.ready", lambda event: batches_done(runtime))


@pytest.mark.parametrize(
    ("module", "flags", "steps"),
    [
        (Regressor, {}, [1, 2, 3, 4]),
        (Several, {}, [1, 2, 3, 4]),
        (Manual, {}, [1, 2, 3, 4]),
        (Regressor, {"accumulate_grad_batches": 3}, [0, 0, 1, 2]),
    ],
)
def test_global_step_has_moved_by_the_batchs_end(module, flags, steps):
    runtime = bare(**flags)
    seen = listen(runtime, "train_batch.processed", lambda event: event.module.global_step)
    runtime.fit(module())
    assert seen == steps


@pytest.mark.parametrize(
    ("max_epochs", "max_steps", "steps", "last_epoch"),
    [(3, None, 12, 2), (None, 6, 6, 1), (2, 100, 8, 1), (100, 8, 8, 1), (-1, 5, 5, 1), (2, -1, 8, 1), (0, 3, 0, 0)],
)
def test_training_ends_at_the_first_limit(max_epochs, max_steps, steps, last_epoch):
    runtime = bare(max_epochs=max_epochs, max_steps=max_steps)
    epochs = listen(runtime, "train_batch.ready", lambda event: event.module.current_epoch)
    runtime.fit(Regressor())
    assert (runtime.max_epochs, runtime.max_steps) == (max_epochs, max_steps)
    assert (runtime.global_step, runtime.current_epoch) == (steps, last_epoch)
    assert epochs == [step // 4 for step in range(steps)]


def test_max_steps_counts_updates_rather_than_batches():
    runtime = bare(max_epochs=None, max_steps=3, accumulate_grad_batches=2)
    runtime.fit(Regressor())
    assert batches_done(runtime) == 6


def test_the_default_limit_is_1000_epochs_unless_there_is_a_time_limit():
    assert (sw.Runtime().max_epochs, sw.Runtime().max_steps) == (1000, None)
    assert sw.Trainer().max_epochs == 1000
    assert sw.Trainer(max_time={"hours": 1}).max_epochs != 1000


@pytest.mark.parametrize(("max_time", "timers"), [(None, 0), ("00:01:00:00", 1)])
def test_there_is_a_timer_only_with_max_time(max_time, timers):
    assert sum(isinstance(each, sw.callbacks.Timer) for each in sw.Trainer(max_time=max_time).callbacks) == timers


@pytest.mark.parametrize("limit", ["max_epochs", "max_steps"])
def test_a_limit_of_zero_is_done_at_once(limit):
    assert sw.Runtime(**{limit: 0}).fit_loop.done
    assert not sw.Runtime(**{limit: -1}).fit_loop.done


def test_a_second_fit_trains_only_after_the_limit_is_raised():
    runtime, module = bare(max_epochs=2), Regressor()
    runtime.fit(module)
    epochs = listen(runtime, "train_epoch.ready", lambda event: runtime.current_epoch)
    runtime.fit(module)
    assert (epochs, runtime.global_step, runtime.current_epoch, runtime.state.finished) == ([], 8, 1, True)
    runtime.fit_loop.max_epochs = 4
    runtime.fit(module)
    assert (epochs, runtime.global_step) == ([2, 3], 16)


@DATA
def test_raising_max_steps_continues_in_the_middle_of_the_epoch(data):
    runtime, module, batches = bare(max_epochs=None, max_steps=3), Regressor(), data(4)
    seen = listen(runtime, "train_batch.ready", lambda e: (runtime.current_epoch, e.batch[0].sum().item()))
    runtime.fit(module, batches)
    runtime.fit_loop.max_steps = 8
    runtime.fit(module, batches)
    assert seen == [(epoch, inputs.sum().item()) for epoch in range(2) for inputs, _ in batches]


@pytest.mark.parametrize(
    ("flags", "steps", "records"),
    [
        ({}, 2, 0),
        ({"min_steps": 2}, 2, 0),
        ({"min_steps": 7}, 7, 1),
        ({"min_epochs": 2}, 8, 1),
        ({"min_epochs": 1, "min_steps": 6}, 6, 1),
        ({"min_epochs": 3, "min_steps": 6}, 12, 1),
        ({"min_epochs": 9}, 20, 1),
    ],
)
def test_a_stop_waits_for_the_minimums(flags, steps, records, caplog):
    runtime = bare(max_epochs=5, **flags)
    runtime.on("train_batch.processed", ask_to_stop, when=lambda event: runtime.global_step == 2)
    seen = listen(runtime, "forward.ready", lambda event: runtime.should_stop)
    with caplog.at_level(logging.INFO, "stepwell"):
        runtime.fit(Regressor())
    assert seen == [False] * steps
    assert [(each.name, each.levelname) for each in caplog.records if "min_epochs" in each.message] == [
        ("stepwell", "INFO")
    ] * records


@pytest.mark.parametrize(("signal", "requests"), [("train_batch.processed", 11), ("validation.processed", 2)])
def test_each_early_request_gives_one_record(signal, requests, caplog):
    runtime = validating(max_epochs=5, min_epochs=3)
    runtime.on(signal, ask_to_stop)
    with caplog.at_level(logging.INFO, "stepwell"):
        runtime.fit(Regressor())
    assert runtime.global_step == 12
    assert sum("min_epochs" in each.message for each in caplog.records) == requests


def test_a_waiting_stop_does_not_outlive_its_run():
    runtime, module = bare(max_epochs=1, min_epochs=2), Regressor()
    runtime.on("train_batch.processed", ask_to_stop, once=True)
    runtime.fit(module)
    runtime.fit_loop.max_epochs = 4
    runtime.fit(module)
    assert runtime.global_step == 16


def test_a_suspension_does_not_wait_for_the_minimums():
    runtime = bare(max_epochs=5, min_epochs=3, min_steps=9)
    runtime.on("train_batch.processed", lambda event: runtime.suspend())
    runtime.fit(Regressor())
    assert runtime.global_step == 1


@pytest.mark.parametrize(("limit", "count"), [(3, 3), (1, 1), (1.0, 10), (0.39, 3), (50, 10), (0, 0), (0.0, 0)])
def test_a_limit_is_a_count_or_a_fraction_rounded_down(limit, count):
    flags = {f"limit_{stage}_batches": limit for stage in ("train", "val", "test", "predict")}
    runtime, module = bare(**flags), Regressor()
    heard = listen(runtime, "*_batch.completed", lambda event: event.stage)
    runtime.fit(module, loader(10), loader(10))
    assert runtime.num_training_batches == count
    assert runtime.num_val_batches == [count] or not (count or any(runtime.num_val_batches))
    runtime.test(module, loader(10))
    runtime.predict(module, loader(10))
    assert heard == [stage for stage in ("train", "validation", "test", "predict") for _ in range(count)]


@pytest.mark.parametrize(
    ("call", "short", "stage"),
    [
        ("fit", "train", "train"),
        ("fit", "val", "validation"),
        ("validate", "val", "validation"),
        ("test", "test", "test"),
        ("predict", "predict", "predict"),
    ],
)
def test_zero_batches_skip_the_stage_and_the_run_finishes(call, short, stage):
    runtime = validating(num_sanity_val_steps=2, **{f"limit_{short}_batches": 0})
    heard = listen(runtime, f"{stage}*")
    getattr(runtime, call)(Regressor())
    assert heard == []
    assert runtime.state.finished


@pytest.mark.parametrize(("flag", "count"), [(True, 1), (3, 3)])
def test_fast_dev_run_overrides_all_limits(flag, count):
    limits = {"max_epochs": 7, "max_steps": 1, "min_epochs": 5, "limit_val_batches": 0, "limit_test_batches": 0.1}
    runtime = sw.Runtime(fast_dev_run=flag, check_val_every_n_epoch=4, accumulate_grad_batches=2, **limits)
    heard = listen(runtime, "*_batch.completed", lambda event: event.stage)
    runtime.fit(Regressor(), loader(5), loader(5))
    runtime.test(dataloaders=loader(5))
    runtime.predict(dataloaders=loader(5))
    assert heard == [stage for stage in ("train", "validation", "test", "predict") for _ in range(count)]


def test_fast_dev_run_writes_no_logs_or_checkpoints(tmp_path):
    trainer = sw.Trainer(fast_dev_run=True)
    trainer.fit(Regressor())
    assert trainer.global_step == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("data", "flags", "after"),
    [
        (loader, {}, [5, 10, 15]),
        (stream, {}, [5, 10, 15]),
        (loader, {"val_check_interval": 0.5}, [2, 4, 7, 9, 12, 14]),
        (loader, {"val_check_interval": 3}, [3, 8, 13]),
        (stream, {"val_check_interval": 3}, [3, 8, 13]),
        (stream, {"val_check_interval": 5}, [5, 10, 15]),
        (stream, {"limit_train_batches": 2}, [2, 4, 6]),
        (loader, {"val_check_interval": 7, "check_val_every_n_epoch": None}, [7, 14]),
        (stream, {"val_check_interval": 7, "check_val_every_n_epoch": None}, [7, 14]),
        (loader, {"check_val_every_n_epoch": 2}, [10]),
        (loader, {"check_val_every_n_epoch": 2, "val_check_interval": 2}, [7, 9]),
        (loader, {"val_check_interval": 3, "accumulate_grad_batches": 2}, [3, 8, 13]),
    ],
)
def test_when_validation_happens(data, flags, after):
    runtime = validating(max_epochs=3, **flags)
    seen = validations(runtime)
    runtime.fit(Regressor(), data(5))
    assert seen == after


@pytest.mark.parametrize(
    ("flags", "reads", "counts"),
    [
        ({}, 2, [2, 1]),
        ({"num_sanity_val_steps": 0}, 0, [0, 0]),
        ({"num_sanity_val_steps": -1}, math.inf, [5, 1]),
        ({"num_sanity_val_steps": 4, "limit_val_batches": 3}, 4, [3, 1]),
    ],
)
def test_the_sanity_check_runs_a_few_batches_of_each_loader_first(flags, reads, counts):
    runtime = sw.Runtime(max_epochs=1, **flags)
    seen = listen(runtime, "*_batch.ready", lambda event: event.dataloader_idx if runtime.sanity_checking else None)
    runtime.fit(Regressor(), loader(), [loader(5), loader(1)])
    assert runtime.num_sanity_val_steps == reads
    assert seen[: sum(counts) + 1] == [0] * counts[0] + [1] * counts[1] + [None]


def test_the_state_says_what_is_running_and_how_it_ended():
    runtime, module = validating(num_sanity_val_steps=1), Regressor()
    state = runtime.state
    assert (state.status, state.finished) == ("initializing", False)
    seen = listen(runtime, "forward.ready", lambda event: (state.fn, state.stage, state.status))
    for call in (runtime.fit, runtime.validate, runtime.test, runtime.predict):
        call(module)
        assert state.finished
    fitting = [(sw.TrainerFn.FITTING, stage) for stage in ("sanity_check", "train", "validate")]
    others = [(name, name) for name in ("validate", "test", "predict")]
    assert list(dict.fromkeys(seen)) == [(*each, "running") for each in fitting + others]
    runtime.on("forward.ready", boom)
    with pytest.raises(Boom):
        runtime.test(module)
    assert (state.status, state.finished) == ("interrupted", False)


@DATA
@pytest.mark.parametrize(
    ("limit", "flags"), [(1.0, [False, False, True]), (2, [False, False]), (9, [False, False, True])]
)
def test_is_last_batch_says_that_the_loader_has_run_out(data, limit, flags):
    runtime = bare(max_epochs=2, limit_train_batches=limit)
    seen = listen(runtime, "train_batch.started", lambda event: (event.is_last_batch, runtime.is_last_batch))
    runtime.fit(Regressor(), data(3))
    assert seen == [(flag, flag) for flag in flags] * 2


@DATA
@pytest.mark.parametrize(("limit", "stepped"), [(1.0, [1, 3, 4]), (3, [1, 2])])
def test_the_epochs_last_batch_ends_a_short_window(data, limit, stepped):
    runtime = bare(max_epochs=2, accumulate_grad_batches=2, limit_train_batches=limit)
    seen = listen(runtime, "optimizer_step.completed", lambda event: event.batch_idx)
    runtime.fit(Regressor(), data(5))
    assert seen == stepped * 2


@DATA
def test_an_empty_training_loader_is_said_to_be_empty_and_ends_training(data):
    runtime = validating(max_epochs=-1)
    runtime.on("scheduler_step.ready", boom)
    runtime.on("validation.ready", boom)
    with pytest.warns(UserWarning, match="empty"):
        runtime.fit(Scheduled(), data(0))
    assert runtime.state.finished


@DATA
@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_an_empty_evaluation_loader_is_said_to_be_empty_and_the_next_one_runs(data, call):
    runtime = validating()
    seen = listen(runtime, "*_batch.completed", lambda event: event.dataloader_idx)
    with pytest.warns(UserWarning, match="empty"):
        results = getattr(runtime, call)(Regressor(), [data(0), data(2)])
    assert seen == [1, 1]
    assert len(results) == 2


def test_a_generator_that_is_used_up_is_said_to_be_empty():
    runtime = bare(max_epochs=5)
    with pytest.warns(UserWarning, match="empty"):
        runtime.fit(Regressor(), (batch for batch in loader()))
    assert runtime.global_step == 4


def test_a_validation_generator_that_is_used_up_is_said_to_be_empty():
    with pytest.warns(UserWarning, match="empty"):
        validating(max_epochs=2).fit(Regressor(), loader(), (batch for batch in loader()))
