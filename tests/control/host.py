"""A host program that is interrupted while paused, and then exits with runs under way. It prints what it saw."""

import json
import os
import signal
import threading

import torch

from tests.control.parts import WAIT, Noisy, trainer_for
from tests.models import Regressor, loader
from tests.torch_versions import SIMULATES

if SIMULATES:
    from tests import simulated_device


def interrupted_while_paused(number):
    def send():
        if trainer.control.wait_for_pause(WAIT):
            os.kill(os.getpid(), number)

    trainer = trainer_for(default_root_dir=number.name, accelerator="cpu")
    trainer.control.break_at("train_batch.completed", when=lambda event: event.batch_idx == 2)
    trainer.on("train.started", lambda _: threading.Thread(target=send).start())
    try:
        trainer.fit(Noisy())
    except (KeyboardInterrupt, SystemExit) as error:
        return repr(error)


class Logs(Regressor):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss


def device_reads():
    run = trainer_for(accelerator=simulated_device.DEVICE, auto_save=False).start(Logs(), paused=True)
    run.step(timeout=WAIT)
    events, before = run.events(), simulated_device.traffic["reads"]
    run.step(2, WAIT)
    by_the_run = simulated_device.traffic["reads"] - before
    loss = next(events)["metrics"]["loss"]
    by_the_reader = simulated_device.traffic["reads"] - before
    run.stop()
    run.wait(WAIT)
    return [by_the_run, by_the_reader, type(loss).__name__]


torch.set_num_threads(1)
seen = {number.name: interrupted_while_paused(number) for number in (signal.SIGINT, signal.SIGTERM)}
print(json.dumps({**seen, "reads": device_reads() if SIMULATES else None}))

paused = trainer_for(default_root_dir="paused", accelerator="cpu").start(Noisy(), paused=True)
paused.step(3, WAIT)
# It draws nothing from the generator that the paused run will save. Its workers are forked, and end, in every epoch.
data = loader(num_workers=1, generator=torch.Generator())
with paused.trainer.generators.untouched():
    module = Regressor()
live = trainer_for(default_root_dir="live", accelerator="cpu", max_epochs=-1, limit_val_batches=0)
live = live.start(module, data, paused=True)
live.step(5, WAIT)
live.resume()
