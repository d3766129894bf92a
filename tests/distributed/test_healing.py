"""Jobs that lose a worker or a link, and end with the bits of one that lost nothing."""

import ctypes
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.distributed import job
from tests.distributed.ranks import results_of, run_ranks

_CLONE_NEWNET = 0x40000000
#: From the range for tests of networks. They exist only inside the test's own namespaces.
ADDRESSES = ("198.18.0.1", "198.18.0.2")


def train(folder, **options):
    return job.train(folder, **options).ckpt_path


def bits_in(folder):
    return [Path(folder, f"bits.{rank}").read_text() for rank in (0, 1)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    results_of(train, 2, folder)
    return bits_in(folder)


def at_the_store(port, restarts):
    # Each machine's torchrun keeps its own count.
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_RESTART_COUNT=str(restarts[int(os.environ["RANK"])]))
    return train("run", die_at=7)


def test_ranks_that_are_restarted_at_the_same_store_go_on(unbroken):
    store = torch.distributed.TCPStore("127.0.0.1", 0, None, True)
    first, second = run_ranks(at_the_store, 2, store.port, (0, 0))
    assert second.kind == "killed" and "Rank 1 is gone" in first.message
    assert all(results_of(at_the_store, 2, store.port, (0, 1)))
    assert bits_in("run") == unbroken


@pytest.mark.slow
def test_torchrun_replaces_a_killed_worker(unbroken):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, job.__file__, "run", "--die-at=7"], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "Continuing from" in done.stderr, done.stderr
    assert os.path.exists("run/died") and bits_in("run") == unbroken


def forget_the_launcher():
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    return rank


def as_a_task(port):
    rank = forget_the_launcher()
    os.environ.update(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="2", SLURM_STEP_TASKS_PER_NODE="2")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", MASTER_PORT=str(port))
    train("run")


def test_the_tasks_of_srun_train_as_torchruns_workers_do(unbroken):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        results_of(as_a_task, 2, reserved.getsockname()[1])
    assert bits_in("run") == unbroken


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def nodes():
    """Two network namespaces, joined by a cable whose ends are both called `cable`."""
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    names, made = [f"stepwell-{secrets.token_hex(4)}" for _ in ADDRESSES], []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
            ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "name", "cable", "netns", names[1])
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces can't be made here: {error.stderr.decode()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


class Cut:
    """Takes the link down, in the middle of the second epoch."""

    def attach(self, runtime):
        runtime.on("forward.started", self.cut, when=lambda _: runtime.global_step == 7 and runtime.node_rank == 1)

    def cut(self, event):
        ip("link", "set", "cable", "down")
        Path("cut").touch()


def on_a_node(names, cutting, link_timeout):
    node = forget_the_launcher()
    with open(f"/var/run/netns/{names[int(node)]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    os.environ.update(NODE_RANK=node, MASTER_ADDR=ADDRESSES[0], GLOO_SOCKET_IFNAME="cable")
    return train("run", num_nodes=2, link_timeout=link_timeout, plugins=[Cut()] * cutting)


@pytest.mark.parametrize("link_timeout", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_a_cut_link_ends_both_nodes_and_the_job_resumes(nodes, unbroken, link_timeout):
    for ended in run_ranks(on_a_node, 2, nodes, True, link_timeout):
        assert ended.kind == "DeadlockDetectedException" and "link to its machine is down" in ended.message, ended.trace
    assert time.time() - os.path.getmtime("cut") < 30
    ip("-n", nodes[1], "link", "set", "cable", "up")
    assert all(results_of(on_a_node, 2, nodes, False, None))
    assert bits_in("run") == unbroken
