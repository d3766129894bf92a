"""Runs in a thread of the test's process, for tests that talk to them over their real sockets."""

import threading
import time
from contextlib import contextmanager

from stepwell.inspector import Inspector
from tests.models import Regressor, quiet_trainer


def until(condition):
    deadline = time.monotonic() + 20
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def trainer_for(**flags):
    return quiet_trainer(**{"num_sanity_val_steps": 0, **flags})


def address_of(trainer):
    return next(each for each in trainer.plugins if isinstance(each, Inspector)).address


@contextmanager
def paused(module=None, trainer=None, **options):
    """A run that is held before its first batch, and its address."""
    trainer = trainer or trainer_for()
    handle = trainer.start(module or Regressor(), paused=True, **options)
    try:
        assert handle.wait_for_pause(20)
        yield handle, address_of(trainer)
    finally:
        handle.stop()
        handle.wait(20)


class Stuck(Regressor):
    """Hangs inside the backward pass of its third batch, until `free` is set."""

    def __init__(self):
        super().__init__()
        self.inside, self.free = threading.Event(), threading.Event()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        if self.global_step == 2:
            loss.register_hook(self.hang)
        return loss

    def hang(self, gradient):
        self.inside.set()
        self.free.wait(30)


@contextmanager
def stuck(module=None, trainer=None):
    module = module or Stuck()
    with paused(module, trainer) as (handle, run):
        handle.resume()
        try:
            assert module.inside.wait(20)
            yield module, handle, run
        finally:
            module.free.set()
