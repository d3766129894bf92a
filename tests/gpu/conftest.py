import pytest
import torch


@pytest.fixture(autouse=True)
def _deterministic_kernels():
    """Hand-written loops need them too, and a trainer leaves them switched on."""
    before = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before[0])
    torch.backends.cudnn.benchmark = before[1]
