"""What the tests of FSDP share."""

import os
import sys
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepwell.distributed import FSDP
from tests.distributed.ranks import results_of
from tests.models import Regressor, quiet_trainer


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(4, 5), nn.Linear(5, 4), nn.Dropout(dropout)

    def forward(self, inputs):
        return inputs + self.down(self.dropout(self.up(inputs).tanh()))


class Stack(Regressor):
    """Its steps go past `forward`, and no dimension of its weights divides among both 2 and 3 ranks."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.blocks = nn.ModuleList([Block(dropout), Block(dropout)])

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs)
        return self.layer(inputs)

    def loss(self, batch):
        return nn.functional.mse_loss(self(self.blocks[0](self.gain * batch[0].to(self.gain.dtype))), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def samples(count, batch_size, **options):
    generator = torch.Generator().manual_seed(1)
    tensors = (torch.randn(count, width, generator=generator) for width in (4, 2))
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


@cache
def forbid_reading_whole_tensors():
    """From torch 2.14 on, a DTensor's value is a collective, which hangs where only some ranks ask for it."""
    from torch.distributed.tensor import DTensor

    def guarded(name):
        def read(self, *args):
            caller = sys._getframe(1).f_globals["__name__"]
            assert not caller.startswith("stepwell"), f"{caller} calls {name} on a DTensor"
            return getattr(torch.Tensor, name)(self, *args)

        return read

    for name in ("__bool__", "__float__", "__int__", "item", "tolist"):
        setattr(DTensor, name, guarded(name))


def trainer_for_ranks(fsdp=None, **flags):
    """With FSDP on the ranks that were started, and without in the test's own process."""
    if world_size() > 1:
        forbid_reading_whole_tensors()
        flags = {"strategy": FSDP(**{"shard": 1, **(fsdp or {})}), "devices": world_size(), **flags}
    return quiet_trainer(**{"accelerator": "cpu", "enable_checkpointing": False, "num_sanity_val_steps": 0, **flags})


def in_a_folder(tmp_path_factory, function, *args):
    """A new folder, and the results of two ranks that ran in it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("fsdp"))
        return folder, results_of(function, 2, *args, timeout=240)


def built(kind, *args):
    torch.manual_seed(0)
    return kind(*args)


def whole(tensors):
    """A copy of a state dict with whole tensors. On a sharded one, all ranks must call it."""
    return {key: getattr(each, "full_tensor", each.clone)().cpu() for key, each in tensors.items()}


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)
