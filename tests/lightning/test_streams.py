"""Streams without a `state_dict`. The answer is always that of an unbroken run under Lightning."""

import random
from itertools import count, islice, pairwise

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from stepwell.lightning.data import stream
from stepwell.lightning.unified import Trainer
from tests.lightning.project import IGNORE_ADVICE, Net, build, outcome

pytestmark = [pytest.mark.filterwarnings(IGNORE_ADVICE), pytest.mark.filterwarnings("error:Resuming from")]


def shuffled(numbers):
    """Through a buffer, and with the generators that the module draws from too."""
    buffer = []
    for number in numbers:
        buffer.append(torch.randn(2, 3) + number / 10)
        if len(buffer) > 2:
            yield buffer.pop(random.randrange(3))
    yield from buffer


class Slices:
    """Each pass has the next batches of an endless stream."""

    def __init__(self):
        self.batches = shuffled(count())

    def __iter__(self):
        yield from islice(self.batches, 4)


class SizedSlices(Slices):
    def __len__(self):
        return 4


class Restarting:
    """It holds an iterator, but a new one for each pass."""

    read = 0

    def __iter__(self):
        self.batches = shuffled(range(4))
        for batch in self.batches:
            self.read += 1
            yield batch


class Buffered(IterableDataset):
    def __iter__(self):
        return shuffled(range(6))


class Noise:
    def __iter__(self):
        return (torch.randn(2, 3) for _ in range(8))


class Delayed:
    def __iter__(self):
        return (earlier for earlier, _ in pairwise(Noise()))


STREAMS = {
    "slices": Slices,
    "sized slices": SizedSlices,
    "restarting": Restarting,
    "buffered": lambda: DataLoader(Buffered(), batch_size=None),
}


def fit(kind, make, point=None, capture_at=None):
    """The outcome, the points that were captured, and the training data."""
    (trainer, _), points, data = build(kind, "plain"), [], make()
    if capture_at:
        trainer.on(capture_at, lambda _: trainer.sanity_checking or points.append(trainer.capture()))
    trainer.fit(module := Net(), data, make(), ckpt_path=point)
    return outcome(trainer, module), points, data


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_in_a_later_epoch_to_the_same_bits(name):
    wanted = fit(pl.Trainer, STREAMS[name])[0]
    unbroken, points, _ = fit(Trainer, STREAMS[name], capture_at="train_batch.completed")
    assert unbroken == wanted
    assert fit(Trainer, STREAMS[name], points[-3])[0] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("signal", ["train_batch.completed", "train_epoch.completed", "forward.started"])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_from_each_point_and_then_again(name, signal):
    wanted = fit(pl.Trainer, STREAMS[name])[0]
    for point in fit(Trainer, STREAMS[name], capture_at=signal)[1][::2]:
        resumed, later, _ = fit(Trainer, STREAMS[name], point, capture_at="train_batch.completed")
        assert resumed == wanted
    assert not later or fit(Trainer, STREAMS[name], later[0])[0] == wanted


def test_passes_that_are_over_are_not_read_again_if_each_starts_afresh():
    points = fit(Trainer, Restarting, capture_at="train_batch.completed")[1]
    assert fit(Trainer, Restarting, points[9])[2].read == 4


def test_past_the_most_states_only_a_stream_that_needed_them_warns(monkeypatch):
    monkeypatch.setattr(stream, "_MOST_STATES", 1)
    wanted, points, _ = fit(Trainer, Noise, capture_at="train_batch.completed")
    assert fit(Trainer, Noise, points[-2])[0] == wanted
    points = fit(Trainer, Delayed, capture_at="train_batch.completed")[1]
    with pytest.warns(UserWarning, match="Delayed keeps samples that it drew with a generator that training uses too"):
        fit(Trainer, Delayed, points[-2])


def test_a_rewind_of_an_endless_stream_warns():
    (trainer, module), points = build(Trainer, "plain"), []
    trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()))
    trainer.on("train_batch.completed", lambda _: trainer.rewind(points[4]), every=10, once=True)
    with pytest.warns(UserWarning, match="an iterator that can't go back"):
        trainer.fit(module, Slices())
