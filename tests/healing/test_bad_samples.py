"""A run that meets a sample it can't load ends with the bits of one that was told to skip that batch."""

import os
import signal
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from stepwell.data import SeededLoader
from stepwell.healing import BudgetSpentError, SkipBadSamples
from tests.models import Regressor, loader, quiet_trainer


def sample(index, bad, once):
    """A fault that is there only `once` is noted in a file, which workers share."""
    noise = torch.randn(4)
    if index in bad and not (once and Path("failed").exists()):
        Path("failed").touch()
        if once == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(f"unreadable {index}")
    return noise + index / 12, torch.ones(2)


class Samples(Dataset):
    def __init__(self, bad=(), once=False):
        self.bad, self.once = bad, once

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return sample(index, self.bad, self.once)


class Stream(IterableDataset):
    __init__ = Samples.__init__

    def __iter__(self):
        return map(partial(sample, bad=self.bad, once=self.once), range(12))


class Generator(Stream):
    def __iter__(self):
        yield from super().__iter__()


LOADERS = {
    "plain": lambda *args: DataLoader(Samples(*args), 3, shuffle=True),
    "workers": lambda *args: DataLoader(Samples(*args), 3, shuffle=True, num_workers=1),
    "seeded": lambda *args: SeededLoader(DataLoader(Samples(*args), 3, shuffle=True)),
    "unbatched": lambda *args: DataLoader(Samples(*args), None),
    "stream": lambda *args: DataLoader(Stream(*args), 3),
    "generator": lambda *args: DataLoader(Generator(*args), 3),
    "two": lambda *args: {"other": loader(), "main": DataLoader(Samples(*args), 3)},
}


class Noisy(Regressor):
    def forward(self, inputs):
        return self.layer(torch.dropout(inputs, 0.25, self.training))

    def loss(self, batch):
        return super().loss(batch["main"] if isinstance(batch, dict) else batch)


def fit(data, *plugins, skipping=(), **flags):
    torch.manual_seed(0)
    module = Noisy()
    trainer = quiet_trainer(enable_checkpointing=False, limit_val_batches=0, plugins=list(plugins), **flags)
    for place in skipping:
        trainer.skip_batch(*place)
    rewinds = []
    trainer.on("rewound", rewinds.append)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        trainer.fit(module, data)
    trainer.warned, trainer.rewinds = [str(each.message) for each in warned], len(rewinds)
    return trainer, torch.cat([each.flatten() for each in module.parameters()])


@pytest.mark.parametrize("window", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("kind", [each for each in LOADERS if each != "generator"])
def test_a_healed_run_equals_one_that_was_told_to_skip(kind, window):
    healed, weights = fit(LOADERS[kind]({4}), SkipBadSamples(), accumulate_grad_batches=window)
    assert [epoch for epoch, _ in healed.skipped_batches] == [0, 1]
    _, told = fit(LOADERS[kind]({4}), skipping=healed.skipped_batches, accumulate_grad_batches=window)
    assert torch.equal(weights, told)
    assert [(each["epoch"], each["batch_idx"]) for each in healed.incidents] == healed.skipped_batches
    assert [each["action"] for each in healed.incidents] == ["skipped"] * 2
    assert len(healed.warned) == 2 and all("OSError: unreadable 4." in each for each in healed.warned)
    if kind != "stream":
        assert all(each["bad_samples"] == [4] and 4 in each["sample_indices"] for each in healed.incidents)
        assert "sample 4 " in healed.warned[0] and not healed.rewinds


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=[pytest.mark.slow] * (each == "workers")) for each in LOADERS]
)
def test_a_fault_that_does_not_recur_costs_no_batch(kind):
    healed, weights = fit(LOADERS[kind]({4}, True), SkipBadSamples())
    assert torch.equal(weights, fit(LOADERS[kind]())[1])
    assert ([each["action"] for each in healed.incidents], healed.skipped_batches) == (["retried"], [])
    assert len(healed.warned) == 1


@pytest.mark.slow
def test_a_worker_that_is_killed_is_started_again():
    healed, weights = fit(DataLoader(Samples({0}, "dies"), 3, num_workers=1), SkipBadSamples())
    assert torch.equal(weights, fit(DataLoader(Samples(), 3, num_workers=1))[1])
    assert [each["action"] for each in healed.incidents] == ["retried"]


class OnlyInWorkers(Samples):
    def __getitem__(self, index):
        assert get_worker_info().dataset.opened
        return super().__getitem__(index)


def open_files(worker):
    get_worker_info().dataset.opened = True


def test_a_dataset_that_works_only_in_workers_has_its_sample_named():
    data = DataLoader(OnlyInWorkers({9, 11}), 3, num_workers=1, worker_init_fn=open_files)
    healed, _ = fit(data, SkipBadSamples(), max_epochs=1)
    assert (healed.skipped_batches, healed.incidents[0]["bad_samples"]) == ([(0, 3)], [9, 11])


def test_a_generator_that_has_ended_fails_the_run_instead_of_losing_its_rest():
    with pytest.raises(OSError, match="unreadable 4") as raised:
        fit(LOADERS["generator"]({4}), SkipBadSamples())
    assert "can't go on after it has raised" in "".join(raised.value.__notes__)


@pytest.mark.parametrize(
    ("limits", "bad", "said"),
    [
        ({}, range(12), "No batch of epoch 0"),
        ({"max_in_a_row": 1}, {3, 6}, "max_in_a_row=1"),
        ({"max_per_epoch": 1}, {0, 6}, "max_per_epoch=1"),
    ],
)
def test_a_loader_that_fails_too_often_ends_the_run(limits, bad, said):
    with pytest.raises(BudgetSpentError, match=f"(?s){said}.*What was tried.*unreadable"):
        fit(DataLoader(Samples(bad), 3), SkipBadSamples(**limits))


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_an_evaluation_tries_again_and_never_skips(method):
    trainer, sizes = quiet_trainer(heal=True), []
    trainer.on("forward.ready", lambda event: sizes.append(len(event.batch[0])))
    with pytest.warns(UserWarning, match="retried"):
        getattr(trainer, method)(Regressor(), DataLoader(Samples({4}, True), 3))
    assert sizes == [3] * 4
    with pytest.raises(OSError, match="unreadable 4") as raised:
        getattr(trainer, method)(Regressor(), DataLoader(Samples({4}), 3))
    assert "sample 4 raised" in "".join(raised.value.__notes__)
