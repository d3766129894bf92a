"""A loader's length may be wrong or change, and the results are still those of a `for` loop."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import stepwell as sw
from stepwell.strategies import LossScaling
from tests.models import quiet_trainer


class Claiming(IterableDataset):
    """Gives `count` numbers, or without it never ends, and says that it has `length`."""

    def __init__(self, length, count=None, noisy=False):
        self.length, self.count, self.noisy = length, count, noisy

    def __len__(self):
        return self.length

    def __iter__(self):
        for number in itertools.islice(itertools.count(), self.count):
            yield torch.tensor([float(number)]) + (torch.rand(()) if self.noisy else 0)


class Noting(sw.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.epochs, self.validations = nn.Parameter(torch.ones(1)), [], []

    def loss(self, batch):
        return (self.weight * batch - torch.rand(())).square().mean()

    def on_train_epoch_start(self):
        self.epochs.append([])

    def training_step(self, batch, batch_idx):
        self.epochs[-1].append(batch)
        return self.loss(sum(batch) if isinstance(batch, list) else batch)

    def validation_step(self, batch, batch_idx):
        self.validations.append(len(self.epochs[-1]))

    def predict_step(self, batch, batch_idx):
        return batch.flatten().tolist()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    @property
    def counts(self):
        return list(map(len, self.epochs))


def trainer(**flags):
    return quiet_trainer(**{"enable_checkpointing": False, "num_sanity_val_steps": 0, **flags})


def fitted(*loaders, module=None, **flags):
    torch.manual_seed(0)
    trainer(**flags).fit(module := module or Noting(), *loaders)
    return module


def by_hand(batches_of_an_epoch, window):
    torch.manual_seed(0)
    module = Noting()
    (optimizer,), (config,) = module.configure_optimizers()

    def update():
        optimizer.step(), optimizer.zero_grad(), config["scheduler"].step()

    for _ in range(2):
        for count, batch in enumerate(batches_of_an_epoch(), 1):
            (module.loss(batch) / window).backward()
            if count % window == 0:
                update()
        if count % window:
            update()
    return module.weight


@pytest.mark.parametrize(("length", "noisy"), [(2, False), (4, False), (5, True), (6, True), (9, True)])
@pytest.mark.parametrize("window", [1, 3])
def test_training_is_that_of_a_for_loop_whatever_the_length_says(length, noisy, window):
    module = fitted(Claiming(length, 5, noisy), accumulate_grad_batches=window)
    assert module.counts == [5, 5]
    assert torch.equal(module.weight, by_hand(lambda: Claiming(length, 5, noisy), window))


@pytest.mark.parametrize("length", [1, 7, 500])
@pytest.mark.parametrize("wrap", [lambda stream: stream, lambda stream: DataLoader(stream, 1)])
def test_no_prediction_is_dropped(length, wrap):
    assert trainer().predict(Noting(), wrap(Claiming(length, 300))) == [[number] for number in range(300)]


def test_an_iterator_with_too_short_a_length_is_predicted_in_full():
    class Once(Claiming):
        def __iter__(self):
            return self

        def __next__(self):
            return next(numbers)

    numbers = iter(Claiming(0, 4))
    assert trainer().predict(Noting(), Once(2)) == [[0], [1], [2], [3]]


class Shards(IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        return iter(torch.arange(12.0).view(2, 6)[get_worker_info().id])


def test_each_worker_gives_its_own_short_last_batch():
    predictions = trainer().predict(Noting(), DataLoader(Shards(), 4, num_workers=2))
    assert sorted(itertools.chain(*predictions)) == list(range(12))


def test_an_endless_loader_ends_at_its_length_and_the_search_for_its_end_draws_nothing(caplog):
    def epoch():
        stream = iter(Claiming(3, noisy=True))
        yield from itertools.islice(stream, 2)
        yield (next(stream), next(stream))[0]  # The loader is asked once more before its last batch is trained on.

    module = fitted(Claiming(3, noisy=True), limit_train_batches=10)
    assert module.counts == [3, 3]
    assert torch.equal(module.weight, by_hand(epoch, 1))
    assert caplog.text.count("taken to be endless") == 1


def test_an_endless_loader_with_a_state_loses_nothing_to_that_search():
    class Counting(Claiming):
        at = 0

        def __iter__(self):
            while True:
                self.at += 1
                yield torch.tensor(self.at)

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    assert fitted(Counting(2)).epochs == [[1, 2], [4, 5]]


@pytest.mark.parametrize(
    ("length", "limit", "count"), [(4, 3, 3), (4, 4, 4), (4, 5, 5), (4, 9, 6), (4, 0.5, 2), (20, 0.5, 6), (20, 9, 6)]
)
def test_a_limit_counts_real_batches_and_a_fraction_goes_by_the_length(length, limit, count):
    module = fitted(Claiming(length, 6), limit_train_batches=limit, accumulate_grad_batches=4)
    assert module.counts == [count] * 2
    assert module.trainer.global_step == 2 * -(-count // 4)


@pytest.mark.parametrize("length", [3, 4, 9])
@pytest.mark.parametrize(("interval", "expected"), [(1.0, [4]), (2, [2, 4])])
def test_each_validation_comes_once(length, interval, expected):
    assert fitted(Claiming(length, 4), [0], val_check_interval=interval, max_epochs=1).validations == expected


def test_loaders_side_by_side_end_with_the_one_that_is_really_longest():
    module = fitted([DataLoader(Claiming(2, 5), None), DataLoader(Claiming(7, 2), None)], max_epochs=1)
    assert [[int(each) for each in pair] for pair in module.epochs[0]] == [[0, 0], [1, 1], [2, 0], [3, 1], [4, 0]]


class Resizing(Noting):
    def __init__(self, sizes):
        super().__init__()
        self.sizes, self.pool = sizes, [1.0] * sizes[0]

    def on_train_epoch_end(self):
        self.pool[:] = [1.0] * self.sizes[self.current_epoch + 1]


@pytest.mark.parametrize(("limit", "counts"), [(1.0, [4, 8, 2]), (0.5, [2, 4, 1]), (6, [4, 6, 2])])
@pytest.mark.parametrize("wrap", [lambda loader: loader, sw.data.SeededLoader])
def test_a_dataset_may_grow_and_shrink(limit, counts, wrap):
    module = Resizing([4, 8, 2, 0])
    fitted(wrap(DataLoader(module.pool, shuffle=True)), module=module, limit_train_batches=limit, max_epochs=3)
    assert module.counts == counts


def test_a_dataset_that_has_shrunk_to_nothing_ends_training_with_a_warning():
    module = Resizing([2, 0, 0])
    with pytest.warns(UserWarning, match="empty in epoch 1"):
        fitted(DataLoader(module.pool, shuffle=True), module=module, max_epochs=-1)
    assert module.counts == [2, 0]


def numbers(start, stop):
    return (torch.tensor([float(number)]) for number in range(start, stop))


def test_a_new_iterator_starts_at_its_beginning():
    module, own = Noting(), trainer(max_steps=2, max_epochs=1)
    own.fit(module, numbers(0, 9))
    own.fit_loop.max_steps = 4
    own.fit(module, numbers(10, 19))
    assert list(itertools.chain(*module.epochs)) == [0, 1, 10, 11]
    assert [own.predict(module, numbers(start, start + 2)) for start in (0, 5)] == [[[0], [1]], [[5], [6]]]


def test_the_same_iterator_goes_on_with_the_batch_that_was_read_ahead():
    module, own, same = Noting(), trainer(max_steps=2, max_epochs=1), numbers(0, 9)
    own.fit(module, same)
    own.fit_loop.max_steps = 4
    own.fit(module, same)
    assert list(itertools.chain(*module.epochs)) == [0, 1, 2, 3]


class Epochs(IterableDataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield torch.tensor(float(self.epoch))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_stream_is_told_the_epoch(options):
    assert fitted(DataLoader(Epochs(), **options)).epochs == [[0], [1]]


@pytest.mark.parametrize("wrap", [lambda stream: stream, DataLoader])
def test_a_hook_has_the_last_word_on_a_streams_epoch(wrap):
    class Choosing(Noting):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            stream.set_epoch(10 + stream.epoch)

    stream = Epochs()
    assert fitted(wrap(stream), module=Choosing()).epochs == [[10], [11]]


def test_the_loss_scale_hears_of_an_update_after_an_unannounced_end():
    own = trainer(precision=16, accumulate_grad_batches=2, max_epochs=1)
    module = Noting()
    module.loss = lambda batch: (module.weight * batch * torch.inf).sum()
    own.fit(module, Claiming(9, 3))
    assert own.find_plugin(LossScaling).scale == 2.0**14  # Halved by each of the two updates.
