"""`position` and `seek` on a bare runtime, where the test does a checkpoint's other work."""

import copy
import io

import pytest
import torch

from tests.core.parts import Several, assert_same_bits, bare, listen, validating
from tests.models import Boom, Regressor, boom, loader


def through_a_file(position):
    file = io.BytesIO()
    torch.save(position, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def failed_at(signal, nth, module, *loaders, **flags):
    runtime = validating(**flags)
    runtime.on(signal, boom, every=nth)
    with pytest.raises(Boom):
        runtime.fit(module, *loaders)
    return through_a_file(runtime.position())


def continued(position, **flags):
    runtime = validating(**flags)
    runtime.seek(position)
    return runtime


def test_a_position_holds_each_machines_state_and_counters():
    machines = failed_at("backward.ready", 3, Regressor())["machines"]
    assert machines["train_batch"] == {
        "state": "failed",
        "reached": "started",
        "total": {"ready": 3, "started": 3, "processed": 2, "completed": 2},
        "current": {"ready": 3, "started": 3, "processed": 2, "completed": 2},
    }
    assert (machines["backward"]["reached"], machines["forward"]["state"]) == ("ready", "completed")
    assert machines["validation"]["state"] == "idle"


@pytest.mark.parametrize("used_before", [False, True])
def test_seek_puts_a_position_back(used_before):
    position, runtime = failed_at("backward.ready", 7, Regressor(), max_epochs=2), validating()
    if used_before:
        runtime.fit(Regressor())
    runtime.seek(position)
    assert (runtime.current_epoch, runtime.global_step) == (1, 6)
    assert (runtime.machine("train_batch").state, runtime.machine("train_batch").reached) == ("failed", "started")
    assert runtime.position()["machines"] == position["machines"]


@pytest.mark.parametrize("nth", [1, 2, 3])
@pytest.mark.parametrize(
    "signal",
    ["fetch.ready", "train_batch.ready", "train_batch.completed", "forward.processed", "optimizer_step.processed",
     "validation_batch.started", "validation.processed", "train_epoch.ready", "train_epoch.processed"],
)  # fmt: skip
def test_another_runtime_goes_on_to_the_same_weights(signal, nth):
    module = Several(2)
    expected = copy.deepcopy(module)
    validating(max_epochs=3).fit(expected)
    runtime = continued(failed_at(signal, nth, module, max_epochs=3), max_epochs=3)
    runtime.fit(module)
    assert_same_bits(module, expected)
    assert runtime.global_step == 12


def test_a_suspended_runtime_goes_on_with_the_next_fit():
    runtime, module = bare(max_epochs=2), Regressor()
    seen = listen(runtime, "train_batch.completed", lambda event: (runtime.current_epoch, event.batch_idx))
    runtime.on("train_batch.ready", lambda event: runtime.suspend(), every=3)
    for steps in (3, 6, 8):
        runtime.fit(module)
        assert runtime.global_step == steps
    assert seen == [(epoch, index) for epoch in range(2) for index in range(4)]


def test_the_open_passes_are_entered_again_by_ready():
    runtime = continued(failed_at("forward.started", 3, Regressor()))
    heard = listen(runtime, "train*.ready", lambda event: (event.machine, event.resumed))
    runtime.fit(Regressor())
    batches = [("train_batch", True), ("training_batch_loop", True), ("train_batch", False)]
    assert heard[:5] == [("train", True), ("train_epoch", True), *batches]


def test_every_keeps_its_rhythm():
    runtime = continued(failed_at("forward.started", 5, Regressor(), loader(9)))
    heard = listen(runtime, "train_batch.ready", lambda event: event.batch_idx, every=3)
    runtime.fit(Regressor(), loader(9))
    assert heard == [5, 8]


@pytest.mark.parametrize("signal", ["train_batch.processed", "train_batch.completed", "train_epoch.completed"])
def test_a_signal_that_was_cut_is_heard_once_by_everybody(signal):
    heard = {"before": [], "after": []}

    def subscribed(middle):
        runtime = bare(max_epochs=2)
        runtime.on(signal, lambda event: heard["before"].append(runtime.global_step), name="before")
        runtime.on(signal, middle, name="middle")
        runtime.on(signal, lambda event: heard["after"].append(runtime.global_step), name="after")
        return runtime

    first, second = subscribed(boom), subscribed(lambda event: None)
    with pytest.raises(Boom):
        first.fit(Regressor())
    second.seek(through_a_file(first.position()))
    second.fit(Regressor())
    steps = [4, 8] if "epoch" in signal else list(range(1, 9))
    assert heard == {"before": steps, "after": steps}
