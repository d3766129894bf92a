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

needs_simulated_device = pytest.mark.skipif(not SIMULATES, reason="this torch has no devices written in Python")
needs_fsdp_on_the_cpu = pytest.mark.skipif(not SHARDS_ON_THE_CPU, reason="this torch's FSDP needs a GPU")


def stand_in_for_a_gpus_streams():
    """All that an old torch's FSDP lacks on the CPU. With it, the code that would run there on GPUs is tested."""
    if not SHARDS_ON_THE_CPU:
        torch.cpu.Stream.record_event = lambda self: None
        torch.cpu.Stream.wait_event = lambda self, event: None
