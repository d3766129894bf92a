"""What a trainer makes of a launcher's variables, without starting any process."""

import os
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch

import stepwell as sw
from stepwell.distributed import DDP
from stepwell.distributed.launching import slurm
from tests.models import Regressor, quiet_trainer

TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "job",
    "RANK": 5,
    "LOCAL_RANK": 2,
    "GROUP_RANK": 1,
    "WORLD_SIZE": 6,
    "LOCAL_WORLD_SIZE": 3,
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": 1,
}
PODS = {"RANK": 2, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
BATCH_SCRIPT = {"SLURM_JOB_ID": 77, "SLURM_NTASKS": 6, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
SRUN = {
    **BATCH_SCRIPT,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 6,
    "SLURM_STEP_TASKS_PER_NODE": "3(x2)",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_PROCID": 5,
    "SLURM_LOCALID": 2,
    "SLURM_NODEID": 1,
}


@pytest.fixture
def under(monkeypatch):
    def build(variables, **flags):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return quiet_trainer(**{"accelerator": "cpu", **flags})

    return build


def place(trainer):
    return trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.num_devices, trainer.num_nodes


@pytest.mark.parametrize("variables", [TORCHRUN, SRUN, {**SRUN, "SLURM_PROCID": 0, **TORCHRUN}])
@pytest.mark.parametrize("flags", [{"strategy": "ddp"}, {"strategy": "fsdp"}, {"devices": 3}, {"num_nodes": 2}])
def test_flags_that_are_left_out_come_from_the_launcher(under, variables, flags):
    assert place(under(variables, **flags)) == (5, 2, 1, 3, 2)
    assert sw.rank_zero_only(lambda: "ran")() is None


def test_a_trainer_that_asks_for_one_process_stays_alone(under, caplog):
    assert place(under(TORCHRUN)) == place(under(SRUN, devices=1)) == (0, 0, 0, 1, 1)
    assert caplog.text.count("was started as one of 6, and this trainer runs alone on the CPU") == 1


@pytest.mark.parametrize(
    ("variables", "gpus", "flags", "expected"),
    [
        (SRUN, 1, {}, (5, 2, 1, 3, 2, 0)),
        ({**SRUN, "RANK": 5, "WORLD_SIZE": 6}, 3, {}, (5, 2, 1, 3, 2, 2)),
        ({**TORCHRUN, "LOCAL_RANK": 0, "GROUP_RANK": 5, "LOCAL_WORLD_SIZE": 1}, 1, {}, (5, 0, 5, 1, 6, 0)),
        (PODS, 1, {}, (2, 0, 2, 1, 3, 0)),
        (PODS, 8, {}, (16, 0, 2, 8, 3, 0)),
        ({**PODS, "PET_NPROC_PER_NODE": "auto"}, 8, {"devices": [6, 7], "num_nodes": 3}, (4, 0, 2, 2, 3, 6)),
        ({**PODS, "WORLD_SIZE": 12, "PET_NPROC_PER_NODE": 4}, 8, {}, (8, 0, 2, 4, 3, 0)),
        (SRUN, 1, {"devices": 1}, (0, 0, 0, 1, 1, 0)),
        (SRUN, 1, {"strategy": "single"}, (0, 0, 0, 1, 1, 0)),
        (PODS, 2, {"accelerator": "cuda:1"}, (0, 0, 0, 1, 1, 1)),
    ],
)
def test_a_trainer_with_gpus_follows_its_launcher_unless_it_asks_for_one(
    under, monkeypatch, variables, gpus, flags, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    trainer = under(variables, **{"accelerator": "auto", **flags})
    assert (*place(trainer), trainer.strategy.root_device.index) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("terminal", "is_the_script", "tasks"), [(True, False, 1), (True, True, 6), (False, False, 6), (False, True, 6)]
)
def test_only_a_shell_at_a_terminal_is_taken_for_one_task(under, monkeypatch, terminal, is_the_script, tasks):
    ours, theirs = os.openpty()
    # The first terminal that the leader of a session opens becomes its own.
    script = f"exec <{os.ttyname(theirs) if terminal else os.devnull}; echo; exec sleep 60"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as task:
        try:
            task.stdout.readline()
            if is_the_script:
                monkeypatch.setattr(os, "getpgrp", lambda: task.pid)
            variables = {**SRUN, **BATCH_SCRIPT, "SLURM_PTY_PORT": 1, "SLURM_TASK_PID": task.pid}
            assert under(variables, strategy="ddp").world_size == tasks
        finally:
            task.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.slow
def test_pods_start_their_own_ranks_and_train_as_one_job(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {**PODS, "WORLD_SIZE": 4, "PET_NPROC_PER_NODE": 2, "MASTER_PORT": free.getsockname()[1]}
    environment = {**os.environ, **{name: str(value) for name, value in job.items()}}
    command = [sys.executable, os.path.join(os.path.dirname(__file__), "job.py"), str(tmp_path)]
    pods = [subprocess.Popen(command, env={**environment, "RANK": pod}) for pod in "01"]
    try:
        assert [pod.wait(180) for pod in pods] == [0, 0]
    finally:
        for pod in pods:
            pod.kill()
    assert len({(tmp_path / f"bits.{rank}").read_text() for rank in range(4)}) == 1


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        (TORCHRUN, {"devices": 2}, r"torchrun has started 6 process\(es\), 3 on this machine.*devices=2"),
        (TORCHRUN, {"strategy": "ddp", "num_nodes": 1}, "num_nodes=1"),
        (TORCHRUN, {"strategy": "ddp_spawn", "devices": 3}, "would have each start more"),
        ({**TORCHRUN, "RANK": 6}, {"devices": 3}, "RANK is 6, and WORLD_SIZE is 6"),
        ({**TORCHRUN, "MASTER_ADDR": ""}, {"devices": 3}, "without MASTER_ADDR"),
        ({**TORCHRUN, "MASTER_PORT": "any"}, {"devices": 3}, "MASTER_PORT is 'any'"),
        (PODS, {"devices": 2, "num_nodes": 1}, "once on each of 3 machines.*num_nodes=1"),
        (SRUN, {"devices": 3, "num_nodes": 4}, "srun has started 6"),
        ({**SRUN, "SLURM_STEP_TASKS_PER_NODE": "4,2"}, {"strategy": "ddp"}, "unevenly"),
        ({"NODE_RANK": 2, "MASTER_ADDR": "127.0.0.1"}, {"num_nodes": 2}, "NODE_RANK is 2, and num_nodes is 2"),
    ],
)
def test_flags_and_variables_that_contradict_are_refused(under, variables, flags, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        under(variables, **flags)


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        {**SRUN, **BATCH_SCRIPT, "SLURM_STEP_ID": 4294967290},
        {**SRUN, **BATCH_SCRIPT, "SLURM_STEP_NUM_TASKS": 1},
    ],
)
def test_in_slurm_without_tasks_the_trainer_starts_the_ranks(under, variables):
    assert under(variables, devices=2).strategy.placement.starts == 2


