import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import stepwell as sw
from stepwell.cli.main import main
from stepwell.remote import live_runs
from tests.healing.faulty import Faulty, data
from tests.inspector.live import Stuck, paused, stuck, trainer_for, until
from tests.models import Boom, Regressor

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cli(capsys):
    def call(*words, status=0, timeout=9):
        capsys.readouterr()
        assert main([*map(str, words), "--timeout", str(timeout)]) == status
        return "".join(capsys.readouterr())

    return call


def sockets_of(pid):
    return {target for each in Path(f"/proc/{pid}/fd").iterdir() if "socket:" in (target := os.readlink(each))}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_another_process_that_hangs_is_stopped_keeps_the_gil_and_is_killed(cli):
    command = [sys.executable, str(Path(__file__).with_name("hung.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, **pipes) as child:
        try:
            worker = int(child.stdout.readline())
            inspect = [sys.executable, "-X", "importtime", "-m", "stepwell", "inspect", "--timeout", "9"]
            done = subprocess.run(inspect, capture_output=True, text=True, check=True)
            path = "run started › train started › train_epoch 1 started › train_batch 2 started › backward started"
            assert re.match(rf"{path} \([\d.]+ m?s\)\n", done.stdout)
            assert "in wait_for_peer\n      sys.stdin.readline()" in done.stdout
            imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
            assert "msgpack" in imported and not imported & {"torch", "numpy", "aiohttp", "rich"}
            assert re.search(rf"\n{child.pid} .* hung.py +Hung +running +1 +6 .* backward started", cli("ps"))
            assert sockets_of(child.pid) and not sockets_of(child.pid) & sockets_of(worker)

            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            assert f"kill -CONT {child.pid}" in cli("stop", child.pid, status=3, timeout=0.1)
            assert "no answer" in cli("ps", timeout=0.1)
            child.send_signal(signal.SIGCONT)
            assert json.loads(cli("inspect", "--json"))["changes"] == []

            print(file=child.stdin, flush=True)
            until(lambda: main(["inspect", "--timeout", "0.3"]) == 3)
            assert "GIL" in cli("inspect", status=3, timeout=0.1)

            child.kill()
            child.wait()
            assert "No live runs" in cli("ps")
            assert os.listdir(os.environ["STEPWELL_RUNTIME_DIR"]) == []
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def test_a_session_at_the_terminal(cli, tmp_path):
    with paused() as (handle, _):
        assert "Paused at step 0." in cli("pause")
        assert "paused at step 3." in cli("step", "-n", 3)
        assert "Set lr: SGD 0.0001." in cli("set", "lr", "1e-4")
        assert "Set lr: SGD 0.01." in cli("set", os.getpid(), "lr", "0.01")
        assert "isn't a learning rate" in cli("set", "lr", "nan", status=1)
        assert f"Saved {tmp_path}/a.ckpt" in cli("save", "a.ckpt")
        assert sw.load_checkpoint("a.ckpt")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.01
        assert "--force" in cli("save", os.getpid(), "a.ckpt", status=1)
        assert "is a folder" in cli("save", ".", status=1)
        cli("save", "a.ckpt", "--force")
        assert "set lr 0.0001 (at step 3)" in cli("inspect")
        assert cli("stop") == "Stopped at step 3.\n"
        handle.wait(20)
    assert "No live runs" in cli("inspect", status=1)


def test_a_healed_fault_has_its_line(cli):
    trainer = trainer_for(heal=True, limit_val_batches=0)
    with (
        pytest.warns(UserWarning, match="non_finite"),
        paused(Faulty({(0, 1): "nan"}), trainer, train_dataloaders=data()),
    ):
        assert "Incidents" not in cli("inspect")
        cli("step", "-n", 20)
        assert re.search(r"Incidents\n +Epoch 0, batch 1, step 1: The loss was nan.*: skipped\)\n", cli("inspect"))


def test_a_stop_that_saves_nothing_says_so(cli):
    with paused(trainer=trainer_for(enable_checkpointing=False)):
        assert "saves nothing" in cli("stop")


def test_a_pause_of_a_stuck_run_is_not_called_done(cli):
    with stuck():
        said = cli("pause", status=4, timeout=0.7)
        assert "Asked to pause, not yet held." in said
        assert "fit of Stuck, pausing" in cli("inspect")


def test_two_runs_in_one_process_are_told_apart(cli):
    with paused() as (first, one), paused() as (second, two):
        assert {each["id"] for each in json.loads(cli("ps", "--json"))} == {one.id, two.id}
        for words in (["step"], ["step", os.getpid()], ["step", "nobody"]):
            said = cli(*words, status=1)
            assert one.id in said and two.id in said
        cli("step", two.id)
        assert (first.trainer.global_step, second.trainer.global_step) == (0, 1)


def test_names_stay_text_and_json_stays_json(cli):
    name = "\x1b]0;title\x07[red]\nx"

    class Odd(Stuck):
        def on_train_batch_start(self, batch, batch_idx):
            self.log_dict({name: math.nan, "huge": -math.inf})

    with stuck(Odd()):
        assert "\\x1b]0;title\\x07[red]\\nx  nan" in cli("inspect", "--full")
        metrics = json.loads(cli("inspect", "--json"), parse_constant=pytest.fail)["metrics"]
    assert (metrics[name], metrics["huge"]) == ("NaN", "-Infinity")


def test_an_exception_stays_text(cli):
    trainer, said = trainer_for(), []

    def fail(event):
        raise Boom("\x1b[2Jgone")

    trainer.on("forward.started", fail)
    trainer.on("teardown.started", lambda _: said.append(cli("inspect")))
    with pytest.raises(Boom):
        trainer.fit(Regressor())
    assert "Boom: \\x1b[2Jgone" in said[0] and "\x1b" not in said[0]
    assert re.search(r"forward +failed", said[0])


def test_watching_prints_snapshots_until_the_run_ends(capsys):
    statuses, said = [], []
    words = ["inspect", "--watch", "--json", "--interval", "0.02", "--timeout", "9"]
    with paused():
        watcher = threading.Thread(target=lambda: statuses.append(main(words)))
        watcher.start()
        until(lambda: said.append(capsys.readouterr().out) or "".join(said).count("\n") >= 2)
    watcher.join(20)
    assert statuses == [0] and live_runs() == []
    assert json.loads("".join(said).splitlines()[1])["paused"]
    assert "has ended" in capsys.readouterr().err
