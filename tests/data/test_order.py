"""Whatever decides the order of the data, a resume is exact or says that it isn't."""

import itertools
import random
import tempfile

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from stepwell.data import SeededLoader
from tests.data.test_lengths import Claiming, Noting, Resizing
from tests.models import Boom, boom, quiet_trainer

ROWS = torch.arange(8.0).view(8, 1)
GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(0), lambda own: torch.rand((), generator=own).item()),
    "python": (lambda: random.Random(0), lambda own: own.gauss(0, 1)),
    "RandomState": (lambda: np.random.RandomState(0), lambda own: own.randn()),
    "Generator": (lambda: np.random.default_rng(0), lambda own: own.random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox(0)), lambda own: own.random()),
}


class Drawing:
    def __init__(self, kind):
        make, self.draw = GENERATORS[kind]
        self.own = make()

    def __call__(self):
        return self.draw(self.own)


class Shuffling(Sampler):
    """Gives NumPy's integers, in an order that `draw` decides."""

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        yield from np.argsort([self.draw() for _ in ROWS])


class Augmented(Dataset):
    def __init__(self, draw):
        self.transforms = [draw]

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + self.transforms[0]()


class Buffered(IterableDataset):
    """Shuffles through a buffer, which its state leaves out."""

    def __init__(self):
        self.read = self.first = self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.read, self.first = self.first, 0
        return self.shuffled(random.Random(self.epoch), [])

    def shuffled(self, own, buffer):
        while self.read < len(ROWS) or buffer:
            while self.read < len(ROWS) and len(buffer) < 3:
                buffer.append(ROWS[self.read])
                self.read += 1
            yield buffer.pop(own.randrange(len(buffer)))

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.first = state["read"]


def fit(make, folder, stop=None, module=Noting, validation=None, **flags):
    """The weight after a run, which goes on from `folder`, and is suspended after `stop` batches."""
    torch.manual_seed(0)
    module, flags = module(), {"resume": "strict", "enable_checkpointing": False, "auto_save": True, **flags}
    trainer = quiet_trainer(default_root_dir=folder, **flags)
    done = trainer.fit_loop.epoch_loop.batch_progress.total
    trainer.on("train_batch.completed", lambda _: trainer.suspend(), when=lambda _: done.completed == stop)
    trainer.fit(module, make(module), validation and validation(), ckpt_path="auto")
    return module.weight


def resumed(make, stop, **options):
    fit(make, folder := tempfile.mkdtemp(dir="."), stop, **options)
    return fit(make, folder, **options)


def assert_exact(make, stops, **options):
    expected = fit(make, "unbroken", **options)
    assert [stop for stop in stops if not torch.equal(resumed(make, stop, **options), expected)] == []


@pytest.mark.parametrize("kind", GENERATORS)
def test_the_own_generators_of_a_sampler_and_a_transform_are_saved(kind):
    assert_exact(lambda _: DataLoader(Augmented(Drawing(kind)), 2, sampler=Shuffling(Drawing(kind))), [4, 6])


@pytest.mark.parametrize("wrap", ["seeded", "torchdata"])
def test_a_samplers_generator_is_saved_where_the_loaders_state_leaves_it_out(wrap):
    def make(_):
        loader = (DataLoader if wrap == "seeded" else StatefulDataLoader)(ROWS, 2, sampler=Shuffling(Drawing("python")))
        return SeededLoader(loader) if wrap == "seeded" else loader

    assert_exact(make, [2, 4, 5, 7])


def test_a_validation_leaves_a_datasets_own_generator_to_run_on():
    module, seen, expected = Noting(), [], Drawing("Generator")
    module.validation_step = lambda batch: seen.append(batch.item())
    trainer = quiet_trainer(limit_val_batches=1, num_sanity_val_steps=1, enable_checkpointing=False)
    trainer.fit(module, [ROWS], DataLoader(Augmented(Drawing("Generator"))))
    assert seen == pytest.approx([expected() for _ in range(3)])


def hidden_in_a_closure():
    own = np.random.default_rng(0)
    return DataLoader(ROWS, 2, sampler=Shuffling(lambda: own.random()))


class InPlace(Shuffling):
    def __init__(self):
        self.order = list(range(len(ROWS)))

    def __iter__(self):
        random.Random(0).shuffle(self.order)
        return iter(self.order)


