"""Runs a function in several real processes, placed as torchrun would place them."""

import multiprocessing
import os
import pickle
import signal
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from typing import NamedTuple

import torch

from tests.torch_versions import stand_in_for_a_gpu

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "pytest",
        "stepwell.trainer",
        "tests.models",
    ]
)


class Raised(NamedTuple):
    """What a rank ended with, in the place of a result. A rank that was killed has the kind "killed"."""

    kind: str
    message: str
    trace: str = ""


def _rank(function, args, environment, folder, pipe):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    stand_in_for_a_gpu()
    try:
        result = function(*args)
    except BaseException as error:
        result = Raised(type(error).__name__, str(error), traceback.format_exc())
    pipe.send_bytes(pickle.dumps(result))


class Ranks:
    """`function(*args)`, running on each rank. Leaving the `with` block kills what is left."""

    def __init__(self, function, world_size, *args):
        self._store = torch.distributed.TCPStore("127.0.0.1", 0, None, True, timedelta(seconds=60))
        self.processes, self._pipes = [], []
        for rank in range(world_size):
            placed = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
            placed.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=self._store.port, TORCHELASTIC_USE_AGENT_STORE=True)
            environment = {**os.environ, **{name: str(value) for name, value in placed.items()}}
            ours, theirs = _context.Pipe(duplex=False)
            self.processes.append(
                _context.Process(target=_rank, args=(function, args, environment, os.getcwd(), theirs))
            )
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def results(self, timeout=90):
        found, end = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self._pipes if pipe not in found]:
            ready = wait(waiting, max(0, end - time.monotonic()))
            assert ready, f"Some ranks hang. The others gave {list(found.values())}"
            for pipe in ready:
                try:
                    found[pipe] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    found[pipe] = Raised("killed", "")
        return [found[pipe] for pipe in self._pipes]

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.join(0 if kind else 10)
            process.kill()
            process.join()


def run_ranks(function, world_size, *args, timeout=90):
    """Each rank's result, or its `Raised`."""
    with Ranks(function, world_size, *args) as ranks:
        return ranks.results(timeout)


def results_of(function, world_size, *args, timeout=90):
    """Each rank's result. Fails if any raises."""
    results = run_ranks(function, world_size, *args, timeout=timeout)
    traces = [each.trace or each.kind for each in results if isinstance(each, Raised)]
    assert not traces, "\n".join(traces)
    return results


def rank():
    return int(os.environ["RANK"])


def ddp_flags(**flags):
    """The flags of a `Trainer` for the ranks that were started."""
    return {"devices": int(os.environ["WORLD_SIZE"]), "strategy": "ddp", "accelerator": "cpu", **flags}


def be_impatient():
    """Shortens the waits in which a rank sees whether the others fail or save too, for tests in which they don't."""
    from stepwell.distributed import rank_checkpoints
    from stepwell.distributed.sync import consensus, failure_detector

    failure_detector.ALIKE_SECONDS, failure_detector.GRACE_SECONDS = 0.02, 0.5
    consensus.ASK_AFTER_SECONDS, rank_checkpoints.CONVENE_SECONDS = 0.3, 0.3
