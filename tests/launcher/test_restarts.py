"""`stepwell run --restarts` brings a script back, to the bits of one that never died."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.launcher import faulty
from tests.recovery.runs import differences

SCRIPT = faulty.__file__


@pytest.fixture
def unbroken(monkeypatch):
    monkeypatch.setattr(sys, "argv", [SCRIPT])
    faulty.main()
    Path("steps").unlink()
    return torch.load(Path("weights.pt").rename("unbroken.pt"))


def steps():
    return list(map(int, Path("steps").read_text().split()))


def test_it_comes_back_after_a_kill_and_a_hang(run, unbroken):
    done = run("--restarts", "2", "--watchdog", "3", SCRIPT, "kill@3", "hang@8", STEPWELL_SAVE_EVERY=0)
    assert differences(unbroken, torch.load("weights.pt")) == []
    assert "killed by SIGKILL. Restart 1 of 2" in done.stderr and "exited with code 1. Restart 2 of 2" in done.stderr
    assert "time.sleep(1000)" in done.stderr and "left running" not in done.stderr
    assert steps()[-5:] == [8, 8, 9, 10, 11] and len(steps()) <= 15


@pytest.mark.slow
def test_it_comes_back_after_a_crash_a_segfault_and_a_hang_that_holds_the_gil(run, unbroken):
    faults = ("raise@2", "segfault@5", "hold@8")
    done = run("--restarts", "3", "--watchdog", "3", "--fresh", SCRIPT, *faults, STEPWELL_SAVE_EVERY=0)
    assert differences(unbroken, torch.load("weights.pt")) == []
    assert "Timeout" in done.stderr and steps().count(0) == 1


@pytest.mark.slow
def test_without_restarts_the_watchdog_only_reports(run, unbroken):
    done = run("--watchdog", "0.05", SCRIPT, "wait@8")
    assert "time.sleep(0.5)" in done.stderr and "The run is left running" in done.stderr
    assert differences(unbroken, torch.load("weights.pt")) == []


@pytest.mark.slow
def test_it_gives_up_when_restarts_get_no_further(run):
    done = run("--restarts", "50", SCRIPT, "raise@4!", status=1)
    assert steps() == [0, 1, 2, 3, 4, 4, 4, 4]
    assert "Giving up, since 3 restarts in a row got no further" in done.stderr


def test_it_gives_up_after_so_many_and_ends_as_the_script_did(run):
    Path("fails.py").write_text("import sys\nprint(sys.stdin.read() or 'again')\nsys.exit(7)")
    done = run("--restarts", "1", "fails.py", stdin="first", status=7)
    assert done.stdout.split() == ["first", "again"] and "since --restarts is 1" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_reaches_the_script_and_nothing_is_restarted(number):
    Path("waits.py").write_text("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(100)")
    command = [sys.executable, "-m", "stepwell", "run", "--restarts", "3", "waits.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as supervisor:
        assert int(supervisor.stdout.readline()) != supervisor.pid
        time.sleep(0.1)
        os.kill(supervisor.pid, number)
        # The pipe ends only when the script has.
        assert (supervisor.communicate(timeout=30)[0], supervisor.returncode) == (b"", -number)


@pytest.mark.parametrize(
    ("words", "variables", "advice"),
    [
        (["--restarts", "-1"], {}, "from 0"),
        (["--watchdog", "0"], {}, "above 0"),
        (["--restarts", "2"], {"WORLD_SIZE": 4}, "torchrun --max-restarts 2"),
        (["--restarts", "2"], {"TORCHELASTIC_RUN_ID": "a", "TORCHELASTIC_MAX_RESTARTS": 0}, "--max-restarts 2"),
    ],
)
def test_what_cannot_work_is_refused(run, words, variables, advice):
    assert advice in run(*words, SCRIPT, status=2, **variables).stderr


@pytest.mark.slow
@pytest.mark.parametrize("torchrun", [True, False])
def test_two_ranks_come_back_after_one_is_killed_and_one_hangs(run, python, torchrun):
    run(SCRIPT, DEVICES=2)
    expected = torch.load(Path("weights.pt").rename("unbroken.pt"))
    Path("steps").unlink()
    agent = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--max-restarts=2",
    ]
    words = ["-m", "stepwell", "run", "--restarts", "2", "--watchdog", "8", SCRIPT, "kill@3", "hang@8"]
    done = python(*agent * torchrun, *words, DEVICES=2, STEPWELL_SAVE_EVERY=0)
    assert differences(expected, torch.load("weights.pt")) == []
    assert ("Restart 1 of 2" in done.stderr, steps().count(0)) == (not torchrun, 1)


@pytest.mark.slow
def test_heal_turns_on_healing_in_a_script_that_does_not_ask_for_it(run, unbroken):
    run("--heal", SCRIPT, "nan@5")
    assert differences(unbroken, torch.load("weights.pt")) == []
    assert steps().count(5) == 2
