"""A rewind takes back loaders that have moved on, or says that it can't."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from tests.data.test_sample_indices import Echo
from tests.models import quiet_trainer
from tests.recovery.runs import DATA, DATA_IN_WORKERS, Counting, Samples


class Walking:
    """An iterator with a state, and a dataset whose items depend on how many were loaded before."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return torch.tensor(self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class WalkingItems(Walking):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return next(self)


class Rotating:
    """A sampler whose order rests on a count that nothing saves."""

    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 10

    def __iter__(self):
        self.passes += 1
        return iter([(index + self.passes) % 10 for index in range(10)])


LOADERS = {
    **DATA,
    "set_epoch": lambda: DataLoader(Samples(), 2, sampler=DistributedSampler(range(10), 1, 0)),
    "iterator with a state": Walking,
    "dataset with a state": lambda: StatefulDataLoader(WalkingItems()),
}
#: A signal, and how many times it has been sent.
START, EARLY, END_OF_FIRST = ("train.started", 1), ("train_batch.completed", 1), ("train_epoch.completed", 1)
SECOND, MIDDLE, LATE = ("train_epoch.started", 2), ("train_batch.completed", 6), ("train_batch.completed", 9)
TRIPS = [(START, MIDDLE), (EARLY, ("train_batch.completed", 3)), (EARLY, LATE), (END_OF_FIRST, LATE), (MIDDLE, LATE)]
MORE_TRIPS = [(("fetch.ready", 1), EARLY), (("train_batch.ready", 1), LATE), (SECOND, LATE), (MIDDLE, MIDDLE)]


class Recording(Echo):
    """Its buffer depends on every batch, and on the generators."""

    def __init__(self, make):
        super().__init__()
        self.make = make
        self.register_buffer("trail", torch.zeros((), dtype=torch.float64))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        self.trail = self.trail * 0.9 + sum(part.sum() for part in parts) + torch.rand(())

    def train_dataloader(self):
        return self.make(self)


def fit(make, to=None, at=None, prepare=None, **flags):
    sw.seed_everything(0)
    trainer, points, arrivals = quiet_trainer(max_epochs=3, limit_train_batches=4, **flags), [], []
    if prepare is not None:
        prepare(trainer)
    if to is not None:
        on_nth(trainer, to, lambda: points.append(trainer.capture()))
        on_nth(trainer, at, lambda: trainer.rewind(points[0]))
    trainer.on("rewound", arrivals.append)
    trainer.fit(module := Recording(make))
    assert len(arrivals) == (to is not None)
    return module.trail.item()


def on_nth(trainer, moment, action):
    heard = []

    def count(event):
        heard.append(event.name)
        if len(heard) == moment[1]:
            action()

    trainer.on(moment[0], count, durable=True, order=sw.Order.REPORT)


def check(make, trips, **options):
    expected = fit(make, **options)
    assert [trip for trip in trips if fit(make, *trip, resume="strict", **options) != expected] == []


@pytest.mark.parametrize("name", ["own state", "torchdata", "iterator with a state"])
def test_a_loader_with_a_state_goes_back_to_before_its_first_batch(name):
    check(lambda _: LOADERS[name](), TRIPS[:1])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LOADERS, *DATA_IN_WORKERS])
def test_each_kind_of_loader_goes_back_to_every_kind_of_moment_and_leaves_no_worker(name):
    before = set(multiprocessing.active_children())
    check(lambda _: {**LOADERS, **DATA_IN_WORKERS}[name](), TRIPS + MORE_TRIPS)
    assert set(multiprocessing.active_children()) <= before


def new_data(module):
    return DataLoader(torch.rand(8) + module.current_epoch, 2, shuffle=True)


RELOADED = {
    "drawn": new_data,
    "own state": lambda _: Counting(),
    "own generator": lambda _: DATA["own generator"](),
    "torchdata": lambda _: DATA["torchdata"](),
    "persistent": lambda _: DATA_IN_WORKERS["persistent"](),
}


@pytest.mark.parametrize("every", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["drawn", *(pytest.param(name, marks=pytest.mark.slow) for name in [*RELOADED][1:])])
def test_loaders_that_were_reloaded_since_are_asked_for_as_they_were(name, every):
    check(RELOADED[name], [*TRIPS, (SECOND, LATE)], reload_dataloaders_every_n_epochs=every)


@pytest.mark.parametrize("name", ["drawn", pytest.param("own state", marks=pytest.mark.slow)])
def test_so_are_those_that_the_user_has_reloaded(name):
    def prepare(trainer):
        trainer.on("train_epoch.processed", lambda _: trainer.data.reload())

    check(RELOADED[name], [*TRIPS, (("train_batch.completed", 4), LATE)], prepare=prepare)


@pytest.mark.parametrize(
    ("make", "to", "reason"),
    [
        (lambda: iter(torch.arange(99)), START, "only once"),
        (lambda: iter(torch.arange(99)), EARLY, "only once"),
        (lambda: DataLoader(Samples(), 2, sampler=Rotating()), START, "something unsaved"),
        (lambda: DataLoader(Samples(), 2, sampler=Rotating()), EARLY, "something unsaved"),
        pytest.param(
            lambda: DataLoader(Samples(), 2, num_workers=1, persistent_workers=True),
            MIDDLE,
            "persistent workers draw",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_one_warning_says_what_cannot_go_back(make, to, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        fit(lambda _: make(), to, LATE)
    assert sum("same bits" in str(each.message) for each in caught) == 1


@pytest.mark.slow
def test_a_rewind_leaves_alone_a_loader_that_has_not_moved():
    def make(module):
        return DataLoader(Samples(), 2, num_workers=1, persistent_workers=True)

    def prepare(trainer):
        trainer.on("train_batch.ready", lambda _: workers.update(multiprocessing.active_children()))

    workers, expected = set(), fit(make)
    assert fit(make, MIDDLE, MIDDLE, resume="strict", prepare=prepare) == expected
    assert len(workers - set(multiprocessing.active_children())) == 1
