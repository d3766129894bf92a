"""Checks on the simulated device, which needs a process of its own. There, losses are read long after their step."""

from itertools import pairwise
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from tests.healing.faulty import Faulty, fit, healing_trainer, story
from tests.models import Boom, fail_at
from tests.simulated_device import traffic


def on_device(**flags):
    return healing_trainer(accelerator="sim", devices=1, max_epochs=1, **flags)


def steps_that_read(**flags):
    trainer, reads = on_device(gradient_clip_val=1, **flags), []
    trainer.on("train_batch.completed", lambda event: reads.append(traffic["reads"]), order=10_000)
    fit(trainer, Faulty())
    return [step for step, (before, after) in enumerate(pairwise(reads), 2) if after > before]


class Picky(Faulty):
    def training_step(self, batch, batch_idx):
        if not self.net[0].bias.isfinite().all():
            raise ValueError("The weights aren't finite.")
        return super().training_step(batch, batch_idx)


def main():
    torch.set_num_threads(1)
    assert steps_that_read() == steps_that_read(accumulate_grad_batches=2) == []
    assert steps_that_read(logger=sw.loggers.CSVLogger("logs"), log_every_n_steps=10) == [10, 20]

    faults = {(0, 3): "gradient", (0, 7): "nan", (0, 19): "spike"}
    told, expected = on_device(heal=False), Faulty()
    for place in faults:
        told.skip_batch(*place)
    fit(told, expected)
    for kind in (Faulty, Picky):
        saver = ModelCheckpoint(kind.__name__, every_n_train_steps=10, save_top_k=-1)
        trainer, module = on_device(callbacks=saver, enable_checkpointing=True), kind(faults)
        assert len(fit(trainer, module)) == 3
        assert [each[1:] for each in story(trainer)] == [(*place, "skipped") for place in faults]
        assert [each["sample_indices"] for each in trainer.incidents] == list(module.samples.values())
        assert all(map(torch.equal, module.parameters(), expected.parameters()))
        assert len(list(Path(kind.__name__).iterdir())) == 2

    # A crash comes before the spike has been read. No resume may go on from the state that it leaves.
    trainer = fail_at(on_device(auto_save=True, terminate_on_nan=True), 21)
    with pytest.raises(Boom):
        fit(trainer, Faulty({(0, 19): "spike"}))
    assert [each.name for each in Path().glob(".pl_auto_save*")] == [".pl_auto_save.torn.ckpt"]


if __name__ == "__main__":
    main()
