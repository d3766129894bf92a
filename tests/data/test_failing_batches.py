"""A batch that raises keeps its turn, so that a run can pass over it, try it again, and resume after it."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from tests.data.test_sample_indices import Echo
from tests.models import Boom, quiet_trainer


class Corrupt(Dataset):
    def __init__(self, *bad, draws=True):
        self.bad, self.draws = set(bad), draws

    def __len__(self):
        return 7

    def __getitem__(self, index):
        value = index + (torch.rand(()) / 2 if self.draws else torch.zeros(()))
        if index in self.bad:
            raise Boom
        return value


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return map(self.items.__getitem__, range(7))


class Generating(Stream):
    def __iter__(self):
        yield from super().__iter__()


LOADERS = {
    "plain": lambda *bad: DataLoader(Corrupt(*bad)),
    "stream": lambda *bad: DataLoader(Stream(Corrupt(*bad))),
}
SLOW_LOADERS = {
    "seeded": lambda *bad: sw.data.SeededLoader(DataLoader(Corrupt(*bad))),
    "torchdata": lambda *bad: StatefulDataLoader(Corrupt(*bad)),
    "workers": lambda *bad: DataLoader(Corrupt(*bad), num_workers=2),
    "stream in a worker": lambda *bad: DataLoader(Stream(Corrupt(*bad)), num_workers=1),
    "torchdata workers": lambda *bad: StatefulDataLoader(Corrupt(*bad, draws=False), num_workers=1),
}
NAMES = [*LOADERS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_LOADERS)]
LOADERS |= SLOW_LOADERS


def fit(loader, prepare, stop=None, path=None):
    """Each batch that was trained on, with a number that was drawn after it."""
    torch.manual_seed(0 if path is None else 1)
    trainer, seen = quiet_trainer(max_epochs=1, resume="strict"), []
    trainer.on("train_batch.processed", lambda event: seen.append((event.batch.item(), torch.rand(()).item())))
    for signal in ("train_batch.completed", "skip.completed"):
        trainer.on(signal, lambda _: trainer.suspend(), when=lambda event: event.batch_idx == stop)
    prepare(trainer)
    trainer.fit(Echo(), loader, ckpt_path=path)
    if stop is not None:
        trainer.save_checkpoint("cut.ckpt")
    return seen


def skipping(*indices):
    def prepare(trainer):
        trainer.on("fetch.failed", lambda _: pytest.fail("A skipped batch has failed."))
        for index in indices:
            trainer.skip_batch(0, index)

    return prepare


def catching(trainer):
    def go_on(event, work):
        while True:
            try:
                return work()
            except Boom:
                pass

    trainer.bus.around("fetch", go_on)


@pytest.mark.parametrize("name", NAMES)
def test_a_skipped_batch_that_raises_is_like_one_that_does_not_also_after_a_resume(name):
    make, bad = LOADERS[name], (0, 2, 3, 6)
    expected = fit(make(), skipping(*bad))
    assert [int(value) for value, _ in expected] == [1, 4, 5]
    assert fit(make(*bad), skipping(*bad)) == expected
    for stop in (0, 1, 3, 4, 5):
        assert fit(make(*bad), skipping(*bad), stop) + fit(make(*bad), skipping(), path="cut.ckpt") == expected, stop


@pytest.mark.parametrize("name", NAMES)
def test_a_wrapper_that_catches_the_error_gets_the_next_batch_and_resumes_exactly(name):
    make, bad = LOADERS[name], (1, 2, 6)
    expected = fit(make(*bad), catching)
    assert [int(value) for value, _ in expected] == [0, 3, 4, 5]
    for stop in range(3):
        assert fit(make(*bad), catching, stop) + fit(make(*bad), catching, path="cut.ckpt") == expected, stop


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [0, 3, 6])
def test_a_rewind_from_a_failed_fetch_fetches_that_batch_again(name, bad):
    loader, failures = LOADERS[name](bad), []

    def repair(event):
        failures.append((event.batch_idx, event.sample_indices))
        if len(failures) == 2:
            getattr(loader.dataset, "items", loader.dataset).bad.clear()
        event.trainer.rewind()

    assert fit(loader, lambda trainer: trainer.on("fetch.failed", repair)) == fit(LOADERS[name](), skipping())
    assert failures == [(bad, None if "stream" in name else [bad])] * 2


def test_combined_loaders_stay_in_step():
    trainer, seen = quiet_trainer(max_epochs=1), []
    trainer.skip_batch(0, 2)
    trainer.on("train_batch.ready", lambda event: seen.append([int(part) for part in event.batch]))
    trainer.fit(Echo(), [DataLoader(Corrupt(2)), DataLoader(Corrupt())])
    assert seen == [[index, index] for index in (0, 1, 3, 4, 5, 6)]


def test_a_generator_that_has_raised_ends_its_pass_with_a_warning():
    with pytest.warns(UserWarning, match="can't go on after it has raised"):
        assert len(fit(DataLoader(Generating(Corrupt(3))), skipping(3))) == 3


def test_a_replay_that_meets_a_new_error_says_so():
    fit(LOADERS["stream"](), skipping(), stop=4)
    with pytest.raises(sw.MisconfigurationException, match="have raised than before"):
        fit(LOADERS["stream"](2), lambda _: None, path="cut.ckpt")
    with pytest.raises(Boom):
        fit(DataLoader(Generating(Corrupt(2))), lambda _: None, path="cut.ckpt")


def test_an_iterator_that_has_raised_can_skip_that_batch_exactly_but_cannot_give_it_again():
    def skip_it(event):
        event.trainer.skip_batch(0, event.batch_idx)
        event.trainer.rewind()

    found = fit(iter(Stream(Corrupt(3))), lambda trainer: trainer.on("fetch.failed", skip_it))
    assert found == fit(iter(Stream(Corrupt())), skipping(3))
    with pytest.raises(sw.MisconfigurationException, match="can't give that batch again"):
        fit(iter(Stream(Corrupt(3))), lambda trainer: trainer.on("fetch.failed", lambda _: trainer.rewind(), once=True))
