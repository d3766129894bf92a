"""Signals to a whole job, whose loaders have workers."""

import copy
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data import _utils as torchs_loading
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from stepwell.data import SeededLoader
from tests.distributed.ranks import _context, ddp_flags, results_of
from tests.models import Regressor, loader, quiet_trainer


class Wrapper:
    def __init__(self, inner):
        self.parts = {"inner": inner}

    def __iter__(self):
        yield from self.parts["inner"]

    def __len__(self):
        return len(self.parts["inner"])


class Hiding:
    """Has a DataLoader only while it's being iterated."""

    def __iter__(self):
        yield from loader(8, num_workers=2)

    def __len__(self):
        return 8


def started_early():
    next(iter(made := loader(8, num_workers=2, persistent_workers=True)))
    return made


LOADERS = {
    "fork": lambda: loader(8, num_workers=2),
    "persistent": lambda: loader(8, num_workers=2, persistent_workers=True),
    "seeded": lambda: SeededLoader(loader(8, num_workers=2, shuffle=True)),
    "torchdata": lambda: StatefulDataLoader(loader(8).dataset, 2, num_workers=2),
    "wrapped": lambda: Wrapper(loader(8, num_workers=2, persistent_workers=True)),
    "spawn": lambda: loader(8, num_workers=1, multiprocessing_context="spawn"),
    "forkserver": lambda: loader(8, num_workers=1, multiprocessing_context="forkserver"),
    "hidden": Hiding,
    "started early": started_early,
}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("spawn", "forkserver")]


def become_a_job():
    os.setsid()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)


def _serve(function, args, folder, pipe):
    os.chdir(folder)
    become_a_job()
    pipe.send(function(*args))


@contextmanager
def job(function, *args):
    """Runs `function` as the leader of a process group, and gives the pipe on which its result comes."""
    ours, theirs = _context.Pipe(duplex=False)
    process = _context.Process(target=_serve, args=(function, args, os.getcwd(), theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def in_a_job(function, *args):
    with job(function, *args) as pipe:
        assert pipe.poll(100)
        return pipe.recv()


def signal_the_job(number):
    """Returns how many workers are left once they have had time to die."""
    os.killpg(0, number)
    time.sleep(0.3)
    return len(multiprocessing.active_children())


def ending_of(call):
    try:
        call()
    except (SystemExit, KeyboardInterrupt) as ending:
        return repr(ending)


def under_slurm():
    Path("scontrol").write_text("#!/bin/sh\ntouch requeued\n")
    Path("scontrol").chmod(0o755)
    os.environ.update(SLURM_JOB_ID="7", PATH=f"{os.getcwd()}{os.pathsep}{os.environ['PATH']}")


def trained(data, **options):
    torch.manual_seed(0)
    quiet_trainer(max_epochs=1, limit_val_batches=0, enable_checkpointing=False).fit(
        module := Regressor(), data, **options
    )
    return module.layer.weight.detach()


def signalled_in_a_step(name, number):
    under_slurm()
    trainer, alive, data = (
        quiet_trainer(limit_val_batches=0, enable_checkpointing=False, auto_save=True),
        [],
        LOADERS[name](),
    )
    trainer.on("backward.started", lambda _: alive.append(signal_the_job(number)), when=lambda e: e.batch_idx == 2)
    torch.manual_seed(0)
    ending = ending_of(lambda: trainer.fit(Regressor(), data))
    return ending, alive[0], len(multiprocessing.active_children())


def saved_step():
    return sw.load_checkpoint(".pl_auto_save.ckpt")["global_step"]


@pytest.mark.parametrize("name", ["fork", "persistent", "seeded", "torchdata", "wrapped", *SLOW])
def test_workers_outlive_a_sigterm_to_the_job_and_end_with_the_run(name):
    workers = 1 if name in ("spawn", "forkserver") else 2
    assert in_a_job(signalled_in_a_step, name, signal.SIGTERM) == ("SystemExit(143)", workers, 0)
    assert saved_step() == 3
    assert torch.equal(trained(LOADERS[name](), ckpt_path=".pl_auto_save.ckpt"), trained(LOADERS[name]()))


@pytest.mark.parametrize("name", ["fork", *SLOW])
@pytest.mark.parametrize(
    ("number", "expected"), [(signal.SIGINT, "KeyboardInterrupt()"), (signal.SIGUSR1, "SystemExit(0)")]
)
def test_workers_outlive_ctrl_c_and_slurms_warning(name, number, expected):
    assert in_a_job(signalled_in_a_step, name, number) == (expected, 2 if name == "fork" else 1, 0)
    assert (saved_step(), Path("requeued").exists()) == (3, number == signal.SIGUSR1)


@pytest.mark.parametrize("name", ["hidden", "started early"])
def test_the_death_of_workers_that_are_out_of_reach_does_not_cut_the_step_short(name):
    assert in_a_job(signalled_in_a_step, name, signal.SIGTERM) == ("SystemExit(143)", 0, 0)
    assert saved_step() == 3


def signalled_in_a_fetch():
    class Piped:
        def __len__(self):
            return 8

        def __iter__(self):
            for index, batch in enumerate(loader(8)):
                if index == 2:
                    subprocess.run("kill -TERM 0", shell=True, check=True)
                yield batch

    return ending_of(lambda: quiet_trainer().fit(Regressor(), Piped()))


def test_a_fetch_that_the_signal_has_broken_ends_the_run_as_the_signal_does():
    assert in_a_job(signalled_in_a_fetch) == "SystemExit(143)"
    assert saved_step() == 2


def signalled_at_the_start(name):
    class Signalling(torch.utils.data.SequentialSampler):
        def __iter__(self):  # torch first asks for an index just after it has started the workers.
            alive.append(signal_the_job(signal.SIGTERM))
            yield from range(16)

    alive = []
    data = loader(8, num_workers=1, multiprocessing_context=name, sampler=Signalling(range(16)))
    # A forked worker has its handlers within a moment, so it's sent one before that too.
    os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))
    return ending_of(lambda: quiet_trainer().fit(Regressor(), data)), alive


