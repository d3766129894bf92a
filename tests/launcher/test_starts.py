"""Whole scripts in processes of their own, ended by real signals."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _job():
    shutil.copy(Path(__file__).with_name("job.py"), "job.py")


def steps(done):
    return [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("step ")]


def result(done):
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("result "))
    return json.loads(line.removeprefix("result "))


@pytest.mark.parametrize("package", ["stepwell", "lightning.pytorch", "pytorch_lightning"])
def test_a_script_that_is_stopped_and_killed_ends_as_under_python(python, run, state, package):
    expected = result(python("job.py", package))
    assert steps(run("job.py", package, AT=5, SIGNAL="SIGTERM", status=143)) == list(range(6))
    killed = run("job.py", package, AT=18, SIGNAL="SIGKILL", STEPWELL_SAVE_EVERY=0, status=-9)
    assert steps(killed) == list(range(6, 19))
    last = run("job.py", package)
    assert (steps(last), result(last)) == (list(range(18, 24)), expected)
    assert "same bits" not in killed.stderr + last.stderr
    assert not list(state.iterdir())


@pytest.mark.parametrize("package", ["stepwell", "lightning.pytorch"])
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_several_ranks_go_on(python, run, state, package, strategy):
    words = "job.py", package, strategy
    expected = result(python(*words))
    first = run(*words, AT=17, SIGNAL="SIGTERM", STEPWELL_SAVE_EVERY=0, status=None)
    last = run(*words)
    assert first.returncode and steps(last)
    assert (steps(first) + steps(last), result(last)) == (list(range(24)), expected)
    assert not list(state.glob("*/*/"))


def test_a_job_that_torchrun_restarts_goes_on_even_with_fresh(python):
    Path("job.py").write_text(
        Path("job.py").read_text().replace('get("AT")', 'get("AT") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"')
    )
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--standalone"
    torchrun += "--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"
    job = "job.py", "stepwell", "ddp"
    expected = result(python(*torchrun, *job))
    done = python(*torchrun, "-m", "stepwell", "run", "--fresh", *job, AT=17, SIGNAL="SIGKILL", STEPWELL_SAVE_EVERY=0)
    assert result(done) == expected
    # The ranks agree on a periodic save at their next meeting, which may be a step after it was due.
    assert steps(done) in ([*range(18), *range(first, 24)] for first in (16, 17))


def test_an_edited_script_starts_afresh_unless_the_change_is_accepted(run, state):
    job, script = ("job.py", "stepwell"), Path("job.py")
    script.write_text("import helper\n" + script.read_text())
    Path("helper.py").write_text("")
    run(*job, AT=17, SIGNAL="SIGINT", status=None)
    Path("helper.py").write_text("mended = True")
    afresh = run(*job, AT=2, SIGNAL="SIGTERM", status=143)
    assert steps(afresh) == [0, 1, 2]
    assert "starts afresh, since helper.py changed" in afresh.stderr
    assert steps(run("--accept-changes", *job, AT=20, SIGNAL="SIGTERM", status=143)) == [18, 19, 20]
    assert steps(run("--fresh", *job)) == list(range(24))
    assert not list(state.iterdir())


def test_two_copies_of_a_command_leave_each_other_alone(run, state):
    command = [sys.executable, "-m", "stepwell", "run", "job.py", "stepwell"]
    variables = {**os.environ, "AT": "17", "SIGNAL": "SIGSTOP"}
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as first:
        try:
            os.waitpid(first.pid, os.WUNTRACED)
            second = run("job.py", "stepwell")
        finally:
            first.kill()
    assert steps(second) == list(range(24))
    assert "running already" in second.stderr
    third = run("job.py", "stepwell")
    assert steps(third)[0] >= 12
    assert result(third) == result(second)


def test_a_fit_in_a_spawned_worker_goes_on(run, state):
    Path("pool.py").write_text(
        "import multiprocessing, sys, job\n"
        "def work():\n"
        "    job.package.seed_everything(0)\n"
        "    job.fold(0, 'auto', 1)\n"
        "if __name__ == '__main__':\n"
        "    (worker := multiprocessing.get_context('spawn').Process(target=work)).start()\n"
        "    worker.join()\n"
    )
    assert steps(run("pool.py", "stepwell", AT=5, SIGNAL="SIGTERM")) == list(range(6))
    assert steps(run("pool.py", "stepwell")) == list(range(6, 12))
    assert not list(state.iterdir())
