"""Events name the dataset's items that are in their batch."""

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from stepwell.distributed.data import shard
from tests.models import quiet_trainer

ITEMS = torch.arange(9)


class Echo(sw.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return self.weight * torch.rand(())

    def validation_step(self, batch, batch_idx):
        pass

    test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Wrapping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Refilling:
    """Fills one list again and again, and has a batch more than it says."""

    def __len__(self):
        return 3

    def __iter__(self):
        batch = []
        for index in range(4):
            batch[:] = index, index + 4
            yield batch


LOADERS = {
    "shuffled": lambda: DataLoader(ITEMS, 2, shuffle=True),
    "unbatched": lambda: DataLoader(ITEMS, None, shuffle=True),
    "whole batches": lambda: DataLoader(ITEMS, None, sampler=BatchSampler(RandomSampler(ITEMS), 2, False)),
    "tensors": lambda: DataLoader(ITEMS, 2, sampler=SubsetRandomSampler(ITEMS)),
    "arrays": lambda: DataLoader(ITEMS, batch_sampler=np.arange(8).reshape(4, 2)),
    "refilled": lambda: DataLoader(ITEMS, batch_sampler=Refilling()),
    "subclass": lambda: Wrapping(ITEMS, 2, shuffle=True),
    "seeded": lambda: sw.data.SeededLoader(DataLoader(ITEMS, 2, shuffle=True)),
    "torchdata": lambda: StatefulDataLoader(ITEMS, 2, shuffle=True),
    "torchdata by count": lambda: StatefulDataLoader(ITEMS, batch_sampler=[[3, 1], [0], [8, 2], [5]]),
    "a rank's share": lambda: shard(DataLoader(ITEMS, 1, shuffle=True), 1, 2, True, int),
    "persistent": lambda: DataLoader(ITEMS, 2, shuffle=True, num_workers=2, persistent_workers=True),
}
SLOW_LOADERS = {
    "workers": lambda: DataLoader(ITEMS, 2, shuffle=True, num_workers=2),
    "out of order": lambda: DataLoader(ITEMS, 1, num_workers=2, in_order=False),
    "seeded workers": lambda: sw.data.SeededLoader(DataLoader(ITEMS, 2, shuffle=True, num_workers=2)),
    "torchdata workers": lambda: StatefulDataLoader(ITEMS, 2, shuffle=True, num_workers=2),
}


def listen(trainer, *signals):
    events = []
    for signal in signals:
        trainer.on(signal, events.append, when=lambda event: event.batch is not None)
    return events


@pytest.mark.filterwarnings("ignore:Resuming")  # Batches that come out of order can't be repeated.
@pytest.mark.parametrize("name", [*LOADERS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_LOADERS)])
def test_the_indices_are_those_of_the_batch_also_after_a_rewind_and_a_resume(name):
    make, points = {**LOADERS, **SLOW_LOADERS}[name], []
    trainer = quiet_trainer(max_epochs=2)
    events = listen(trainer, "fetch.processed", "train_batch.ready", "forward.started", "optimizer_step.completed")
    trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()), every=2, once=True)
    trainer.on("train_batch.completed", lambda _: trainer.save_checkpoint("a.ckpt"), every=2, once=True)
    trainer.on("train_epoch.completed", lambda _: trainer.rewind(points[0]), once=True)
    trainer.fit(Echo(), make())
    resumed = quiet_trainer(max_epochs=1)
    later = listen(resumed, "train_batch.completed")
    resumed.fit(Echo(), make(), ckpt_path="a.ckpt")
    assert len(events) >= 40
    assert len(later) >= 2
    for event in events + later:
        assert event.sample_indices == event.batch.reshape(-1).tolist()
        assert {type(index) for index in event.sample_indices} == {int}


@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_every_stage_has_them(call):
    trainer = quiet_trainer()
    events = listen(trainer, "forward.completed")
    getattr(trainer, call)(Echo(), [DataLoader(ITEMS, 5), [ITEMS]])
    assert [event.sample_indices for event in events] == [[0, 1, 2, 3, 4], [5, 6, 7, 8], None]


def test_combined_loaders_give_them_in_the_shape_of_the_batch_and_a_skipped_batch_has_its_own():
    trainer, found = quiet_trainer(max_epochs=1), []
    trainer.skip_batch(0, 1)
    for signal in ("train_batch.ready", "skip.completed"):
        trainer.on(signal, lambda event: found.append(event.sample_indices))
    trainer.fit(Echo(), {"a": DataLoader(ITEMS[:3]), "b": [DataLoader(ITEMS[:3], 2), iter(ITEMS)]})
    assert found[:3] == [{"a": [a], "b": [b, None]} for a, b in enumerate([[0, 1], [2], [0, 1]])]