@pytest.mark.parametrize("name", ["fork", *SLOW])
def test_workers_that_are_just_starting_outlive_it_too(name):
    assert in_a_job(signalled_at_the_start, name) == ("SystemExit(143)", [1])
    assert saved_step() == 1


def signalled_in_a_validation(substituted):
    trainer, alive, data = quiet_trainer(num_sanity_val_steps=0), [], loader(8, num_workers=2)
    if substituted:
        trainer.on("validation_loader.ready", lambda event: setattr(event, "loader", data))
    trainer.on("validation_batch.started", lambda _: alive.append(signal_the_job(signal.SIGTERM)))
    return ending_of(lambda: trainer.fit(Regressor(), loader(), loader() if substituted else data)), alive


@pytest.mark.parametrize("substituted", [False, True])
def test_the_workers_of_a_validation_outlive_it_too(substituted):
    assert in_a_job(signalled_in_a_validation, substituted) == ("SystemExit(143)", [2])


def signalled_rank():
    become_a_job()
    trainer, alive = quiet_trainer(**ddp_flags()), []
    trainer.on("backward.started", lambda _: alive.append(signal_the_job(signal.SIGTERM)), once=True)
    ending = ending_of(lambda: trainer.fit(Regressor(), loader(16, num_workers=2)))
    return ending, alive, len(multiprocessing.active_children())


def test_the_workers_of_each_rank_outlive_it_too():
    assert results_of(signalled_rank, 2) == 2 * [("SystemExit(143)", [2], 0)]
    assert saved_step() in (1, 2)


class Hanging(TensorDataset):
    """From the second batch on, it holds the pipe `held` open and never returns."""

    def __getitem__(self, index):
        if index >= 2:
            with open("held", "w") as pipe:
                print("up", file=pipe, flush=True)
                time.sleep(1000)
        return super().__getitem__(index)


def with_a_hung_worker(name, kill):
    def end(event):
        while not Path("go").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL) if kill else trainer.suspend()

    torchs_loading.MP_STATUS_CHECK_INTERVAL = 0.1  # How long torch waits before it terminates a worker.
    trainer = quiet_trainer()
    trainer.on("backward.started", end)
    trainer.fit(
        Regressor(), DataLoader(Hanging(*loader().dataset.tensors), 2, num_workers=1, multiprocessing_context=name)
    )
    time.sleep(1000)


@pytest.mark.parametrize("name", ["fork", *SLOW])
@pytest.mark.parametrize("kill", [True, False], ids=["kill -9", "end of the run"])
def test_even_a_hung_worker_does_not_outlive_the_run(name, kill):
    os.mkfifo("held")
    with job(with_a_hung_worker, name, kill), open("held") as pipe:
        assert pipe.readline() == "up\n"
        Path("go").touch()
        assert select.select([pipe], [], [], 60)[0]
        assert pipe.read() == ""


class Running(TensorDataset):
    def __getitem__(self, index):
        program = subprocess.Popen(["sleep", "30"])
        program.terminate()
        assert program.wait() == -signal.SIGTERM
        return super().__getitem__(index)


def test_a_worker_can_still_terminate_the_programs_that_it_runs():
    data = DataLoader(Running(*loader().dataset.tensors), 2, num_workers=1)
    assert torch.equal(trained(data), trained(loader()))


@pytest.mark.parametrize("context", [None, multiprocessing.get_context("fork")])
def test_the_loader_is_left_as_it_was_and_so_are_its_copies(context):
    data, trainer, copies = loader(num_workers=1, multiprocessing_context=context), quiet_trainer(max_epochs=1), []
    before, blocked = dict(vars(data)), signal.pthread_sigmask(signal.SIG_BLOCK, ())
    trainer.on("train.started", lambda _: copies.extend([pickle.loads(pickle.dumps(data)), copy.copy(data)]))
    trainer.fit(Regressor(), data)
    assert (vars(data), signal.pthread_sigmask(signal.SIG_BLOCK, ())) == (before, blocked)
    assert type(copies[0].multiprocessing_context) is type(context)
    assert copies[1].multiprocessing_context.Process is multiprocessing.get_context("fork").Process


def served_after_a_run():
    trained(LOADERS["forkserver"]())
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, ()))


@pytest.mark.slow
def test_the_hosts_fork_server_is_left_alone():
    assert in_a_job(served_after_a_run) == set()
