import contextlib
import copy
import os
import pickle
import resource
import signal
from pathlib import Path

import msgpack
import pytest
import torch

import stepwell as sw
from stepwell.journal import Journal, read_journal
from tests.models import Boom, Regressor, boom, fail_at, loader, quiet_trainer

SMALL = 80_000


def recording(path="journal", max_epochs=2, **options):
    return sw.Runtime(plugins=[Journal(path, **options)], max_epochs=max_epochs)


def heard_by(runtime):
    heard = []
    runtime.on("*", lambda event: heard.append(event.name))
    return heard


def names(run):
    return [f"{each.machine}.{each.state}" for each in run.transitions]


def where(run):
    return [str(each) for each in run.path]


def test_it_holds_every_transition_in_order_and_is_plain_msgpack():
    runtime = recording("new/folder/journal")
    heard = heard_by(runtime)
    runtime.fit(Regressor(), loader(20))
    contents = read_journal("new/folder/journal")
    (run,) = contents.runs
    assert names(run) == heard and run.whole and contents.problems == []
    assert (run.outcome, run.fn, run.module, run.pid, run.global_step) == (
        "finished",
        "fit",
        "Regressor",
        os.getpid(),
        40,
    )
    assert [each.number for each in run.transitions if each[:2] == ("train_batch", "ready")] == [*range(20)] * 2
    assert [each.seconds for each in run.transitions] == sorted(each.seconds for each in run.transitions)
    with open("new/folder/journal", "rb") as file:
        header, *records = (record for record in msgpack.Unpacker(file) if record != 0)
    assert header == ["stepwell-journal", 1, 16384]
    assert [record[0] for record in records if "." in record[0]] == heard


def test_a_users_own_machine_is_recorded_whatever_it_is_called():
    runtime = recording()
    runtime.on("test.started", lambda _: runtime.machine("replay_batch").run(int))
    runtime.test(Regressor())
    (run,) = read_journal("journal").runs
    assert [each[1:3] for each in run.transitions if each.machine == "replay_batch"] == [
        (state, None) for state in ("ready", "started", "processed", "completed")
    ]


def test_a_long_run_keeps_its_latest_transitions_within_the_size():
    runtime = recording(max_bytes=SMALL)
    heard = heard_by(runtime)
    runtime.fit(Regressor(), loader(100))
    (run,) = read_journal("journal").runs
    assert os.path.getsize("journal") <= SMALL and not run.whole and run.outcome == "finished"
    assert len(run.transitions) > 1000 and names(run) == heard[-len(run.transitions) :]


def test_a_failure_is_kept_with_its_place_and_text_however_long_the_next_run_is():
    with pytest.raises(Boom):
        fail_at(recording(max_bytes=SMALL), 6, "backward.started").fit(Regressor())
    recording(max_bytes=SMALL).fit(Regressor(), loader(100))
    failed, finished = read_journal("journal").runs
    assert (failed.outcome, failed.exception, failed.global_step, finished.outcome) == ("failed", "Boom", 6, "finished")
    assert where(failed)[2:4] == ["train_epoch 1 started", "train_batch 2 started"]
    assert where(failed)[-1] == "backward started" and "in boom" in failed.traceback
    assert os.path.getsize("journal") <= SMALL


def test_many_runs_stay_within_the_size_and_leave_no_descriptor_open():
    runtime = recording(max_bytes=SMALL)
    runtime.test(Regressor())
    descriptors = len(os.listdir("/dev/fd"))
    for _ in range(11):
        runtime.test()
    assert [run.number for run in read_journal("journal").runs] == [9, 10, 11, 12]
    assert os.path.getsize("journal") <= SMALL and len(os.listdir("/dev/fd")) == descriptors


def test_the_failure_that_ended_the_run_is_told_from_those_that_were_caught():
    runtime = fail_at(recording(), 2)

    def fail_harmlessly(event):
        with contextlib.suppress(ZeroDivisionError):
            runtime.machine("trying").run(lambda: 1 / 0)

    runtime.on("train_batch.ready", fail_harmlessly)
    runtime.on("teardown.started", fail_harmlessly)
    with pytest.raises(Boom):
        runtime.fit(Regressor())
    runtime.test()
    failed, finished = read_journal("journal").runs
    assert (failed.exception, where(failed)[-1]) == ("Boom", "forward started")
    assert (finished.outcome, finished.exception, finished.path) == ("finished", None, [])