def test_the_tasks_of_a_step_meet_on_its_first_node(under):
    steps = [{}, {"SLURM_STEP_ID": 1}, {"SLURM_JOB_ID": 78}]
    placements = [under({**SRUN, **step}, strategy="ddp").strategy.placement for step in steps]
    assert {each.address for each in placements} == {"gpu07"}
    assert len({each.port for each in placements}) == 3


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n[009,011-12],m", "n009"), ("r[1-2]-g[03,05].x,login", "r1-g03.x")],
)
def test_node_lists(nodes, first):
    assert slurm.first_host(nodes) == first


def test_a_later_machine_knows_its_rank_before_the_run(under):
    trainer = under({"NODE_RANK": 1, "MASTER_ADDR": "127.0.0.1"}, devices=2, num_nodes=2)
    assert place(trainer) == (2, 0, 1, 2, 2)
    assert sw.rank_zero_only(lambda: "ran")() is None


@pytest.mark.parametrize(
    ("flags", "prompt", "message"),
    [
        ({"num_nodes": 2}, False, "nothing says which one this is"),
        ({"num_nodes": 2, "strategy": "ddp_fork"}, False, "nothing says which one this is"),
        ({"devices": 2}, False, "this is pytest"),
        ({"devices": 2, "strategy": "ddp"}, True, "interactive session.*ddp_notebook"),
        ({"devices": 2, "strategy": "ddp_spawn"}, True, "interactive session.*ddp_notebook"),
    ],
)
def test_a_run_that_cannot_be_launched_is_refused_before_it_begins(under, monkeypatch, flags, prompt, message):
    if prompt:
        monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    module = Regressor()
    module.prepare_data = lambda: pytest.fail("the run began")
    with pytest.raises(sw.MisconfigurationException, match=message):
        under({}, **flags).fit(module)
    assert os.listdir() == []


def test_at_a_prompt_several_devices_are_forked(under, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert under({}, devices=2).strategy.start_method == "fork"


def test_a_taken_port_and_a_store_that_never_opens_are_named(under):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        with pytest.raises(sw.MisconfigurationException, match=f"can't listen on port {port}"):
            under({**where, "NODE_RANK": 0}, num_nodes=2).fit(Regressor())
        trainer = under({**where, "NODE_RANK": 1}, num_nodes=2, strategy=DDP(timeout=timedelta(seconds=0.1)))
        with pytest.raises(sw.DeadlockDetectedException, match=rf"for the store at 127.0.0.1:{port}, and gives up"):
            trainer.fit(Regressor())
