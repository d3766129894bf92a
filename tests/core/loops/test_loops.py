import copy
import pickle
from dataclasses import dataclass
from operator import attrgetter

import pytest

import stepwell as sw
from stepwell import loops
from tests.core.parts import CountUp, Scheduled, Several, assert_same_bits, bare, listen, validating
from tests.models import Boom, Regressor, boom, loader

TREE = {
    "fit_loop": loops.FitLoop,
    "fit_loop.epoch_loop": loops.TrainingEpochLoop,
    "fit_loop.epoch_loop.batch_loop": loops.TrainingBatchLoop,
    "fit_loop.epoch_loop.batch_loop.optimizer_loop": loops.OptimizerLoop,
    "fit_loop.epoch_loop.batch_loop.manual_loop": loops.ManualOptimization,
    "fit_loop.epoch_loop.val_loop": loops.EvaluationLoop,
    "fit_loop.epoch_loop.val_loop.epoch_loop": loops.EvaluationEpochLoop,
    "validate_loop": loops.EvaluationLoop,
    "test_loop": loops.EvaluationLoop,
    "predict_loop": loops.PredictionLoop,
}
ROOTS = [path for path in TREE if "." not in path]
COPIES = pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])


@dataclass
class Score(loops.BaseProgress):
    best: int = 0


class Twice(CountUp):
    """Runs its child twice."""

    def __init__(self, child):
        super().__init__()
        self.child = child
        self.score = Score()

    def advance(self):
        self.score.best += self.child.run()
        super().advance()


@pytest.mark.parametrize("path", TREE)
def test_the_tree_is_built_and_attached(path):
    runtime = bare()
    loop = attrgetter(path)(runtime)
    assert type(loop) is TREE[path]
    assert loop.trainer is runtime


def test_run_calls_the_methods_in_order_with_its_arguments():
    calls = []

    class Traced(loops.Loop):
        done = property(lambda self: sum(call[0] == "advance" for call in calls) == 2)

        def reset(self):
            calls.append(("reset",))

        def on_run_start(self, data, *, key):
            calls.append(("on_run_start", data, key))

        def on_advance_start(self, data, *, key):
            calls.append(("on_advance_start", data, key))

        def advance(self, data, *, key):
            calls.append(("advance", data, key))

        def on_advance_end(self):
            calls.append(("on_advance_end",))

        def on_run_end(self):
            return "result"

    assert Traced().run(1, key=2) == "result"
    advance = [("on_advance_start", 1, 2), ("advance", 1, 2), ("on_advance_end",)]
    assert calls == [("reset",), ("on_run_start", 1, 2), *advance * 2]


def test_a_skipped_loop_does_nothing():
    class Skipped(CountUp):
        skip, reset = True, boom

    runtime, loop = bare(), Skipped()
    loop.trainer = runtime
    heard = listen(runtime)
    assert (loop.run(), heard) == (None, [])


@pytest.mark.parametrize("count", [1, 3])
def test_a_loaded_loop_goes_on_and_is_not_restarting_afterwards(count):
    loop = CountUp(until=3)
    loop.load_state_dict({"state_dict": {"count": count}})
    advances = []
    loop.on_advance_end = lambda: advances.append(loop.count)
    assert loop.restarting
    assert loop.run() == 3
    assert (advances, loop.restarting) == (list(range(count + 1, 4)), False)


def test_a_loop_that_failed_outside_a_run_can_be_saved_and_continued():
    class Fragile(CountUp):
        def advance(self):
            if self.count == self.fails_at:
                raise Boom
            super().advance()

    first, second = Fragile(5), Fragile(5)
    first.fails_at, second.fails_at = 3, 1
    with pytest.raises(Boom):
        first.run()
    second.load_state_dict(first.state_dict())
    assert second.run() == 5


@pytest.mark.parametrize(
    "where", ["training_step", "validation_step", "fetch.ready", "fetch.processed", "forward.ready"]
)
def test_a_stop_iteration_of_the_users_is_an_error(where):
    def exhausted(*_):
        next(iter([]))

    runtime, module = validating(), Regressor()
    if "." in where:
        runtime.on(where, exhausted)
    else:
        setattr(module, where, exhausted)
    with pytest.raises((StopIteration, RuntimeError)):
        runtime.fit(module)
    assert runtime.interrupted


