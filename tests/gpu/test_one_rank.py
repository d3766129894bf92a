"""DDP and FSDP on a group of one rank, which is all that NCCL allows on one card. On the CPU it's gloo."""

from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from stepwell.distributed import DDP, FSDP
from stepwell.distributed.launching.environment import Placement
from stepwell.distributed.sync.failure_detector import FailureDetector
from tests.gpu.checks import (
    Net,
    assert_same_bits,
    failing_midway,
    fitted,
    in_a_new_process,
    on_each_device,
    reseeded,
    trainer_on,
)
from tests.models import Boom, loader
from tests.torch_versions import stand_in_for_a_gpu


def alone(strategy, port):
    """A strategy that does with one rank what it does with several. By itself it would make no process group."""

    class Alone(strategy):
        def use_placement(self, placement):
            super().use_placement(Placement(0, 0, 0, 1, "127.0.0.1", port, launchers_store=True))

        def attach(self, runtime):
            with patch.object(Alone, "world_size", 2):
                super().attach(runtime)

    return Alone(timeout=timedelta(seconds=60))


def without_a_lifeline():
    """Each rank listens to a neighbour over gloo, which can't connect a rank to itself."""
    close = FailureDetector.close
    FailureDetector._watch = lambda self: None
    FailureDetector.close = lambda self, orderly: close(self, orderly=False)


def train_fail_and_resume(kind, strategy):
    without_a_lifeline()
    if kind == "cpu":
        stand_in_for_a_gpu()
    store, seen = dist.TCPStore("127.0.0.1", 0, None, True, timedelta(seconds=60)), set()

    def look(event):
        spread = event.trainer.model if strategy is DDP else next(event.module.parameters())
        total = event.trainer.strategy.reduce(torch.tensor(3.0, device=kind), reduce_op="sum")
        seen.add((str(dist.get_backend()), type(spread).__name__, total.item()))

    def trainer(root):
        made = trainer_on(kind, strategy=alone(strategy, store.port), default_root_dir=root, accumulate_grad_batches=2)
        made.on("train_epoch.started", look)
        return made

    in_order = {"train_dataloaders": loader(6, 8)}  # Ranks shuffle in another way than one process.
    single = trainer_on(kind, default_root_dir="single", accumulate_grad_batches=2)
    expected = fitted(single, Net(plain=True), **in_order)
    torch.testing.assert_close(fitted(trainer("plain"), Net(plain=True), **in_order), expected)

    unbroken = fitted(trainer("unbroken"), Net())
    with pytest.raises(Boom):  # This aborts the group, and the next run makes a new one.
        failing_midway(trainer("broken")).fit(Net())
    resumed = trainer("broken")
    assert_same_bits(fitted(resumed, reseeded(Net()), ckpt_path="auto"), unbroken)
    assert resumed.ckpt_path is not None
    return seen


@on_each_device
@pytest.mark.parametrize(("strategy", "spread"), [(DDP, "DistributedDataParallel"), (FSDP, "DTensor")])
def test_one_rank_trains_as_one_process_does_and_resumes_exactly_after_an_abort(kind, strategy, spread):
    backend = "nccl" if kind == "cuda" else "gloo"
    assert in_a_new_process(train_fail_and_resume, kind, strategy) == {(backend, spread, 3.0)}
