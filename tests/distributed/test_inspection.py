"""The `stepwell` command on real ranks."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.cli.main import main
from stepwell.distributed.ddp.strategy import DDP
from stepwell.journal import Journal, read_journal
from stepwell.remote import RemoteError, ask
from tests.distributed.ranks import Ranks
from tests.distributed.steered import joined, train
from tests.inspector.live import until
from tests.models import Regressor, quiet_trainer


@pytest.fixture
def cli(capsys):
    def call(*words, status=0, timeout=20):
        capsys.readouterr()
        assert main([*map(str, words), "--timeout", str(timeout)]) == status
        said = "".join(capsys.readouterr())
        return json.loads(said) if "--json" in words else said

    return call


def of_each(cli, key):
    return [rank[key] for rank in cli("inspect", "--json")["ranks"]]


def pause(cli, *pid):
    cli("pause", *pid)
    until(lambda: all(of_each(cli, "paused")))
    (step,) = set(of_each(cli, "global_step"))
    return step


def stalled_at(root):
    return [json.loads(each.read_text())["global_step"] for each in root.glob("stalls/*/rank-*.json")]


def test_a_job_at_the_terminal(cli, tmp_path):
    with Ranks(train, 2, {"watchdog": 1.5}) as ranks:
        job, (first, second) = joined(2), (each.pid for each in ranks.processes)
        until(lambda: min(of_each(cli, "global_step")) > 2)
        assert re.search(rf"\n{job.id} +0 of 2 +{first} .*\n +1 of 2 +{second} ", cli("ps"))
        assert all(cli("inspect", "--json")["differs"]["ranks"] == [] for _ in range(10))

        step = pause(cli, second)
        assert f"paused at step {step + 3}." in cli("step", first, "-n", 3)
        cli("set", second, "lr", "0.25")
        assert of_each(cli, "learning_rates") == [[0.25], [0.25]]
        cli("save", second, "now.ckpt")
        assert sw.load_checkpoint("now.ckpt")["global_step"] == step + 3
        assert "ckpt" in cli("save", second, "now.ckpt/below.ckpt", status=1)
        until(lambda: f"All are paused at step {step + 3}." in cli("inspect", job.id))

        os.kill(second, signal.SIGSTOP)
        said = until(lambda: (said := cli("inspect", timeout=0.7)).startswith("Rank 1 doesn't answer.") and said)
        assert f"kill -CONT {second}" in said
        os.kill(second, signal.SIGCONT)

        Path("hang").touch()
        cli("resume")
        until(lambda: cli("inspect", "--json")["differs"]["ranks"] == [1])
        command = [sys.executable, "-X", "importtime", "-m", "stepwell", "inspect", "--timeout", "9"]
        live = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "torch" not in {line.rpartition("|")[2].strip() for line in live.stderr.splitlines()}
        stalled = f"Rank 1 is elsewhere while rank 0 waits for it.\n\nJob {job.id}: ranks 0, 1 of 2"
        until(lambda: stalled_at(tmp_path) == [step + 3] * 2)
        for said in (live.stdout, cli("inspect", tmp_path)):
            assert said.startswith(stalled)
            assert re.search(r"\n   0 .* backward started .*\n>  1 .* forward started .* in wait_for_the_disk\n", said)
        assert "stepwell-inspector" in cli("inspect", tmp_path / "stalls", "--full", "--rank", 0)

        Path("hang").unlink()
        cli("set", second, "lr", "0.125")
        cli("stop", second)
        (steps, weights, rate), other = ranks.results()
    assert (steps, rate) == (other[0], other[2]) and rate == 0.125 and torch.equal(weights, other[1])
    assert [read_journal(f"train.rank{rank}.journal").runs[0].pid for rank in (0, 1)] == [first, second]
    assert os.listdir(os.environ["STEPWELL_RUNTIME_DIR"]) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "killed"])
def test_a_pause_ends_with_a_rank(cli, number):
    with Ranks(train, 2, {}) as ranks:
        joined(2)
        until(lambda: min(of_each(cli, "global_step")) > 0)
        step = pause(cli)
        os.kill(ranks.processes[1].pid, number)
        first, second = ranks.results(30)
    if number == signal.SIGKILL:
        assert first.kind == "DeadlockDetectedException" and "Rank 1 is gone" in first.message
    else:
        assert first[:2] == second[:2] == ("SystemExit", "143")
        assert sw.load_checkpoint(".pl_auto_save.ckpt")["global_step"] == step
    assert "No live runs" in cli("ps")


def train_impatiently():
    return train({"strategy": DDP(timeout=timedelta(seconds=8)), "watchdog": 3})


@pytest.mark.slow
def test_a_pause_outlasts_the_watchdog_and_the_timeout_of_collectives(cli, tmp_path):
    with Ranks(train_impatiently, 3) as ranks:
        joined(3)
        until(lambda: min(of_each(cli, "global_step")) > 0)
        step = pause(cli, ranks.processes[2].pid)
        time.sleep(12)
        cli("step")
        cli("stop")
        assert [each[0] for each in ranks.results()] == [step + 1] * 3
    # A busy machine may well take that long to set up.
    assert set(stalled_at(tmp_path)) <= {0}


def start_workers():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    flags = {"max_epochs": -1, "strategy": "ddp_fork", "devices": 2, "plugins": [Journal("train.journal")]}
    trainer = quiet_trainer(**flags)
    with pytest.raises(sw.MisconfigurationException, match="only waits"):
        trainer.start(Regressor(), paused=True)
    run = trainer.start(Regressor())
    for command in (run.pause, run.step, run.resume, lambda: run.call(print), lambda: run.break_at("*")):
        with pytest.raises(sw.MisconfigurationException, match="only waits"):
            command()
    until(Path("stop").exists)
    run.stop()
    run.wait(30)
    return run.status, trainer.global_step


def test_the_caller_of_spawned_workers_stands_for_them(cli):
    with Ranks(start_workers, 1) as ranks:
        job, caller = joined(2), ranks.processes[0].pid
        assert [each["pid"] for each in cli("ps", "--json")] == [run.pid for run in job.ranks.values()]
        with pytest.raises(RemoteError, match="only waits"):
            ask(job.caller, "pause", 20)
        step = pause(cli, caller)
        Path("stop").touch()
        assert ranks.results() == [("stopped", step)]
    assert sorted(map(str, Path().glob("*.journal"))) == ["train.rank0.journal", "train.rank1.journal"]
