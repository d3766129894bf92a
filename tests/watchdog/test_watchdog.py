import copy
import logging
import pickle
import threading
import time

import pytest

import stepwell as sw
from stepwell.control import control_of
from stepwell.watchdog import Watchdog
from tests.models import Boom, Regressor, fail_at, loader

PATIENCE = 20


class Watched:
    def __init__(self, limit=None, max_epochs=1, **options):
        self.stalls, self.reported = [], threading.Event()
        watchdog = Watchdog(limit, on_stall=self.note, **options)
        self.runtime = sw.Runtime(plugins=[watchdog], max_epochs=max_epochs, limit_val_batches=0)

    def note(self, stall):
        self.stalls.append(stall)
        self.reported.set()

    def hang(self, *_):
        assert self.reported.wait(PATIENCE)
        self.reported.clear()

    def at(self, signal, batches, action):
        self.runtime.on(signal, action, when=lambda event: event.batch_idx in batches)

    def fit(self, batches=4, module=None):
        self.runtime.fit(module or Regressor(), list(loader(batches)))


@pytest.fixture(scope="module", autouse=True)
def _torch_has_imported_what_an_optimizer_needs():
    sw.Runtime(max_epochs=1).fit(Regressor())


def test_a_hang_in_backward_is_logged_once_with_the_path_and_every_stack(caplog):
    watched, done = Watched(0.3), threading.Event()

    def stuck_in_autograd(gradient):
        if watched.runtime.global_step == 2:
            watched.hang()
            time.sleep(0.7)

    def bystander():
        done.wait()

    module, other = Regressor(), threading.Thread(target=bystander, name="other\x1b[2J")
    module.layer.weight.register_hook(stuck_in_autograd)
    other.start()
    try:
        watched.fit(module=module)
    finally:
        done.set()
        other.join()
    (stall,) = watched.stalls
    assert (stall.machine, stall.state, stall.handler) == ("backward", "started", None) and stall.seconds > 0.3
    assert "train_epoch 0 started › train_batch 2 started" in stall.path
    assert "stuck_in_autograd" in next(iter(stall.stacks.values()))
    (record,) = [record for record in caplog.records if record.name == "stepwell"]
    assert record.levelno == logging.WARNING and "\x1b" not in record.message
    assert all(part in record.message for part in (stall.path, "stuck_in_autograd", "in bystander"))


def test_each_stall_is_reported_and_names_the_handler():
    watched = Watched(0.3)
    watched.at("train_batch.completed", (1, 3), watched.hang)
    watched.fit()
    assert [(stall.path.split(" › ")[-1], stall.handler) for stall in watched.stalls] == [
        (f"train_batch {batch} completed", "Watched.hang") for batch in (1, 3)
    ]


def test_a_long_epoch_of_short_states_is_no_stall():
    watched = Watched(0.4)
    watched.at("forward.started", range(30), lambda _: time.sleep(0.03))
    watched.fit(30)
    assert watched.stalls == []


def test_a_slow_first_step_is_allowed_and_doesnt_excuse_a_later_hang():
    watched = Watched(floor=0.3)
    watched.at("forward.started", [0], lambda _: time.sleep(0.8))
    watched.at("forward.started", [8], watched.hang)
    watched.fit(10)
    (stall,) = watched.stalls
    assert "train_batch 8 " in stall.path and stall.allowed < 4


def test_a_first_step_that_never_ends_is_reported_after_its_own_floor():
    watched = Watched(floor=0.3, first_floor=0.6)
    watched.at("forward.started", [0], watched.hang)
    watched.fit()
    assert [stall.allowed for stall in watched.stalls] == [0.6]


def test_what_is_usual_raises_the_allowance():
    watched = Watched(floor=0.25, factor=3)
    watched.at("backward.started", range(4), lambda _: time.sleep(0.4))
    watched.at("backward.started", [4], watched.hang)
    watched.fit(5)
    (stall,) = watched.stalls
    assert "train_batch 4 " in stall.path and stall.allowed > 0.75


def test_the_first_step_after_a_resume_is_a_first_step_again():
    watched = Watched(floor=0.25)
    with pytest.raises(Boom):
        fail_at(watched.runtime, 3).fit(module := Regressor(), list(loader(6)))
    watched.at("optimizer_step.started", [3], lambda _: time.sleep(0.6))
    watched.fit(6, module)
    assert watched.runtime.global_step == 6 and watched.stalls == []


def test_a_pause_is_no_stall_but_a_hang_after_it_is():
    watched = Watched(0.4)
    control = control_of(watched.runtime)
    watched.at("train_batch.ready", [0], lambda _: control.break_at("backward.ready", lambda e: e.batch_idx == 1))
    # Still the same state as during the pause, which has by then lasted longer than the limit.
    watched.runtime.on("backward.ready", lambda _: time.sleep(0.1), order=10**9)
    watched.at("forward.started", [3], watched.hang)

    def resume_later():
        deadline = time.monotonic() + PATIENCE
        while not control.paused and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.9)
        held.append(control.paused)
        control.resume()

    held, host = [], threading.Thread(target=resume_later)
    host.start()
    watched.fit()
    host.join()
    assert held == [True] and [stall.machine for stall in watched.stalls] == ["forward"]


def test_a_callback_that_raises_harms_neither_the_run_nor_the_watchdog(caplog):
    class Raising(Watched):
        def note(self, stall):
            super().note(stall)
            raise Boom

    watched = Raising(0.3)
    watched.at("forward.started", (0, 2), watched.hang)
    watched.fit()
    assert len(watched.stalls) == 2 and "on_stall callback has failed" in caplog.text


@pytest.mark.parametrize("ending", ["finished", "failed", "suspended"])
def test_its_thread_lives_only_during_a_run_and_it_copies_at_any_time(ending):
    def watchdogs():
        return [thread for thread in threading.enumerate() if thread.name == "stepwell-watchdog"]

    watchdog, during = Watchdog(), []
    runtime = sw.Runtime(plugins=[watchdog], max_epochs=1)
    twin = pickle.loads(pickle.dumps(runtime))

    @runtime.on("train_batch.ready", once=True)
    def look(event):
        during.append((len(watchdogs()), copy.deepcopy(watchdog).floor))
        if ending == "suspended":
            runtime.suspend()

    if ending == "failed":
        with pytest.raises(Boom):
            fail_at(runtime, 1).fit(Regressor())
    else:
        runtime.fit(Regressor())
    twin.fit(Regressor())
    assert during == [(1, 60.0)] and watchdogs() == [] and pickle.dumps(twin)


def test_it_hears_nothing_of_a_batch():
    bus = sw.Runtime(plugins=[Watchdog()]).bus
    heard = {name.split(".")[0] for name in bus.namespace for each in bus.subscribers(name) if "Watchdog" in each.name}
    assert heard == {"run", "setup", "restore"}


@pytest.mark.parametrize(
    "bad", [{"limit": 0}, {"limit": True}, {"limit": "5"}, {"floor": float("nan")}, {"factor": 1}, {"on_stall": 3}]
)
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(bad))):
        Watchdog(**bad)
