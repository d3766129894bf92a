import logging
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

import stepwell as sw
from stepwell.data import SeededLoader
from stepwell_runtime.data import resumable_loader
from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer
from tests.recovery.runs import Samples, Stream, noise


def epochs(loader, count=2):
    return [torch.cat(list(loader)) for _ in range(count)]


@pytest.mark.parametrize("size", [1, 2, 7, 16, 17, 1000])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_shuffled_epoch_has_each_sample_once(size, drop_last):
    seeded = SeededLoader(DataLoader(range(size), 3, shuffle=True, drop_last=drop_last))
    indices = [index for batch in seeded for index in batch.tolist()]
    assert len(set(indices)) == len(indices) == size - drop_last * (size % 3)
    assert set(indices) <= set(range(size))


def test_the_order_is_evenly_random():
    seeded = SeededLoader(DataLoader(range(5), 5, shuffle=True))
    starts = Counter(tuple(epoch[:2].tolist()) for epoch in epochs(seeded, 2000))
    assert len(starts) == 20 and all(65 < count < 135 for count in starts.values())


@pytest.mark.parametrize("order", [{"shuffle": True}, {}, {"sampler": WeightedRandomSampler([1, 2, 3], 6)}])
def test_batches_depend_on_seed_and_epoch_but_not_on_workers_or_global_generators(order):
    first = epochs(SeededLoader(DataLoader(Samples(), 2, **order), seed=1))
    noise()
    second = epochs(SeededLoader(DataLoader(Samples(), 2, num_workers=2, **order), seed=1))
    other = epochs(SeededLoader(DataLoader(Samples(), 2, **order), seed=2))
    assert all(map(torch.equal, first, second))
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[0], other[0])


def test_loading_leaves_the_global_generators_alone():
    sw.seed_everything(0)
    expected = noise()
    sw.seed_everything(0)
    epochs(SeededLoader(DataLoader(Samples(), 2, shuffle=True)))
    assert noise() == expected


def test_any_batch_of_a_huge_epoch_is_reached_without_going_through_the_others():
    class Huge(Dataset):
        def __len__(self):
            return 10**15

        def __getitem__(self, index):
            return index

    seeded = SeededLoader(DataLoader(Huge(), 2, shuffle=True))
    seeded.load_state_dict({"epoch": 3, "index": 10**14})
    batches = iter(seeded)
    next(batches)
    state, following = seeded.state_dict(), next(batches)
    seeded.load_state_dict(state)
    assert state == {"epoch": 3, "index": 10**14 + 1} and torch.equal(next(iter(seeded)), following)


def test_its_workers_end_with_the_run():
    import multiprocessing

    before = set(multiprocessing.active_children())
    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 1).fit(Regressor(), SeededLoader(loader(num_workers=1, persistent_workers=True)))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("wrapped", [[1, 2], DataLoader(Stream())])
def test_what_has_no_indices_is_refused(wrapped):
    with pytest.raises(sw.MisconfigurationException, match="dataset with indices"):
        SeededLoader(wrapped)


def test_a_long_replay_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(resumable_loader, "_REPORT_SECONDS", -1)
    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 3).fit(Regressor(), list(loader()))
    with caplog.at_level(logging.INFO, "stepwell"):
        quiet_trainer().fit(Regressor(), list(loader()), ckpt_path="auto")
    assert "batch 2 of 3" in caplog.text
