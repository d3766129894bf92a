"""Real processes, ended by SIGKILL. One parent imports torch, and forks the runs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stepwell.journal import read_journal

SERVER = """
import os, sys, time
import stepwell as sw
from stepwell.journal import Journal
from tests.models import Regressor, fail_at, loader

def hang(*_):
    print("ready", flush=True)
    time.sleep(60)

def train(how, path):
    module, runtime = Regressor(), sw.Runtime(plugins=[Journal(path, max_bytes=100_000)], max_epochs=1000)
    if how == "backward":
        module.layer.weight.register_hook(lambda _: hang() if runtime.global_step == 141 else None)
    elif how == "teardown":
        fail_at(runtime, 3).on("teardown.started", hang)
    else:
        witness = os.open(path + ".heard", os.O_WRONLY | os.O_CREAT)
        runtime.on("*", lambda event: os.write(witness, event.name.encode() + b" "))
        runtime.on("train_epoch.completed", lambda _: print("ready", flush=True), once=True)
    print(os.getpid(), flush=True)
    runtime.fit(module, list(loader(100)))

sw.Runtime(max_steps=0).fit(Regressor())
for line in sys.stdin:
    if not os.fork():
        try:
            train(*line.strip().split(" ", 1))
        finally:
            os._exit(1)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], cwd=Path(__file__).parents[2], **pipes) as process:
        yield process


def killed(server, how, before_the_kill=lambda: None):
    print(how, os.path.abspath("journal"), file=server.stdin, flush=True)
    pid = int(server.stdout.readline())
    try:
        assert server.stdout.readline() == "ready\n"
        before_the_kill()
    finally:
        os.kill(pid, signal.SIGKILL)
    assert int(server.stdout.readline()) == -signal.SIGKILL
    contents = read_journal("journal")
    (run,) = contents.runs
    assert (run.outcome, run.pid, contents.problems) == ("killed", pid, [])
    return run


def test_a_run_that_hung_in_backward_is_found_there_before_and_after_the_kill(server):
    live = []
    run = killed(server, "backward", lambda: live.extend(read_journal("journal").runs))
    path = [str(each) for each in run.path]
    assert path[:4] == ["run started", "train started", "train_epoch 1 started", "train_batch 41 started"]
    assert path[-1] == "backward started" and not run.whole
    assert (live[0].outcome, live[0].path) == ("running", run.path)


@pytest.mark.parametrize("delay", [0, 0.003, 0.011, 0.02, 0.05, 0.09])
def test_a_kill_at_full_speed_loses_no_transition_that_anybody_heard(server, delay):
    run = killed(server, "busy", lambda: time.sleep(delay))
    heard, kept = Path("journal.heard").read_text().split(), [f"{each[0]}.{each[1]}" for each in run.transitions]
    assert len(kept) > 1000
    # The journal hears first, so it may be one ahead.
    assert kept == heard[-len(kept) :] or kept[:-1] == heard[1 - len(kept) :]


def test_an_exception_is_kept_when_the_teardown_after_it_is_killed(server):
    run = killed(server, "teardown")
    assert (run.exception, str(run.path[-1])) == ("Boom", "teardown started")
