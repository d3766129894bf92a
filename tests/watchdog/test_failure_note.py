import contextlib
import pickle

import pytest

import stepwell as sw
from stepwell.watchdog import FailureNote
from tests.models import Boom, Regressor, boom, fail_at, quiet_trainer


def notes_of(runtime, module=None, call="fit", error=Boom):
    with pytest.raises(error) as caught:
        getattr(runtime, call)(module or Regressor())
    return [note for note in caught.value.__notes__ if note.startswith("The run failed at")]


def bare():
    return sw.Runtime(plugins=[FailureNote()], max_epochs=2, num_sanity_val_steps=0)


@pytest.mark.parametrize("make", [bare, quiet_trainer])
def test_one_note_names_the_epoch_the_batch_and_the_innermost_state(make):
    assert notes_of(fail_at(make(), 6, "backward.started")) == [
        "The run failed at: run started › train started › train_epoch 1 started › train_batch 2 started › "
        "training_batch_loop started › optimizer_loop started › optimizer_step started › closure started › "
        "backward started (fit, global step 6)."
    ]


def test_an_evaluation_names_its_loader_and_batch():
    runtime = bare()
    runtime.on("test_batch.completed", boom, when=lambda event: event.batch_idx == 1)
    (note,) = notes_of(runtime, call="test")
    assert note.endswith("test_loader 0 started › test_batch 1 completed (test, global step 0).")


def test_an_exception_that_is_raised_again_in_another_run_says_where_it_was_last():
    error = Boom()

    def throw(event):
        raise error

    for signal, ending in (("backward.ready", "backward ready"), ("setup.ready", "run started › setup ready")):
        runtime = bare()
        runtime.on(signal, throw)
        (note,) = notes_of(runtime)
        assert f"{ending} (" in note
    assert note in pickle.loads(pickle.dumps(error)).__notes__


def test_another_failure_during_teardown_leaves_the_note_alone():
    runtime = fail_at(bare(), 1)

    @runtime.on("teardown.ready")
    def tidy(event):
        with contextlib.suppress(ZeroDivisionError):
            runtime.machine("tidying").run(lambda: 1 / 0)

    (note,) = notes_of(runtime)
    assert "forward started" in note
