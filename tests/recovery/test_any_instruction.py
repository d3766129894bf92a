"""An exception from a signal handler, at any moment at which Python runs one, resumes exactly or says that it can't."""

import contextlib
import signal
import sys
import time
import warnings
from pathlib import Path

import pytest

from tests.models import Regressor, quiet_trainer
from tests.recovery.runs import Setup, differences

SETUP = Setup(
    optimizers=2,
    flags={
        "accumulate_grad_batches": 2,
        "limit_train_batches": 3,
        "limit_val_batches": 1,
        "inspector": False,
        "watchdog": False,
    },
)


def press_ctrl_c_twice(frame):
    for _ in range(2):
        signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)


def hosts_alarm(frame):
    raise TimeoutError


def run(folder, moment=None, interrupt=None, only=""):
    """The outcome, if there is one, and the number of moments that training had in the files named `only`."""
    trainer, fit = SETUP.build(folder)
    moments = 0

    def profile(frame, what, argument):
        nonlocal moments
        if what in ("call", "c_return") and only in frame.f_code.co_filename:
            moments += 1
            if moments == moment:
                sys.setprofile(None)
                interrupt(frame)

    if interrupt is not None:
        trainer.on("train.started", lambda _: sys.setprofile(profile), durable=True)
        trainer.on("teardown.ready", lambda _: sys.setprofile(None), durable=True, order=-1000)
    try:
        with contextlib.suppress(KeyboardInterrupt, TimeoutError):
            return fit(ckpt_path="auto"), moments
        return None, moments
    finally:
        sys.setprofile(None)


def verdicts(interrupt, trials, only=""):
    expected, moments = run("whole", interrupt=interrupt, only=only)
    found = []
    for moment in range(1, moments, moments // trials):
        run(folder := f"cut-{moment}", moment, interrupt, only)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            wrong = differences(expected, run(folder)[0])
        warned = any("same bits" in str(each.message) for each in caught)
        assert warned or not wrong, moment
        found.append("torn" if any(Path(folder).glob("*torn*")) else "warned" if warned else "exact")
    return found


@pytest.mark.parametrize("trials", [30, pytest.param(600, marks=pytest.mark.slow)])
def test_a_second_ctrl_c_never_tears_the_state(trials):
    found = verdicts(press_ctrl_c_twice, trials)
    assert "torn" not in found
    assert found.count("exact") > 0.9 * len(found)


@pytest.mark.parametrize("trials", [30, pytest.param(600, marks=pytest.mark.slow)])
def test_a_hosts_signal_handler_that_raises_in_stepwells_code_leaves_no_silent_difference(trials):
    assert {"exact", "torn"} <= set(verdicts(hosts_alarm, trials, only="/stepwell"))


def test_a_second_ctrl_c_waits_for_the_backward_pass_of_a_windows_second_optimizer():
    def interrupted(event, work):
        if (event.batch_idx, event.optimizer_idx) == (1, 1):
            press_ctrl_c_twice(sys._getframe())
        return work()

    trainer, fit = SETUP.build("cut")
    trainer.bus.around("backward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit()
    assert [each.name for each in Path("cut").glob(".pl_auto_save*")] == [".pl_auto_save.ckpt"]
    assert differences(run("whole")[0], run("cut")[0]) == []


def test_a_second_ctrl_c_ends_an_update_that_hangs():
    def hang(event, work):
        work()
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        time.sleep(1000)

    trainer = quiet_trainer()
    trainer.bus.around("optimizer_step", hang)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(Regressor())
    assert Path(".pl_auto_save.torn.ckpt").exists()
