"""What a trainer makes of a launcher's variables, without starting any process."""

import os
import socket
import sys
from datetime import timedelta

import pytest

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
        return quiet_trainer(accelerator="cpu", **flags)

    return build


def place(trainer):
    return trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.num_devices, trainer.num_nodes


@pytest.mark.parametrize("variables", [TORCHRUN, SRUN, {**SRUN, "SLURM_PROCID": 0, **TORCHRUN}])
@pytest.mark.parametrize("flags", [{"strategy": "ddp"}, {"strategy": "fsdp"}, {"devices": 3}, {"num_nodes": 2}])
def test_flags_that_are_left_out_come_from_the_launcher(under, variables, flags):
    assert place(under(variables, **flags)) == (5, 2, 1, 3, 2)
    assert sw.rank_zero_only(lambda: "ran")() is None


def test_a_trainer_that_asks_for_one_process_stays_alone(under):
    assert place(under(TORCHRUN)) == place(under(SRUN, devices=1)) == (0, 0, 0, 1, 1)


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        (TORCHRUN, {"devices": 2}, r"torchrun has started 6 process\(es\), 3 on this machine.*devices=2"),
        (TORCHRUN, {"strategy": "ddp", "num_nodes": 1}, "num_nodes=1"),
        (TORCHRUN, {"strategy": "ddp_spawn", "devices": 3}, "would have each start more"),
        ({**TORCHRUN, "RANK": 6}, {"devices": 3}, "RANK is 6, and WORLD_SIZE is 6"),
        ({**TORCHRUN, "MASTER_ADDR": ""}, {"devices": 3}, "without MASTER_ADDR"),
        ({**TORCHRUN, "MASTER_PORT": "any"}, {"devices": 3}, "MASTER_PORT is 'any'"),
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
        {**SRUN, **BATCH_SCRIPT, "SLURM_PTY_PORT": 1},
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
