import time

import pytest
import transitions

import stepwell as sw
from stepwell.events import Event
from tests.core.parts import CountUp, bare, listen, validating
from tests.models import Boom, Regressor, boom

FOUR = ["ready", "started", "processed", "completed"]


@pytest.mark.parametrize(("passes", "state"), [(0, "idle"), (1, "completed")])
def test_a_pass_cannot_finish_unless_it_has_begun(passes, state):
    machine = bare().machine("export")
    for _ in range(passes):
        machine.run(dict)
    with pytest.raises(transitions.MachineError, match=state):
        machine.finish()
    assert (machine.state, machine.total.processed) == (state, passes)


def test_a_move_sets_state_time_and_counter_before_its_signal():
    runtime = bare()
    machine = runtime.machine("export")
    seen = listen(runtime, "export.*", lambda e: (machine.state, getattr(machine.total, e.state), machine.since))
    before = time.perf_counter()
    assert machine.run(lambda x: x + 1, 2) == 3
    assert [(state, count) for state, count, _ in seen] == [(state, 1) for state in FOUR]
    times = [before, *(since for *_, since in seen), time.perf_counter()]
    assert times == sorted(times)


def test_a_pass_cannot_begin_inside_itself():
    machine = bare().machine("export")
    with pytest.raises(transitions.MachineError, match="started"):
        machine.run(machine.run, dict)


@pytest.mark.parametrize("state", FOUR)
def test_a_failed_machine_remembers_how_far_it_got_and_can_run_again(state):
    runtime = bare()
    machine = runtime.machine("export")
    runtime.on(f"export.{state}", boom, once=True)
    with pytest.raises(Boom):
        machine.run(dict)
    assert (machine.state, machine.reached) == ("failed", state)
    described = runtime.position()["machines"]["export"]
    assert (described["state"], described["reached"]) == ("failed", state)
    machine.run(dict)
    assert machine.state == "completed"


def test_suspended_machines_remember_how_far_they_got():
    runtime = bare()
    runtime.on("train_batch.started", lambda event: runtime.suspend())
    runtime.fit(Regressor())
    for name in ("run", "train", "train_epoch"):
        assert (runtime.machine(name).state, runtime.machine(name).reached) == ("suspended", "started")
    assert runtime.machine("train_batch").state == "completed"


def test_a_users_machine_has_typed_events_that_can_be_amended():
    class ExportEvent(Event):
        OPEN = {"target": ("ready",)}  # noqa: RUF012
        target: str

    runtime = bare()
    machine = runtime.machine("export", ExportEvent)
    runtime.on("export.ready", lambda event: setattr(event, "target", event.target + ".onnx"))
    machine.fields.target = "model"
    assert machine.run(lambda: machine.fields.target) == "model.onnx"


def test_a_glob_hears_machines_that_are_made_later():
    runtime = bare()
    heard = listen(runtime, "*.completed")
    runtime.machine("export").run(dict)
    assert heard == ["export.completed"]


def test_a_machine_that_a_handler_runs_fails_before_those_around_it():
    runtime = bare()
    export = runtime.machine("export")
    runtime.on("train_epoch.completed", lambda event: export.run(boom))
    heard = listen(runtime, "*.failed")
    with pytest.raises(Boom):
        runtime.fit(Regressor())
    assert heard == ["export.failed", "train_epoch.failed", "train.failed", "run.failed"]


def test_a_failure_that_a_handler_catches_leaves_the_run_alone():
    runtime = bare()
    export = runtime.machine("export")

    @runtime.on("train_batch.completed")
    def try_to_export(event):
        with pytest.raises(Boom):
            export.run(boom)

    heard = listen(runtime, "*.failed")
    runtime.fit(Regressor())
    assert heard == ["export.failed"] * 4
    assert runtime.state.finished
    assert runtime.position()["open"] == []


def test_a_loops_machine_is_named_after_its_class_or_its_name():
    class KFoldLoop(CountUp):
        pass

    class Named(CountUp):
        name = "search"

    assert [loop.machine.name for loop in (CountUp(), KFoldLoop(), Named())] == ["count_up", "k_fold_loop", "search"]


def test_a_users_loop_gets_signals():
    runtime, loop = bare(), CountUp()
    loop.trainer = runtime
    heard = listen(runtime)
    loop.run()
    assert heard == [f"count_up.{state}" for state in FOUR]


def test_the_open_passes_are_listed_outermost_first():
    runtime = validating()
    seen = listen(runtime, "forward.started", lambda event: [each.name for each in runtime.active_machines()])
    runtime.fit(Regressor())
    batch = ["train_batch", "training_batch_loop", "optimizer_loop", "optimizer_step", "closure", "forward"]
    assert seen[0] == ["run", "train", "train_epoch", *batch]
    assert seen[-1] == ["run", "train", "train_epoch", "validation", "validation_loader", "validation_batch", "forward"]
    assert runtime.active_machines() == []


def test_a_slow_loader_is_waited_for_in_fetch():
    runtime, waiting_in = bare(), []

    def batches():
        for batch in Regressor().train_dataloader():
            waiting_in.append(runtime.active_machines()[-1].name)
            yield batch

    runtime.fit(Regressor(), batches())
    assert waiting_in == ["fetch"] * 4


def test_a_bare_runtime_prints_and_writes_nothing(capfd, tmp_path):
    runtime, module = sw.Runtime(max_epochs=1), Regressor()
    for call in (runtime.fit, runtime.validate, runtime.test, runtime.predict):
        call(module)
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []
