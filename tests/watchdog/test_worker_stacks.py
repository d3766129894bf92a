import os
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from stepwell import remote
from stepwell.cli.live import render
from stepwell.watchdog import Watchdog
from tests.models import Regressor, loader, quiet_trainer


class Stuck(Dataset):
    def __init__(self):
        self.samples = loader(2).dataset

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            wait_for_the_disk()
        return self.samples[0]


def wait_for_the_disk():
    while not os.path.exists("released"):
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("method", "in_thread"), [("fork", False), ("fork", True), pytest.param("spawn", False, marks=pytest.mark.slow)]
)
def test_a_hang_in_a_worker_shows_that_workers_stack(method, in_thread):
    stalls, snapshots = [], []

    def look(stall):
        if trainer.global_step == 2:
            try:
                stalls.append(stall)
                snapshots.append(remote.ask(remote.live_runs()[0], "snapshot", timeout=30))
            finally:
                open("released", "w").close()

    trainer = quiet_trainer(max_epochs=1, inspector=True, watchdog=None, plugins=[Watchdog(0.5, on_stall=look)])
    data = DataLoader(Stuck(), num_workers=2, multiprocessing_context=method, generator=torch.Generator())
    if in_thread:
        trainer.start(Regressor(), data).wait()
    else:
        trainer.fit(Regressor(), data)
    assert trainer.global_step == 4
    (worker,) = snapshots[0]["workers"]
    assert [frame["function"] for frame in worker["stack"]][-2:] == ["__getitem__", "wait_for_the_disk"]
    assert "wait_for_the_disk" in stalls[0].stacks[f"Loader worker (pid {worker['pid']})"]
    assert "in wait_for_the_disk" in "\n".join(render.report(snapshots[0]))
