"""Real signals, in this process and in others."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell import storage
from stepwell.checkpoints.claims import Claims
from stepwell.checkpoints.format import files
from stepwell.recovery import Signals, deadline
from tests.models import Regressor, boom, quiet_trainer
from tests.recovery.runs import Setup, differences

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _usual_handlers():
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """The variables of a Slurm job, and an `scontrol` that notes its arguments."""
    program = tmp_path / "scontrol"
    program.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    return program


def child(*arguments):
    command, environment = [sys.executable, "-m", "tests.recovery.child", *arguments], {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env={**os.environ, **environment}, start_new_session=True, capture_output=True)


def signalled(*numbers, at="backward.started", step=2, then=lambda: None, **flags):
    trainer = quiet_trainer(**flags)

    def send(event):
        for number in numbers:
            signal.raise_signal(number)
        then()

    trainer.on(at, send, when=lambda _: trainer.global_step == step, once=True)
    return trainer


def refuse_thread(thread):
    raise RuntimeError("can't start new thread")


def saved_step():
    return sw.load_checkpoint(".pl_auto_save.ckpt")["global_step"]


@pytest.mark.parametrize(("name", "data", "code"), [("SIGINT", "workers", -signal.SIGINT), ("SIGTERM", "stream", 143)])
def test_a_signalled_process_saves_and_exits_and_a_new_one_ends_on_the_same_bits(name, data, code):
    first = child(name, data)
    assert first.returncode == code, first.stderr.decode()
    assert not Path("outcome.pt").exists()
    second = child("none", data)
    assert second.returncode == 0, second.stderr.decode()
    expected = Setup(data=data, flags={"accumulate_grad_batches": 2}).unbroken()[0]
    assert differences(expected, torch.load("outcome.pt")) == []


def test_ctrl_c_finishes_the_batch_saves_and_raises():
    heard = []

    class Listener(sw.Callback):
        def on_keyboard_interrupt(self, trainer, module):
            heard.append(sys.exc_info()[0])

        def on_exception(self, trainer, module, exception):
            heard.append(type(exception))

        def on_train_epoch_end(self, trainer, module):
            heard.append("end")

    trainer = signalled(signal.SIGINT, callbacks=Listener())
    with pytest.raises(KeyboardInterrupt) as raised:
        trainer.fit(Regressor())
    assert (saved_step(), trainer.interrupted, heard) == (3, True, [KeyboardInterrupt] * 2)
    assert "_send_to_all" not in [entry.name for entry in raised.traceback]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_interrupts_at_once():
    with pytest.raises(KeyboardInterrupt):
        signalled(signal.SIGINT, signal.SIGINT).fit(Regressor())
    assert saved_step() == 2


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_step_that_outlasts_the_grace_period_is_interrupted(number, raised):
    threads = threading.active_count()
    trainer = signalled(number, then=lambda: time.sleep(1000), plugins=Signals(grace_period=0.05))
    with pytest.raises(raised):
        trainer.fit(Regressor())
    assert (saved_step(), threading.active_count()) == (2, threads)


def test_the_grace_period_runs_out_without_a_thread_and_the_hosts_alarm_is_put_back(monkeypatch):
    handler, timer = signal.signal(signal.SIGALRM, boom), signal.setitimer(signal.ITIMER_REAL, 100)
    trainer = signalled(signal.SIGTERM, then=lambda: time.sleep(1000), plugins=Signals(grace_period=0.05))
    monkeypatch.setattr(threading.Thread, "start", refuse_thread)
    try:
        with pytest.raises(SystemExit, match="143"):
            trainer.fit(Regressor())
    finally:
        left, hosts = signal.setitimer(signal.ITIMER_REAL, *timer)[0], signal.signal(signal.SIGALRM, handler)
    assert (saved_step(), hosts, 0 < left < 100) == (2, boom, True)


def test_the_grace_period_waits_for_an_update_to_end(monkeypatch):
    monkeypatch.setattr(deadline, "_EXTENSION", 10_000)

    class Slow(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.register_step_post_hook(lambda *_: (signal.raise_signal(signal.SIGTERM), time.sleep(0.2)))
            return optimizer

    trainer = quiet_trainer(plugins=Signals(grace_period=0.01))
    trainer.on("train_batch.completed", lambda _: time.sleep(1000))
    with pytest.raises(SystemExit):
        trainer.fit(Slow())
    assert saved_step() == 1


def test_a_trainers_grace_period_ends_well_before_the_usual_sigkill():
    assert (quiet_trainer().find_plugin(Signals).grace_period, Signals().grace_period) == (20, 30)


def test_a_repeated_sigterm_does_not_cut_the_batch_short():
    with pytest.raises(SystemExit) as caught:
        signalled(signal.SIGTERM, signal.SIGTERM).fit(Regressor())
    assert (caught.value.code, saved_step()) == (143, 3)


def test_sigterm_goes_to_the_hosts_handler_after_the_save(caplog):
    seen = []

    def host(number, frame):
        seen.append((number, saved_step()))

    signal.signal(signal.SIGTERM, host)
    signalled(signal.SIGTERM).fit(Regressor())
    assert (seen, signal.getsignal(signal.SIGTERM)) == ([(signal.SIGTERM, 3)], host)
    assert "SIGTERM has ended this run unfinished, at step 3" in caplog.text


def test_under_submitit_sigterm_saves_and_exits():
    environment = pytest.importorskip("submitit.core.job_environment")
    signal.signal(signal.SIGTERM, environment.SignalHandler(None, None, None).bypass)
    with pytest.raises(SystemExit) as caught:
        signalled(signal.SIGTERM).fit(Regressor())
    assert (caught.value.code, saved_step()) == (143, 3)


@pytest.mark.parametrize("at", ["train.processed", "teardown.processed", "run.processed"])
def test_a_ctrl_c_after_the_last_batch_still_ends_the_script(at):
    with pytest.raises(KeyboardInterrupt):
        signalled(signal.SIGINT, at=at, step=8).fit(Regressor())


def test_a_ctrl_c_ends_an_evaluation_too():
    with pytest.raises(KeyboardInterrupt):
        signalled(signal.SIGINT, at="test_batch.started", step=0).test(Regressor())


def test_no_handler_is_installed_off_the_main_thread():
    trainer, seen = quiet_trainer(), []
    trainer.on("train.started", lambda _: seen.append(signal.getsignal(signal.SIGINT)))
    thread = threading.Thread(target=trainer.fit, args=(Regressor(),))
    thread.start()
    thread.join()
    assert (seen, trainer.state.finished) == ([signal.default_int_handler], True)


def test_under_slurm_sigusr1_saves_a_cluster_checkpoint_for_that_job_alone_and_requeues(slurm, monkeypatch):
    with pytest.raises(SystemExit) as caught:
        signalled(signal.SIGUSR1, auto_save=False).fit(Regressor())
    assert (caught.value.code, Path("asked").read_text()) == (0, "requeue 77\n")
    for job, path in (("78", None), ("77", str(Path("hpc_ckpt_1.ckpt").resolve()))):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        trainer = quiet_trainer()
        trainer.fit(Regressor())
        assert (trainer.ckpt_path, trainer.global_step) == (path, 8)


def test_a_requeue_that_fails_is_an_error_that_keeps_the_checkpoint(slurm):
    slurm.write_text("#!/bin/sh\necho 'Requested operation is presently disabled' >&2; exit 1\n")
    with pytest.raises(RuntimeError, match="Job 77 could not be requeued: Requested operation"):
        signalled(signal.SIGUSR1).fit(Regressor())
    assert sw.load_checkpoint("hpc_ckpt_1.ckpt")["global_step"] == 3


@pytest.mark.parametrize("root", [".", "memory://array"])
@pytest.mark.parametrize(("number", "name"), [(signal.SIGUSR1, "hpc_ckpt_"), (signal.SIGTERM, ".pl_auto_save")])
def test_jobs_that_save_at_the_same_moment_keep_a_file_each(slurm, monkeypatch, tmp_path, root, number, name):
    root, write = f"{root}/{tmp_path.name}", files.write

    def run(job, step):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with pytest.raises(SystemExit):
            signalled(number, step=step, default_root_dir=root, auto_save=number == signal.SIGTERM).fit(Regressor())

    def let_another_job_come_first(*args, **kwargs):
        monkeypatch.setattr(files, "write", write)
        run("78", 4)
        return write(*args, **kwargs)

    monkeypatch.setattr(files, "write", let_another_job_come_first)
    run("77", 2)
    found = {storage.split(path)[1]: path for path in storage.files_in(storage.normalize(root))}
    assert sorted(sw.load_checkpoint(found[each])["global_step"] for each in found if each.startswith(name)) == [3, 5]
    assert not [each for each in found if each.startswith(".claim")]


@pytest.mark.parametrize(
    ("job", "age", "grants"), [("77", 0, [True, True]), ("78", 0, [False, False]), ("78", 4000, [False, True])]
)
def test_the_claim_of_a_killed_job_passes_to_its_requeue_or_expires(monkeypatch, job, age, grants):
    path, now = os.path.abspath("hpc_ckpt_1.ckpt"), time.time()
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    assert Claims().take(path)
    monkeypatch.setenv("SLURM_JOB_ID", job)
    monkeypatch.setattr(time, "time", lambda: now + age)
    assert [Claims().take(path) for _ in grants] == grants


@pytest.mark.parametrize(("task", "seed", "continues"), [("0", 1, True), ("1", 0, True), ("1", 1, False)])
def test_another_task_of_an_array_with_another_seed_is_another_experiment(monkeypatch, task, seed, continues):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    torch.manual_seed(0)
    with pytest.raises(SystemExit):
        signalled(signal.SIGTERM).fit(Regressor())
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
    torch.manual_seed(seed)
    trainer = quiet_trainer()
    trainer.fit(Regressor(), ckpt_path="auto")
    assert (trainer.ckpt_path is not None) == continues
