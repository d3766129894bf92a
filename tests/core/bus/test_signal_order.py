"""The exact signals of small runs, written out as the nesting of their passes."""

import pytest

from tests.core.parts import Manual, Scheduled, Several, ask_to_stop, bare, listen, validating
from tests.models import Boom, Regressor, boom, loader


def whole(machine, *inside):
    """The signals of one pass, with those of the passes inside it."""
    inner = [name for each in inside for name in each]
    return [f"{machine}.ready", f"{machine}.started", *inner, f"{machine}.processed", f"{machine}.completed"]


def run(*inside, loaders, fitting=False):
    return whole(
        "run",
        whole("setup", whole("prepare_data")),
        whole("place"),
        whole("configure_optimizers") * fitting,
        whole("load_data", whole("prepare_loader") * loaders),
        whole("restore"),
        *inside,
        whole("teardown"),
    )


def evaluation(stage, *sizes):
    batch = whole("fetch") + whole(f"{stage}_batch", whole("forward"))
    return whole(stage, *(whole(f"{stage}_loader", batch * size) for size in sizes))


def train_batch(*turns, after=()):
    return whole("fetch") + whole("train_batch", whole("training_batch_loop", whole("optimizer_loop", *turns)), after)


def fit(*epochs, loaders=1, before=()):
    return run(before, whole("train", *(whole("train_epoch", each) for each in epochs)), loaders=loaders, fitting=True)


CLOSURE = whole("closure", whole("forward"), whole("zero_grad"), whole("backward"))
STEP = whole("optimizer_step", CLOSURE)
EPOCH = train_batch(STEP) * 2 + whole("scheduler_step") + evaluation("validation", 2)
FIT = fit(EPOCH, EPOCH, loaders=2, before=whole("sanity_check", evaluation("validation", 1)))
RUNS = {
    "fit": FIT,
    "validate": run(evaluation("validation", 2), loaders=1),
    "test": run(evaluation("test", 2), loaders=1),
    "predict": run(evaluation("predict", 2), loaders=1),
}


def small():
    return validating(max_epochs=2, limit_train_batches=2, num_sanity_val_steps=1)


def still_open(signals):
    """The machines whose pass is open while the last of `signals` is heard, innermost first."""
    stack = []
    for at, name in enumerate(signals, 1):
        machine, state = name.split(".")
        if state == "ready":
            stack.append(machine)
        elif state == "completed" and at < len(signals):
            stack.pop()
    return stack[::-1]


def way_out(machines, state):
    return [*(f"{name}.{state}" for name in machines if name != "run"), *whole("teardown"), f"run.{state}"]


def at_signal(runtime, index, handler):
    """Calls `handler` at the signal with that index, and returns the list of all that are heard."""
    heard = listen(runtime)
    runtime.on("*", handler, when=lambda event: len(heard) == index + 1)
    return heard


@pytest.mark.parametrize("call", RUNS)
def test_each_kind_of_run(call):
    runtime = small()
    heard = listen(runtime)
    getattr(runtime, call)(Scheduled())
    assert heard == RUNS[call]


@pytest.mark.parametrize(("call", "stage"), [("validate", "validation"), ("test", "test"), ("predict", "predict")])
def test_several_evaluation_loaders(call, stage):
    runtime = validating()
    heard = listen(runtime)
    getattr(runtime, call)(Regressor(), [loader(1), loader(3)])
    assert heard == run(evaluation(stage, 1, 3), loaders=2)


def test_accumulation_has_closures_outside_steps():
    runtime = bare(accumulate_grad_batches=2)
    heard = listen(runtime)
    runtime.fit(Scheduled(interval="step"), loader(3))
    last_of_window = whole("optimizer_step", whole("closure", whole("forward"), whole("backward")))
    scheduler = whole("scheduler_step")
    assert heard == fit(
        train_batch(CLOSURE) + train_batch(last_of_window, after=scheduler) + train_batch(STEP, after=scheduler)
    )


def test_several_optimizers():
    runtime = bare()
    heard = listen(runtime)
    runtime.fit(Several(2), loader(1))
    assert heard == fit(train_batch(STEP, STEP))


def test_manual_optimization():
    runtime = bare()
    heard = listen(runtime)
    runtime.fit(Manual(), loader(1))
    step = whole("forward", whole("zero_grad"), whole("backward"), whole("optimizer_step", whole("closure")))
    batch = whole("train_batch", whole("training_batch_loop", whole("manual_optimization", step)))
    assert heard == fit(whole("fetch") + batch)


