"""`bus.table` is a stock `transitions.Machine`, and the machines really move by it."""

import copy

import pytest
import transitions

from tests.core.parts import assert_same_bits, bare, listen, validating
from tests.models import Boom, Regressor, boom

FOUR = ["ready", "started", "processed", "completed"]


def test_a_pass_and_its_ways_out_are_the_only_moves_outside_a_resume():
    table = bare().bus.table
    usual = [move for move in table.events if not move.startswith(("restore_", "resume_", "abandon"))]
    assert type(table) is transitions.Machine
    assert {(each.source, each.dest) for move in usual for each in table.get_transitions(move)} == {
        *((state, "ready") for state in ("idle", "completed", "failed", "suspended")),
        ("ready", "started"),
        ("started", "processed"),
        ("processed", "completed"),
        *((state, way_out) for state in FOUR for way_out in ("failed", "suspended")),
    }


def moves_of(runtime):
    moves, table = [], runtime.bus.table
    table.send_event = True
    table.after_state_change = lambda data: moves.append(f"{data.model.name}.{data.model.state}")
    return moves


def test_a_callback_hears_every_move_of_a_fit_and_changes_nothing():
    module = Regressor()
    expected = copy.deepcopy(module)
    plain = validating()
    signals = listen(plain)
    plain.fit(expected)
    runtime = validating()
    moves = moves_of(runtime)
    runtime.fit(module)
    assert moves == signals
    assert_same_bits(module, expected)


def test_no_state_changes_behind_the_tables_back_in_a_failure_and_a_resume():
    first, second = validating(), validating()
    first.on("validation_batch.processed", boom)
    with pytest.raises(Boom):
        first.fit(Regressor())
    moves, known = moves_of(second), dict.fromkeys(second.bus.machines, "idle")

    def compare(event):
        known.update(move.split(".") for move in moves)
        assert known == {name: machine.state for name, machine in second.bus.machines.items()}

    second.on("*", compare)
    second.seek(first.position())
    second.fit(Regressor())
    assert moves.index("validation_batch.failed") < moves.index("validation_batch.processed")


def test_its_models_are_the_machines_of_this_runtime_alone():
    runtime, other, entered = bare(), bare(), []
    runtime.bus.table.on_enter_completed(lambda: entered.append(1))
    export = runtime.machine("export")
    assert runtime.bus.table.models == list(runtime.bus.machines.values())
    other.fit(Regressor())
    export.run(dict)
    assert (entered, export.is_completed()) == ([1], True)


def test_a_callback_added_during_a_run_is_heard_from_then_on():
    runtime, entered = bare(), []
    runtime.on("train.processed", lambda _: runtime.bus.table.on_enter_completed(lambda: entered.append(1)))
    runtime.fit(Regressor())
    assert len(entered) == 3  # train, teardown and run


def test_a_condition_that_forbids_a_move_is_an_error():
    runtime = bare()
    runtime.bus.table.get_transitions("process")[0].conditions.append(transitions.core.Condition(lambda: False))
    with pytest.raises(transitions.MachineError, match="export"):
        runtime.machine("export").run(dict)


def test_a_run_that_never_asks_for_the_table_calls_no_trigger(monkeypatch):
    monkeypatch.setattr(transitions.Event, "trigger", boom)
    runtime = validating()
    runtime.fit(Regressor())
    assert runtime.state.finished


def test_a_copy_leaves_the_callbacks_behind():
    runtime = bare()
    moves = moves_of(runtime)
    copy.deepcopy(runtime).fit(Regressor())
    assert moves == []