def test_a_handler_that_fails_the_runs_last_signal_fails_it_in_the_journal_too():
    runtime = recording()
    runtime.on("run.completed", boom)
    with pytest.raises(Boom):
        runtime.test(Regressor())
    (run,) = read_journal("journal").runs
    assert (run.outcome, where(run)) == ("failed", ["run completed"])


class Unprintable(Exception):
    def __str__(self):
        raise Boom


@pytest.mark.parametrize(
    ("error", "beginning"),
    [(ValueError("\udc80é" * 10**5), "ValueError: \\udc80é"), (Unprintable(), "Unprintable: (its message")],
)
def test_any_exception_can_be_recorded(error, beginning):
    def throw(event):
        raise error

    runtime = recording()
    runtime.on("forward.ready", throw)
    with pytest.raises(type(error)):
        runtime.fit(Regressor())
    assert read_journal("journal").runs[0].exception.startswith(beginning)


def test_a_suspended_trainer_resumes_exactly_and_copies_with_its_journal():
    unbroken = Regressor()
    module = copy.deepcopy(unbroken)
    quiet_trainer(enable_checkpointing=False).fit(unbroken)
    trainer = quiet_trainer(plugins=[Journal("journal")], enable_checkpointing=False)
    trainer.on("train_batch.ready", lambda _: trainer.suspend(), every=3, once=True)
    trainer.fit(module)
    trainer.fit(module)
    pickle.loads(pickle.dumps(trainer)).test(module, verbose=False)
    runs = read_journal("journal").runs
    assert [(run.outcome, run.global_step) for run in runs] == [("suspended", 3), ("finished", 8), ("finished", 8)]
    assert "train_epoch 0 started" in where(runs[0]) and torch.equal(module.layer.weight, unbroken.layer.weight)


def test_a_live_run_is_read_as_running_and_a_second_writer_keeps_out(caplog):
    runtime, seen = recording(), []

    @runtime.on("backward.started", once=True)
    def look(event):
        recording().test(Regressor())
        seen.extend(read_journal("journal").runs)

    runtime.fit(Regressor())
    assert [(run.outcome, where(run)[-1]) for run in seen] == [("running", "backward started")]
    assert "another run is writing" in caplog.text
    assert [run.outcome for run in read_journal("journal").runs] == ["finished"]


@pytest.mark.parametrize(
    ("path", "reason"),
    [("notes", "header"), ("newer", "format 2"), ("notes/journal", "exists"), (".", "directory"), ("pipe", "regular")],
)
def test_a_path_that_cant_be_used_costs_one_warning_and_is_left_as_it_was(path, reason, caplog):
    files = {"notes": b"my notes", "newer": msgpack.packb(["stepwell-journal", 2])}
    for name, data in files.items():
        Path(name).write_bytes(data)
    os.mkfifo("pipe")
    runtime = recording(path)
    runtime.fit(Regressor())
    (message,) = caplog.messages
    assert runtime.global_step == 8 and reason in message
    assert {name: Path(name).read_bytes() for name in files} == files


@pytest.mark.parametrize("room", [10, 1000, 40_000])
def test_training_outlives_a_disk_with_no_more_room(room):
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    runtime, limits = recording(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        runtime.fit(Regressor(), loader(30))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert runtime.global_step == 60
    runtime.test()
    contents = read_journal("journal")
    assert [run.outcome for run in contents.runs] == ["unknown"] * (room > 20_000) + ["finished"]
    assert ["went on unrecorded" in problem for problem in contents.problems] == [True] * (room > 20_000)


@pytest.mark.parametrize("bad", [(None,), ("",), ("s3://bucket/journal",), ("j", 1000), ("j", 1e6), ("j", True)])
def test_a_bad_setting_is_refused(bad):
    with pytest.raises(sw.MisconfigurationException, match="Give"):
        Journal(*bad)
