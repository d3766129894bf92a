"""No wait for a rank or for the store outlasts its limit, and the error names the rank that was waited for."""

import os
import resource
import signal
import socket
import sys
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import stepwell as sw
from stepwell.distributed import DDP
from stepwell.distributed.launching import sockets, spawn
from stepwell.distributed.launching.environment import Placement
from stepwell.distributed.launching.store import Store
from stepwell.distributed.sync import failure_detector
from tests.distributed.ranks import Ranks, be_impatient, ddp_flags, rank, results_of, run_ranks
from tests.models import Regressor, loader, quiet_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they read /proc")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def serve_on_rank_0(port):
    if port is not None:
        os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def one_stands_still(victim, how, port):
    serve_on_rank_0(port)
    be_impatient()
    failure_detector.PATIENCE_SECONDS = 1.0
    trainer = quiet_trainer(**ddp_flags(strategy=DDP(timeout=timedelta(seconds=3))))

    def stand_still(event):
        if rank() == victim:
            time.sleep(600) if how == "stuck" else freeze()

    def ask_to_stop(event):
        if rank() != victim:
            time.sleep(0.3)
            trainer.should_stop = True

    place = "train_batch.processed" if how == "frozen before a stop" else "forward.started"
    trainer.on(place, stand_still, when=lambda _: trainer.global_step == 2, order=sw.Order.PLACE)
    if how == "frozen before a stop":
        trainer.on(place, ask_to_stop, when=lambda _: trainer.global_step == 2, order=sw.Order.PLACE)
    trainer.fit(Regressor(), loader(24))


def of_the_others(victim, function, size, *args):
    """What all ranks but `victim` end with. Each process must exit too."""
    with Ranks(function, size, victim, *args) as ranks:
        try:
            for process in ranks.processes[:victim] + ranks.processes[victim + 1 :]:
                process.join(60)
                assert process.exitcode == 0
        finally:
            ranks.processes[victim].kill()
        return [each for at, each in enumerate(ranks.results()) if at != victim]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how", "own_store", "message"),
    [
        (0, "frozen", True, "rank 0 is gone, is frozen or can't be reached"),
        (0, "frozen before a stop", True, "rank 0 is gone, is frozen"),
        (0, "frozen", False, "Rank(s) 0 kept the others waiting"),
        (2, "frozen before a stop", False, "Rank(s) 2 kept the others waiting"),
        (1, "stuck", True, "Rank(s) 1 kept the others waiting for the strategy's timeout of 3 seconds"),
    ],
)
def test_a_rank_that_stands_still_is_named_after_the_timeout(victim, how, own_store, message):
    for each in of_the_others(victim, one_stands_still, 3, how, free_port() if own_store else None):
        assert each.kind == "DeadlockDetectedException" and message in each.message, each.trace


def one_dies_while_joining(victim, before, port):
    serve_on_rank_0(port)
    if rank() == victim:
        setattr(dist, before, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    quiet_trainer(**ddp_flags(strategy=DDP(link_timeout=2))).fit(Regressor(), loader(24))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "before", "own_store", "message"),
    [
        (1, "init_process_group", False, "Rank 1 has been silent for 2 seconds"),
        (2, "new_group", False, "Rank 2 has been silent for 2 seconds"),
        (0, "new_group", True, "Rank 0, or the launcher"),
    ],
)
def test_a_rank_that_is_killed_while_joining_is_named(victim, before, own_store, message):
    for each in of_the_others(victim, one_dies_while_joining, 3, before, free_port() if own_store else None):
        assert each.kind == "DeadlockDetectedException" and message in each.message, each.trace


def one_has_no_interface():
    if rank() == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    quiet_trainer(**ddp_flags()).fit(Regressor(), loader(24))


def test_a_rank_that_cannot_make_its_groups_tells_the_others():
    first, second = run_ranks(one_has_no_interface, 2, timeout=60)
    assert "Rank 1 could not connect" in first.message and "missing0" in first.message
    assert second.kind == "RuntimeError" and "missing0" in second.message


def test_a_store_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        placement = Placement(1, 1, 0, 2, *mute.getsockname())
        with pytest.raises(dist.DistStoreError, match=f"waiting for the store at 127.0.0.1:{placement.port}"):
            Store(placement, timedelta(seconds=0.2))


class FreezesOnRank1(Regressor):
    def on_train_batch_start(self, batch, batch_idx):
        if self.trainer.global_rank == 1:
            freeze()


def fork_a_worker_that_freezes():
    spawn._LEAST_WAIT_SECONDS = 0
    strategy = DDP(start_method="fork", timeout=timedelta(seconds=3))
    quiet_trainer(accelerator="cpu", devices=2, strategy=strategy).fit(FreezesOnRank1(), loader(24))


@pytest.mark.slow
def test_the_caller_does_not_wait_for_a_frozen_worker():
    (caller,) = run_ranks(fork_a_worker_that_freezes, 1)
    assert "Rank(s) 1 kept the others waiting" in caller.message, caller.trace


def open_files(port):
    serve_on_rank_0(port)
    trainer, counts = quiet_trainer(**ddp_flags(max_steps=1, barebones=True)), []
    trainer.on("train.started", lambda _: counts.append(len(sockets._sockets())))
    trainer.fit(Regressor(), loader(24))
    return counts[0], sockets.per_rank(trainer.strategy.placement, "gloo")


@pytest.mark.slow
def test_the_sockets_that_are_planned_for_each_rank_are_those_that_are_opened():
    two, five = (results_of(open_files, size, free_port())[:2] for size in (2, 5))
    assert [(more[0] - fewer[0]) / 3 for fewer, more in zip(two, five, strict=True)] == [two[0][1], two[1][1]] == [6, 3]


def under_limits():
    placement = Placement(0, 0, 0, 1000, "127.0.0.1", 0)
    hard = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 4096)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 12, hard))
    quiet_trainer(**ddp_flags(max_steps=1)).fit(Regressor(), loader(24))
    with pytest.raises(sw.MisconfigurationException, match=rf"about 6\d\d\d open files.*only {hard}.*ulimit -Hn"):
        sockets.make_room(placement, "gloo")
    return True


def test_a_low_limit_on_open_files_is_raised_and_a_hard_one_is_named():
    assert results_of(under_limits, 2) == [True, True]