class CountingPasses(IterableDataset):
    passes = 0

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(ROWS.numpy(), self.passes))


@pytest.mark.parametrize("stop", [4, 6])
@pytest.mark.parametrize(
    "make",
    [
        hidden_in_a_closure,
        lambda: DataLoader(ROWS, 2, sampler=InPlace()),
        lambda: DataLoader(CountingPasses(), 2),
    ],
)
def test_an_order_that_cannot_be_saved_is_refused_within_an_epoch_and_between_two(make, stop):
    with pytest.raises(sw.MisconfigurationException, match="rests on something unsaved"):
        resumed(lambda _: make(), stop)


def test_a_sampler_that_only_remembers_its_last_order_is_no_cause_for_alarm():
    class Remembering(InPlace):
        def __iter__(self):
            self.order = torch.randperm(len(ROWS)).tolist()
            return iter(self.order)

    assert_exact(lambda _: DataLoader(ROWS, 2, sampler=Remembering()), [4, 6])


@pytest.mark.parametrize("limit", [1.0, 3])
def test_a_seeded_loader_may_cycle_beside_a_longer_one(limit):
    def make(_):
        return [SeededLoader(DataLoader(rows, 2, shuffle=True), len(rows)) for rows in (ROWS, ROWS[:4])]

    assert_exact(make, range(1, 6), limit_train_batches=limit)


def test_a_stream_that_drops_its_shuffle_buffer_is_replayed():
    assert_exact(lambda _: StatefulDataLoader(Buffered(), 2), range(1, 8))


def test_such_a_stream_is_refused_if_a_replay_does_not_help():
    seeds = itertools.count()

    class Unseeded(Buffered):
        def shuffled(self, own, buffer):
            return super().shuffled(random.Random(next(seeds)), buffer)

    with pytest.raises(sw.MisconfigurationException, match=r"state_dict doesn't lead back.*shuffle buffer"):
        resumed(lambda _: StatefulDataLoader(Unseeded(), 2), 2)


def test_a_sound_state_costs_one_batch_and_no_replay():
    loaded = []
    make = lambda _: StatefulDataLoader(ROWS, 1, collate_fn=lambda rows: loaded.append(rows[0]) or rows[0])  # noqa: E731
    fit(make, "run", 6, max_epochs=1)
    loaded.clear()
    fit(make, "run", max_epochs=1)
    assert loaded == [5, 6, 7]


@pytest.mark.parametrize(("length", "count"), [(2, 5), (7, 5), (5, None)])
def test_a_wrong_length_resumes_exactly(length, count):
    assert_exact(lambda _: Claiming(length, count, noisy=True), [1, 2, 4, 5, 8], accumulate_grad_batches=3)


@pytest.mark.parametrize(
    "signal",
    ["fetch.processed", "forward.ready", "closure.processed", "optimizer_step.completed", "scheduler_step.completed"],
)
def test_a_failure_in_the_update_after_an_unannounced_end_resumes_exactly(signal):
    make, flags = lambda _: Claiming(9, 3, noisy=True), {"accumulate_grad_batches": 2}

    class Failing:
        def attach(self, runtime):
            done = runtime.fit_loop.epoch_loop.batch_progress.total
            runtime.on(signal, boom, when=lambda _: done.completed == 3)

    with pytest.raises(Boom):
        fit(make, "run", plugins=[Failing()], **flags)
    assert torch.equal(fit(make, "run", **flags), fit(make, "unbroken", **flags))


class Growing(Resizing):
    def __init__(self):
        super().__init__([2, 4, 6, 8])


class Keeping(Growing):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["pool"] = list(self.pool)

    def on_load_checkpoint(self, checkpoint):
        self.pool[:] = checkpoint["pool"]


def test_a_grown_dataset_resumes_exactly_if_it_is_saved_and_is_refused_if_not():
    assert_exact(lambda module: DataLoader(module.pool, shuffle=True), [2, 3, 6], module=Keeping, max_epochs=3)
    with pytest.raises(sw.MisconfigurationException, match="length of the training data was 4 and is now 2"):
        resumed(lambda module: DataLoader(module.pool), 3, module=Growing, max_epochs=3)
