"""Trains and predicts with less memory than a batch needs: that of the process, or of the simulated device."""

import resource
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from stepwell.healing import SplitOnOutOfMemory
from stepwell.strategies import SingleDevice
from tests.models import Regressor, loader, quiet_trainer


class Wide(Regressor):
    """Each sample takes several activations of `4 * width` bytes."""

    def __init__(self, width):
        super().__init__()
        self.scales = nn.Parameter(torch.linspace(-1, 1, width))

    def forward(self, inputs):
        outputs = self.layer(inputs)
        return outputs + (outputs[:, :1] * self.scales).tanh().square().mean(1, keepdim=True)


def run(width, *plugins, **flags):
    torch.manual_seed(0)
    module, data = Wide(width), loader(2, 30)
    flags.update(max_epochs=1, limit_val_batches=0, enable_checkpointing=False, inspector=False, watchdog=False)
    trainer = quiet_trainer(plugins=list(plugins), inference_mode=False, auto_save=False, **flags)
    trainer.fit(module, data)
    return module.state_dict(), trainer.predict(module, data)


def limit_address_space():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 60 * 2**20, resource.getrlimit(resource.RLIMIT_AS)[1]))


def limit_device():
    from tests import simulated_device

    allocate = simulated_device.OnDevice.__new__

    def within_limit(kind, host):
        storages = [
            each.untyped_storage() for each in (host, *(each.host for each in simulated_device.allocated.values()))
        ]
        # torch aborts if a device that is written in Python raises in a backward pass.
        in_backward = torch._C._current_graph_task_id() != -1
        if not in_backward and sum({each.data_ptr(): each.nbytes() for each in storages}.values()) > 150_000:
            raise torch.OutOfMemoryError("sim is out of memory")
        return allocate(kind, host)

    simulated_device.OnDevice.__new__ = within_limit


def main(limit):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if limit == "device":
        import tests.simulated_device  # noqa: F401  Autograd counts the devices in its first backward pass.
    width = 1000 if limit == "device" else 400_000
    expected, flags = run(width), dict
    if limit == "device":
        limit_device()
        flags = lambda: {"strategy": SingleDevice("sim:0")}  # noqa: E731
    else:
        limit_address_space()
    with pytest.raises(RuntimeError, match="memory"):
        run(width, **flags())
    torch.testing.assert_close(run(width, plugin := SplitOnOutOfMemory(), **flags()), expected)
    # Parts of one sample would mean that the failed attempts had kept their memory.
    assert 4 <= plugin.sizes["train"] <= plugin.sizes["predict"] < 30, plugin.sizes


if __name__ == "__main__":
    main(sys.argv[1])
