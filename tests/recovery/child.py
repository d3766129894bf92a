"""A training process that sends itself a signal at a step, or goes on from wherever the last one got to."""

import os
import signal
import sys
import time

import torch

from tests.recovery.runs import Setup

if __name__ == "__main__":
    torch.set_num_threads(1)
    name, data = sys.argv[1:]
    trainer, fit = Setup(data=data, flags={"accumulate_grad_batches": 2}).build(".", seed=int(name == "none"))

    def send(event):
        os.killpg(0, signal.SIGINT) if name == "SIGINT" else os.kill(os.getpid(), getattr(signal, name))
        time.sleep(0.1)

    if name != "none":
        trainer.on("backward.started", send, when=lambda e: (trainer.current_epoch, e.batch_idx) == (1, 2))
    torch.save(fit(ckpt_path="auto" if name == "none" else None), "outcome.pt")
