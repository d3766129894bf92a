"""What the oldest torch that we support lacks, and that a test may need."""

import pytest
import torch
import torch.compiler.config
from torch.optim.swa_utils import SWALR
from torch.utils import backend_registration

SIMULATES = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
SHARDS_ON_THE_CPU = hasattr(torch.cpu.Stream, "record_event")
VARIES_COUNTERS = hasattr(torch.compiler.config, "dynamic_sources")
SWA_STATE_IS_PLAIN = "state_dict" in vars(SWALR)
COUNTS_HOLDERS = hasattr(torch._C, "_storage_Use_Count")

needs_shared_buffers = pytest.mark.skipif(not COUNTS_HOLDERS, reason="this torch can't say who holds a storage")
needs_simulated_device = pytest.mark.skipif(not SIMULATES, reason="this torch has no devices written in Python")
needs_fsdp_on_the_cpu = pytest.mark.skipif(not SHARDS_ON_THE_CPU, reason="this torch's FSDP needs a GPU")


def stand_in_for_a_gpu():
    """What an old torch's FSDP lacks on the CPU. With it, the code that would run there on GPUs is tested."""
    if not SHARDS_ON_THE_CPU:
        torch.cpu.Stream.record_event = lambda self: None
        torch.cpu.Stream.wait_event = lambda self, event: None
        # The CUDA kernel leaves its outputs' version counters alone, which FSDP relies on.
        split = torch.split_with_sizes_copy
        torch.split_with_sizes_copy = lambda *args, out, **kwargs: split(*args, out=[o.data for o in out], **kwargs)
        # NCCL takes the mean when it's asked to, where this torch's gloo takes the sum.
        scatter = torch.distributed.reduce_scatter_tensor

        def reduce_scatter(output, input, op, group):
            scatter(output, input, group=group)
            output /= group.size() if op == torch.distributed.ReduceOp.AVG else 1

        torch.distributed.reduce_scatter_tensor = reduce_scatter
