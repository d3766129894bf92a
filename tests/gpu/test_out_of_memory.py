"""The allocator itself runs out, under a limit that spares whoever shares the machine."""

import sys
from pathlib import Path

import pytest
import torch

from stepwell.healing import SplitOnOutOfMemory
from stepwell.plugin import is_out_of_memory
from tests.gpu.checks import Net, assert_same_bits, fitted, in_a_new_process, on_each_device, trainer_on

ROOM_BYTES, SAMPLE_BYTES = 1 << 30, 160 << 20


class Hungry(Net):
    """From its second epoch on, four samples fit and eight don't. Four fit only once the failed step is freed."""

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        count = len(batch[0]) if self.current_epoch else 0
        _held = [torch.empty(SAMPLE_BYTES, dtype=torch.uint8, device=self.device) for _ in range(count)]
        return loss


def limit_memory(kind):
    if kind == "cuda":
        torch.cuda.set_per_process_memory_fraction(ROOM_BYTES / torch.cuda.get_device_properties(0).total_memory)
        return
    import resource

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + ROOM_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))


def run_out_of_memory(kind):
    # In float64, so that sums in another order stay close.
    whole = fitted(trainer_on(kind, precision=64, default_root_dir="whole"), Net(plain=True))
    unbroken = fitted(trainer_on(kind, default_root_dir="unbroken"), Net())
    limit_memory(kind)

    splitting = SplitOnOutOfMemory()
    healed = fitted(trainer_on(kind, precision=64, default_root_dir="healed", plugins=splitting), Hungry(plain=True))
    torch.testing.assert_close(healed, whole)

    try:
        trainer_on(kind).fit(Hungry())
    except RuntimeError as error:
        assert is_out_of_memory(error) and (kind == "cpu" or isinstance(error, torch.OutOfMemoryError))
    assert_same_bits(fitted(trainer_on(kind), Net(), ckpt_path=".pl_auto_save.ckpt"), unbroken)
    return splitting.sizes


@on_each_device
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is set from /proc")
def test_a_batch_that_does_not_fit_is_split_or_else_saved_for_an_exact_resume(kind):
    assert in_a_new_process(run_out_of_memory, kind) == {"train": 4}