class TestAttaching:
    def test_an_unattached_loop_has_no_trainer_even_after_running(self):
        loop = CountUp()
        loop.run()
        with pytest.raises(RuntimeError, match="CountUp"):
            _ = loop.trainer

    @pytest.mark.parametrize("root", ROOTS)
    def test_assigning_a_root_attaches_children_whenever_they_were_set(self, root):
        runtime, loop = bare(), Twice(CountUp())
        loop.child.late = CountUp()
        setattr(runtime, root, loop)
        assert loop.trainer is loop.child.trainer is loop.child.late.trainer is runtime

    def test_a_child_that_is_made_during_a_run_belongs_to_that_run(self):
        class Late(Twice):
            def reset(self):
                super().reset()
                self.child = CountUp()

        runtime = bare()
        heard = listen(runtime, "*.completed")
        runtime.test_loop = Late(None)
        runtime.test(Regressor())
        assert heard.count("count_up.completed") == 2
        assert runtime.test_loop.child.trainer is runtime

    def test_a_loop_can_hold_one_of_its_own_kind(self):
        assert Twice(Twice(CountUp(3))).run() == 2

    def test_a_connected_loop_is_attached_by_the_next_run(self):
        runtime, epoch_loop = bare(), loops.TrainingEpochLoop(min_steps=None, max_steps=3)
        runtime.fit_loop.connect(epoch_loop=epoch_loop)
        assert runtime.fit_loop.epoch_loop is epoch_loop
        with pytest.raises(RuntimeError):
            _ = epoch_loop.trainer
        runtime.fit(Regressor())
        assert epoch_loop.batch_loop.trainer is runtime
        assert runtime.global_step == 3

    def test_connect_may_have_another_signature(self):
        class Pair(Twice):
            def connect(self, first, second):
                self.child, self.other = first, second

        runtime, loop = bare(), Pair(None)
        runtime.test_loop = loop
        loop.connect(CountUp(), CountUp())
        runtime.test(Regressor())
        assert loop.other.trainer is runtime

    def test_replace_builds_a_class_with_the_old_arguments_and_children(self):
        class Epochs(loops.TrainingEpochLoop):
            pass

        runtime = bare(min_steps=2, max_steps=3)
        old = runtime.fit_loop.epoch_loop
        runtime.fit_loop.replace(epoch_loop=Epochs)
        new = runtime.fit_loop.epoch_loop
        assert (type(new), new.min_steps, new.max_steps, new.trainer) == (Epochs, 2, 3, runtime)
        assert new.batch_loop is old.batch_loop and new.val_loop is old.val_loop
        runtime.fit(Regressor())
        assert new.batch_progress.total.completed == 3

    def test_replace_takes_several_instances_and_classes(self):
        class Validation(loops.EvaluationLoop):
            pass

        runtime, batch_loop = validating(), loops.TrainingBatchLoop()
        parent = runtime.fit_loop.epoch_loop
        optimizer_loop = parent.batch_loop.optimizer_loop
        parent.replace(batch_loop=batch_loop, val_loop=Validation)
        assert parent.batch_loop is batch_loop and batch_loop.optimizer_loop is optimizer_loop
        assert isinstance(parent.val_loop, Validation)
        assert batch_loop.trainer is parent.val_loop.trainer is runtime
        heard = listen(runtime, "validation.completed")
        runtime.fit(Regressor())
        assert len(heard) == 1

    def test_replace_refuses_other_parameters_and_changes_nothing(self):
        class Other(loops.EvaluationLoop):
            def __init__(self, patience):
                super().__init__()

        parent = bare().fit_loop.epoch_loop
        before = parent.batch_loop
        with pytest.raises(sw.MisconfigurationException, match=r"Other.*patience"):
            parent.replace(batch_loop=loops.TrainingBatchLoop, val_loop=Other)
        assert parent.batch_loop is before

    def test_a_new_evaluation_loop_takes_the_stage_of_its_place(self):
        runtime = bare()
        runtime.test_loop = loops.EvaluationLoop()
        heard = listen(runtime, "*_batch.completed")
        runtime.test(Regressor())
        assert heard == ["test_batch.completed"] * 2


class TestSaving:
    def test_the_state_is_flat_and_a_copy(self):
        loop = Twice(Twice(CountUp(3)))
        loop.run()
        state = loop.state_dict()
        loop.score.best = -1
        assert state == {
            "state_dict": {"count": 2},
            "score": {"best": 4},
            "child.state_dict": {"count": 2},
            "child.score": {"best": 12},
            "child.child.state_dict": {"count": 3},
        }
        other = Twice(Twice(CountUp(3)))
        other.load_state_dict(state)
        assert other.state_dict() == state
        assert other.restarting and other.child.restarting and other.child.child.restarting

    def test_a_child_may_override_both_methods(self):
        class Own(CountUp):
            def state_dict(self):
                return {"n": self.count}

            def load_state_dict(self, state):
                self.count = state["n"]

        loop, other = Twice(Own(7)), Twice(Own(7))
        loop.run()
        other.load_state_dict(loop.state_dict())
        assert (loop.state_dict()["child.n"], other.child.count) == (7, 7)

    def test_the_built_in_states_load_without_a_trainer_and_read_back_equal(self):
        runtime = validating()
        runtime.on("validation_batch.started", boom, every=2)
        with pytest.raises(Boom):
            runtime.fit(Several())
        state, fresh = runtime.fit_loop.state_dict(), loops.FitLoop()
        assert fresh.state_dict() != state
        fresh.load_state_dict(state)
        assert fresh.state_dict() == state
        assert b"torch" not in pickle.dumps(state)

    @COPIES
    @pytest.mark.parametrize("kind", [sw.Runtime, "Trainer"])
    @pytest.mark.parametrize("epochs_before", [0, 1])
    def test_a_copy_trains_by_itself(self, duplicate, kind, epochs_before):
        runtime, module = (sw.Trainer if kind == "Trainer" else kind)(max_epochs=epochs_before), Scheduled()
        if epochs_before:
            runtime.fit(module)
        other, other_module = duplicate((runtime, module))
        for each, trained in ((other, other_module), (runtime, module)):
            assert each.global_step == 4 * epochs_before
            each.fit_loop.max_epochs = 2
            each.fit(trained)
        assert other.fit_loop.state_dict() == runtime.fit_loop.state_dict()
        assert_same_bits(other_module, module)

    @COPIES
    @pytest.mark.parametrize("path", TREE)
    def test_each_loop_can_be_copied_after_a_failed_run(self, duplicate, path):
        runtime = validating()
        runtime.on("validation_batch.started", boom)
        with pytest.raises(Boom):
            runtime.fit(Regressor(), (batch for batch in loader()))
        loop = attrgetter(path)(runtime)
        assert duplicate(loop).state_dict() == loop.state_dict()
