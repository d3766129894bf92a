import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

import stepwell as sw
from stepwell.callbacks import BasePredictionWriter
from tests.callbacks.helpers import fail_at, trainer
from tests.models import Boom

DATA = torch.arange(7) * 10


class Tenth(sw.Module):
    """Predicts each item's index."""

    def forward(self, batch):
        return (batch // 10).reshape(-1).tolist()


class Writer(BasePredictionWriter):
    def __init__(self, write_interval="batch_and_epoch"):
        super().__init__(write_interval)
        self.batches, self.epochs = [], []

    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        self.batches.append((prediction, batch_indices, batch.numel(), batch_idx, dataloader_idx))

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.epochs.append((predictions, batch_indices))


def test_predict_calls_the_module_and_returns_a_list_per_loader():
    loader = DataLoader(DATA, 4)
    assert trainer().predict(Tenth(), loader) == [[0, 1, 2, 3], [4, 5, 6]]
    assert trainer().predict(Tenth(), [loader, DataLoader(DATA[:1])]) == [[[0, 1, 2, 3], [4, 5, 6]], [[0]]]
    assert trainer().predict(Tenth(), loader, return_predictions=False) is None


def test_a_prediction_of_none_gives_a_warning():
    (module := Tenth()).forward = lambda batch: None
    with pytest.warns(UserWarning, match="returned None"):
        assert trainer().predict(module, DataLoader(DATA, 7)) == [None]


@pytest.mark.parametrize("interval", ["batch", "epoch", "batch_and_epoch"])
def test_a_writer_hears_batches_and_epochs_even_if_nothing_is_returned(interval):
    loaders = [DataLoader(DATA, 4), DataLoader(DATA[:1])]
    trainer(writer := Writer(interval)).predict(Tenth(), loaders, return_predictions=False)
    first, second, everything = [0, 1, 2, 3], [4, 5, 6], [[[0, 1, 2, 3], [4, 5, 6]], [[0]]]
    batches = [(first, first, 4, 0, 0), (second, second, 3, 1, 0), ([0], [0], 1, 0, 1)]
    assert writer.batches == (batches if "batch" in interval else [])
    assert writer.epochs == ([(everything, everything)] if "epoch" in interval else [])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2, "shuffle": True},
        {"batch_size": 2, "shuffle": True, "num_workers": 2, "persistent_workers": True},
        {"batch_size": 2, "shuffle": True, "num_workers": 1, "in_order": False},
        {"batch_sampler": [[6, 0], [3], [1, 1], [2]]},
        {"batch_size": None, "shuffle": True},
        {"batch_size": None, "sampler": BatchSampler(RandomSampler(DATA), 2, False)},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_indices_are_the_datasets_and_the_loader_is_left_as_it_was(options):
    loader = DataLoader(DATA, **options)
    before = dict(vars(loader))
    list(loader)
    writers = Writer(), Writer()
    returned = trainer(*writers, limit_predict_batches=3).predict(Tenth(), [loader, loader])
    assert [len(batches) for batches in returned] == [3, 3]
    assert [writer.epochs for writer in writers] == [[(returned, returned)]] * 2
    assert all(vars(loader)[name] is value for name, value in before.items())


def test_a_writer_changes_neither_the_order_nor_a_loader_that_fails():
    loader, orders = DataLoader(DATA, 2, shuffle=True), []
    sampler = loader.batch_sampler
    for callbacks in ([], [Writer()]):
        torch.manual_seed(3)
        orders.append(trainer(*callbacks).predict(Tenth(), loader))
    assert orders[0] == orders[1]
    with pytest.raises(Boom):
        fail_at(trainer(Writer()), "predict_batch.started", 2).predict(Tenth(), loader)
    assert loader.batch_sampler is sampler


def test_an_iterable_dataset_has_no_indices():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(DATA)

    trainer(writer := Writer()).predict(Tenth(), DataLoader(Stream(), 4))
    assert writer.epochs == [([[[0, 1, 2, 3], [4, 5, 6]]], [[[], []]])]


def test_an_unknown_interval_or_a_missing_method_is_refused():
    with pytest.raises(sw.MisconfigurationException, match="'step'"):
        Writer("step")
    with pytest.raises(sw.MisconfigurationException, match="write_on_epoch_end"):
        trainer(BasePredictionWriter("epoch")).predict(Tenth(), DataLoader(DATA))
