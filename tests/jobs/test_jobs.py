import asyncio
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

import stepwell as sw
from stepwell import jobs
from stepwell.remote import RemoteError, ask, live_runs

SCRIPT = Path(__file__).with_name("script.py")
BATCH = "train_batch.completed"
LONG = 300


@pytest.fixture(autouse=True)
def _no_core_files():
    before = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_CORE, before)


def steps_in(events):
    return [[each["global_step"], each["metrics"]["loss"]] for each in events if each["name"] == BATCH]


def steps_made(folder="."):
    return [json.loads(line) for line in Path(folder, "steps.txt").read_text().splitlines()]


def plain(text, **options):
    Path("plain.py").write_text(text)
    return jobs.launch(["plain.py"], **options)


def processes_in(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if path.readlink().is_relative_to(folder) and int(path.parent.name) != os.getpid():
                found.append(path.parent.name)
    return found


def assert_nothing_is_left():
    deadline = time.monotonic() + 30
    while processes_in(Path.cwd()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert processes_in(Path.cwd()) == []
    assert os.listdir(os.environ["STEPWELL_RUNTIME_DIR"]) == []


@pytest.mark.parametrize(
    ("package", "flags"),
    [
        ("stepwell", {}),
        pytest.param("lightning.pytorch", {}, marks=pytest.mark.slow),
        pytest.param("stepwell", {"history": False, "inspector": False}, marks=pytest.mark.slow),
        pytest.param("stepwell", {"strategy": "ddp", "devices": 2}, marks=pytest.mark.slow),
        pytest.param("stepwell", {"strategy": "ddp_spawn", "devices": 2}, marks=pytest.mark.slow),
    ],
    ids=["single", "lightning", "bare", "ddp", "ddp_spawn"],
)
def test_a_job_is_steered_from_before_its_trainer_exists_through_two_fits(package, flags):
    job = jobs.launch([SCRIPT, package], env={"FLAGS": json.dumps(flags)})
    assert job.step(3, timeout=LONG)
    assert (job.status, job.outcome, job.snapshot()["global_step"]) == ("paused", None, 3)
    events = job.events(BATCH)
    assert steps_in(islice(events, 3)) == steps_made()
    assert sw.load_checkpoint(job.save("now.ckpt", timeout=LONG))["global_step"] == 3
    with pytest.raises(RemoteError, match="isn't a number of bytes"):
        ask(live_runs()[-1], "watch", 30, written="many")

    async def go_on(job):
        waiting = asyncio.ensure_future(anext(events))
        assert await job.astep()
        assert (await waiting)["global_step"] == 4
        assert await job.astep(100)
        assert (await job.asnapshot())["global_step"] == 0  # The second fit is held as it begins.
        await job.aresume()
        return [each async for each in job.events()], await job

    everything, outcome = asyncio.run(go_on(jobs.attach(job.id)))
    assert (outcome, job.status, job.exception, job.pause(), job.snapshot()) == (*["finished"] * 2, None, False, None)
    assert steps_in(everything) == steps_made()
    assert [step for step, _ in steps_made()] == [*range(1, 13)] * 2
    assert [each["run"] for each in everything if each["name"] == "run.completed"] == [0, 1]
    assert [each["index"] for each in everything] == list(range(len(everything)))
    assert list(job.events(after=9)) == everything[10:]
    assert_nothing_is_left()


@pytest.mark.parametrize("count", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_jobs_are_killed_and_reattached_with_no_event_missed_and_nothing_left(count):
    descriptors = os.listdir("/proc/self/fd")
    for number in range(count):
        os.mkdir(folder := str(number))
        # The host that launches it has ended before the job has a trainer.
        host = (
            f"import sys; from stepwell import jobs; job = jobs.launch([{str(SCRIPT)!r}, 'stepwell'], paused=True)\n"
            "assert 'torch' not in sys.modules; print(job.id)"
        )
        id = subprocess.run([sys.executable, "-c", host], cwd=folder, capture_output=True, check=True, text=True).stdout
        job = jobs.attach(id.strip())
        assert job.step(timeout=LONG)
        first = next(job.events(BATCH))
        assert job.step(1 + number % 10, timeout=LONG)
        job.kill() if number % 2 else os.kill(job.pid, signal.SIGKILL)
        job = jobs.attach(job.id)
        assert steps_in([first, *job.events(after=first["index"])]) == steps_made(folder)
        assert len(steps_made(folder)) == 2 + number % 10
        with pytest.raises(jobs.JobFailed, match="was killed"):
            job.wait(LONG)
        assert (job.status, job.outcome) == ("failed", "killed")
    assert_nothing_is_left()
    assert os.listdir("/proc/self/fd") == descriptors


@pytest.mark.slow
def test_a_job_is_restarted_after_a_segfault_and_its_events_go_on():
    job = jobs.launch([SCRIPT, "stepwell"], restarts=1, env={"CRASH": "7", "STEPWELL_SAVE_EVERY": "0"})
    first, events = job.pid, list(job.events())
    assert (job.wait(), job.pid != first) == ("finished", True)
    assert steps_in(events) == steps_made()
    assert [each["name"] for each in events].count("resumed") == 1
    assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("package", ["stepwell", "lightning.pytorch"])
def test_a_stopped_job_goes_on_when_it_is_launched_again_and_reports_its_exception(package):
    job = jobs.launch([SCRIPT, package], restarts=2)
    job.step(5, timeout=LONG)
    job.stop()
    assert job.wait(LONG) == "stopped"
    again = jobs.launch([SCRIPT, package], env={"RAISE": "8"})
    events = list(again.events())
    assert [step for step, _ in steps_in(events)] == [6, 7, 8]
    assert (events[-1]["name"], events[-1]["exception"]) == ("run.failed", "ValueError: a bad batch")
    assert "in training_step" in str(again.exception)
    assert [step for step, _ in steps_in(job.events())] == [1, 2, 3, 4, 5]


def test_an_exception_outside_any_trainer_is_the_jobs():
    job = plain("import missing_module")
    with pytest.raises(jobs.JobFailed, match=r"(?s)ModuleNotFoundError.*plain\.py"):
        job.wait(LONG)
    assert (job.outcome, list(job.events())) == ("failed", [])
    job.remove()
    assert jobs.find_jobs() == []
    with pytest.raises(sw.MisconfigurationException, match="was removed"):
        job.wait(LONG)


def test_a_wait_times_out_and_a_stop_also_ends_what_the_script_started():
    job = plain("import subprocess, time; subprocess.Popen(['sleep', '600']); print('up'); time.sleep(600)", restarts=2)
    while "up" not in Path(job.output_path).read_text():
        time.sleep(0.02)
    with pytest.raises(TimeoutError, match="wasn't in a run"):
        job.pause(timeout=0.05)
    with pytest.raises(sw.MisconfigurationException, match="hasn't ended"):
        job.remove()
    job.stop()
    assert job.wait(LONG) == "stopped"
    assert_nothing_is_left()


def test_no_shell_reads_the_arguments():
    Path("echo.py").write_text("import sys; print(sys.argv[1:])")
    words = ["$(touch made)", "; touch made", "*", "--restarts", "a b"]
    job = jobs.launch(["echo.py", *words])
    assert job.wait(LONG) == "finished"
    assert Path(job.output_path).read_text() == f"{words}\n"
    assert not os.path.exists("made")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train.py --lr 1", "no shell will split it"),
        ([], "isn't a list"),
        ([SCRIPT, 0.1], "0.1 isn't text"),
        (["missing.py"], "There is no file"),
        (["--watchdog", "-1", SCRIPT], "no time to wait"),
    ],
)
def test_a_bad_command_is_refused_and_leaves_no_job(arguments, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        jobs.launch(arguments)
    assert list(Path("state").glob("jobs/*")) == []


def test_a_job_of_format_1_is_read_but_not_from_an_open_folder_or_by_a_path():
    shutil.copytree(Path(__file__).with_name("format_1"), "state/jobs")
    os.chmod("state/jobs", 0o700)
    (job,) = jobs.find_jobs()
    shutil.copy(f"state/jobs/{job.id}/run.history", ".")
    assert "ValueError: a bad batch" in str(jobs.attach(job.id).exception)
    assert [each["global_step"] for each in job.events([BATCH, "run.failed"])] == [1, 2, 2]
    with pytest.raises(sw.MisconfigurationException, match="matches no event"):
        job.events("backward.*")
    with pytest.raises(sw.MisconfigurationException, match="There is no job"):
        jobs.attach(f"../jobs/{job.id}")
    os.chmod("state/jobs", 0o755)
    with pytest.raises(sw.MisconfigurationException, match="has mode 755"):
        jobs.attach(job.id)
    os.chmod("state/jobs", 0o700)