@pytest.mark.parametrize("call", RUNS)
def test_a_failure_at_any_signal_fails_the_open_passes_from_the_inside_out(call):
    expected = RUNS[call]
    for index in range(expected.index("setup.ready"), expected.index("teardown.ready")):
        runtime = small()
        heard = at_signal(runtime, index, boom)
        with pytest.raises(Boom):
            getattr(runtime, call)(Scheduled())
        before = expected[: index + 1]
        assert heard == before + way_out(still_open(before), "failed"), f"at {expected[index]}, signal {index}"
        assert runtime.interrupted


@pytest.mark.parametrize(
    ("method", "machine"),
    [
        ("prepare_data", "prepare_data"),
        ("configure_optimizers", "configure_optimizers"),
        ("train_dataloader", "load_data"),
        ("validation_step", "forward"),
        ("optimizer_step", "optimizer_step"),
        ("optimizer_zero_grad", "zero_grad"),
        ("backward", "backward"),
        ("lr_scheduler_step", "scheduler_step"),
    ],
)
def test_a_failure_in_the_work_itself(method, machine):
    runtime, module = small(), Scheduled()
    setattr(module, method, boom)
    heard = listen(runtime)
    with pytest.raises(Boom):
        runtime.fit(module)
    before = FIT[: FIT.index(f"{machine}.started") + 1]
    assert heard == before + way_out(still_open(before), "failed")


def test_a_failure_in_the_loader():
    runtime = bare()
    heard = listen(runtime, "*.failed")
    with pytest.raises(Boom):
        runtime.fit(Regressor(), loader(collate_fn=boom))
    assert heard == ["fetch.failed", "train_epoch.failed", "train.failed", "run.failed"]


@pytest.mark.parametrize("call", RUNS)
def test_a_suspension_in_a_batch_finishes_it_and_suspends_the_passes_around_it(call):
    expected = RUNS[call]
    for index in range(len(expected)):
        batch = next((name for name in still_open(expected[: index + 1]) if name.endswith("_batch")), None)
        if batch is not None:
            runtime = small()
            heard = at_signal(runtime, index, lambda event: event.trainer.suspend())
            assert getattr(runtime, call)(Scheduled()) is None
            before = expected[: expected.index(f"{batch}.completed", index) + 1]
            assert heard == before + way_out(still_open(before)[1:], "suspended"), f"at signal {index}"
            assert not (runtime.state.finished or runtime.interrupted)


def test_a_suspension_between_batches_begins_no_further_batch():
    for index in range(FIT.index("train.processed")):
        if any(name.endswith("_batch") or name == "fetch" for name in still_open(FIT[: index + 1])):
            continue
        runtime = small()
        heard = at_signal(runtime, index, lambda event: event.trainer.suspend())
        runtime.fit(Scheduled())
        left_at = next(at for at, name in enumerate(heard) if name.endswith(".suspended"))
        before = FIT[:left_at]
        assert heard == before + way_out(still_open([*before, "nothing.started"]), "suspended"), f"at signal {index}"
        assert "fetch.ready" not in heard[index:], f"at signal {index}"


@pytest.mark.parametrize("signal", ["train_batch.started", "train_epoch.completed", "train.processed"])
def test_a_suspension_can_end_in_an_exception(signal):
    runtime = bare()
    runtime.on(signal, lambda event: runtime.suspend(Boom()))
    failures = listen(runtime, "*.failed")
    with pytest.raises(Boom):
        runtime.fit(Regressor())
    assert failures == []


def test_a_suspension_moves_no_scheduler_or_counter_of_the_epoch():
    runtime = bare()
    runtime.on("train_batch.started", lambda event: runtime.suspend(), when=lambda event: event.is_last_batch)
    runtime.fit(Scheduled())
    assert runtime.optimizers[0].param_groups[0]["lr"] == 0.125
    assert runtime.fit_loop.epoch_progress.total.processed == 0


def test_a_stop_ends_the_open_passes_normally():
    runtime = bare(max_epochs=5)
    runtime.on("forward.started", ask_to_stop)
    heard = listen(runtime)
    runtime.fit(Regressor())
    assert heard == fit(train_batch(STEP))
    assert runtime.state.finished
