"""What ranks do to CUDA's state in their process. The GPUs are pretended."""

import pytest
import torch

import stepwell as sw
from tests.distributed.ranks import rank, results_of, run_ranks
from tests.models import Regressor, quiet_trainer


def current_device_after_a_run():
    current = [0]
    torch.cuda.device_count = lambda: 2
    torch.cuda.set_device = lambda device: current.append(device.index)
    trainer = quiet_trainer(accelerator="cuda")
    trainer.strategy._join = lambda: 1 / 0  # NCCL would come next.
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Regressor())
    return rank(), current[-1]


def test_a_rank_keeps_its_gpu_as_the_current_device():
    assert results_of(current_device_after_a_run, 2) == [(0, 0), (1, 1)]


def fork_after_asking_for_cuda():
    torch.cuda.device_count = lambda: 2
    torch.cuda._is_in_bad_fork = lambda: True
    quiet_trainer(accelerator="cuda", strategy="ddp_fork").fit(Regressor())


def test_a_fork_that_cuda_would_refuse_is_explained():
    (caller,) = run_ranks(fork_after_asking_for_cuda, 1)
    assert caller.kind == sw.MisconfigurationException.__name__ and "is_available() counts" in caller.message
