"""Runs under the released code: interrupts a run at each signal, and leaves a folder for each."""

import contextlib
import sys
from pathlib import Path

import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint, WeightAveraging
from tests.models import Boom
from tests.recovery.runs import Collecting, Manual, Setup

COMMIT = "1fea7ba"

_DEFAULTS = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"))
_SMALL = {"limit_train_batches": 2, "limit_val_batches": 1}
SETUPS = {
    "default plugins": Setup(flags={**_DEFAULTS, **_SMALL}, callbacks=lambda: [ModelCheckpoint(monitor="val0")]),
    "two optimizers, accumulating": Setup(
        optimizers=2, flags={"accumulate_grad_batches": 2, "precision": 16, **_SMALL, "limit_train_batches": 3}
    ),
    "validating in mid-window": Setup(data="stream", flags={"accumulate_grad_batches": 3, "val_check_interval": 2}),
    "collecting outputs": Setup(Collecting, data="combined", flags=_SMALL, callbacks=lambda: [WeightAveraging()]),
    "manual": Setup(Manual, data="seeded", flags={**_SMALL, "limit_train_batches": 3}),
    "stopping in mid-epoch": Setup(data="torchdata", flags={"max_steps": 7, "limit_val_batches": 1}),
}
_ORDERS = (sw.Order.USER - 1, sw.Order.USER + 1, sw.Order.PERSIST - 1, sw.Order.PERSIST + 1, sw.Order.REPORT + 1)


def run(setup, folder, place=None, **options):
    """The outcome, or `None` after the interruption at the `place`th signal of the loops."""
    trainer, fit = setup.build(folder)
    heard = []

    def count(event):
        if event.machine not in ("checkpoint", "teardown", "run") and event.state not in ("failed", "suspended"):
            heard.append(event.name)
            if len(heard) == place + 1:
                raise Boom

    if place is not None:
        order = _ORDERS[place % len(_ORDERS)]
        trainer.on("restore.completed", lambda _: trainer.on("*", count, durable=True, order=order))
    with contextlib.suppress(Boom):
        found, saver = fit(**options), trainer.checkpoint_callback
        kept = sorted(path.name for path in Path(folder).rglob("epoch=*.ckpt"))
        return {**found, "kept": kept, "best": saver and [Path(saver.best_model_path).name, saver.best_model_score]}
    return None


def main(name, first, stride):
    setup = SETUPS[name]
    place = int(first)
    while (found := run(setup, f"cut-{place}", place)) is None:
        place += int(stride)
    Path(f"cut-{place}").mkdir(exist_ok=True)
    Path(f"cut-{place}").rename("unbroken")
    torch.save((sw.__file__, found), "unbroken.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
