"""A run with forked loader workers that hangs in backward until it reads a line, and then keeps the GIL for another."""

import ctypes
import multiprocessing
import sys

import stepwell as sw
from tests.models import Regressor, loader


class Hung(Regressor):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        if (self.current_epoch, batch_idx) == (1, 2):
            loss.register_hook(wait_for_peer)
        return loss


def wait_for_peer(gradient):
    print(multiprocessing.active_children()[0].pid, flush=True)
    sys.stdin.readline()
    ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)


if __name__ == "__main__":
    data = loader(num_workers=1, multiprocessing_context="fork")
    sw.Trainer(max_epochs=3, logger=False, enable_progress_bar=False, enable_model_summary=False).fit(Hung(), data)
