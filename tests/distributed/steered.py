"""A job that trains until it is told to stop, and whose last rank hangs for as long as the file `hang` exists."""

import os
import time

from stepwell.journal import Journal
from stepwell.remote import live_runs
from stepwell.remote.jobs import jobs_of
from tests.inspector.live import until
from tests.models import Regressor, loader, quiet_trainer


class Hanging(Regressor):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        time.sleep(0.005)
        if self.trainer.global_rank == self.trainer.world_size - 1:
            wait_for_the_disk()
        return loss


def wait_for_the_disk():
    while os.path.exists("hang"):
        time.sleep(0.01)


def train(flags):
    flags = {"strategy": "ddp", "devices": int(os.environ.get("WORLD_SIZE", 2)), **flags}
    trainer = quiet_trainer(max_epochs=-1, limit_val_batches=0, plugins=[Journal("train.journal")], **flags)
    trainer.fit(module := Hanging(), loader(600))
    return trainer.global_step, module.layer.weight.detach(), trainer.optimizers[0].param_groups[0]["lr"]


def joined(world_size):
    """The live job, once all its ranks have said that they belong to it."""
    return until(lambda: next((job for job in jobs_of(live_runs()) if len(job.ranks) == world_size), None))
