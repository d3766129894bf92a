"""A Hugging Face stream gives the batches that it gives in a plain loop, and goes back to any of them at once."""

import multiprocessing
import random
import shutil
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from stepwell_runtime.data.hugging_face import bookmarks, shuffle, tracker
from tests.data.test_rewinding import on_nth
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.models import Boom, boom, fail_at, quiet_trainer

REPLAYED = "is read again from the start"
ROWS_READ = multiprocessing.Value("i", 0)


def rows(shards, size):
    for shard in shards:
        for number in range(shard * size, shard * size + size):
            with ROWS_READ.get_lock():
                ROWS_READ.value += 1
            yield {"x": float(number)}


def generated(shards=4, size=15):
    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(shards)), "size": size})


def tables(shards=4, size=60):
    return datasets.Dataset.from_dict({"x": list(map(float, range(size)))}).to_iterable_dataset(num_shards=shards)


def mixed(stream, **options):
    return stream.shuffle(seed=0, buffer_size=10, **options)


def noise(row):
    return {"x": float(row["x"]) + random.random() + np.random.rand() + torch.rand(()).item()}


def repacked(batch):
    return {"x": [x + random.random() for x in batch["x"] for _ in range(int(x) % 3)]}


def with_own_generator():
    own = np.random.default_rng(0)
    return mixed(generated()).map(lambda row: {"x": row["x"] + own.random()})


def with_a_counter():
    calls = [0]

    def count(row):
        calls[0] += 1
        return {"x": row["x"] + calls[0]}

    return mixed(generated()).map(count)


STREAMS = {
    "generated": lambda: mixed(generated()),
    "tables": lambda: mixed(tables()).with_format("torch"),
    "unshuffled": lambda: generated().map(noise),
    "noise after": lambda: mixed(tables()).map(noise),
    "noise before": lambda: mixed(generated().map(noise), max_buffer_input_shards=1),
    "repacked": lambda: mixed(generated()).map(repacked, batched=True, batch_size=7),
    "filtered": lambda: mixed(tables().filter(lambda row: row["x"] % 5)).filter(lambda _: random.random() < 0.9),
    "arrays": lambda: mixed(generated().map(lambda row: {"x": np.float32(row["x"]), "y": np.ones(2), "z": object})),
    "twice": lambda: mixed(mixed(generated())),
    "interleaved": lambda: datasets.interleave_datasets([mixed(tables()), mixed(tables(size=40))], [0.6, 0.4], seed=1),
    "repeated": lambda: mixed(generated(size=6)).repeat(3).skip(4).take(60),
    "a rank's examples": lambda: split_dataset_by_node(mixed(generated(3, 40)), 1, 2),
    "a rank's shards": lambda: split_dataset_by_node(mixed(tables(size=120)), 1, 2),
    "uneven workers": lambda: datasets.concatenate_datasets([mixed(generated(1, 7)), mixed(generated(1, 50))]),
    "one shard": lambda: mixed(generated(1, 60)),
}


def collate(examples):
    return torch.tensor([float(example["x"]) for example in examples])


def loader_of(name, kind=DataLoader, workers=0, batch_size=4, **options):
    make = STREAMS.get(name, name)
    return lambda: kind(make(), batch_size, num_workers=workers, **{"collate_fn": collate, **options})


class Trail(sw.Module):
    """Its buffer depends on every batch and their order, and it draws from the generator that loading draws from."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), []
        self.register_buffer("trail", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        self.trail = self.trail * 0.99 + (batch * torch.arange(1, len(batch) + 1)).sum() + torch.rand(())
        self.seen.append(batch.tolist())
        return (self.weight - batch.mean()).square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(make, folder=None, stop=None, prepare=None, **flags):
    sw.seed_everything(0)
    flags = {"resume": "strict", "enable_checkpointing": False, "auto_save": True, "inspector": False, **flags}
    trainer = quiet_trainer(default_root_dir=folder or tempfile.mkdtemp(dir="."), **flags)
    trainer.on("train_batch.completed", lambda _: trainer.suspend(), when=lambda _: trainer.global_step == stop)
    if prepare is not None:
        prepare(trainer)
    trainer.fit(module := Trail(), make(), ckpt_path="auto")
    return module


def resumed(make, *stops, **flags):
    folder = tempfile.mkdtemp(dir=".")
    return [fit(make, folder, stop, **flags) for stop in (*stops, None)][-1]


def same(first, second):
    return torch.equal(first.trail, second.trail) and torch.equal(first.weight, second.weight)


def by_hand(make):
    sw.seed_everything(0)
    loader, seen = make(), []
    for epoch in range(2):
        loader.dataset.set_epoch(epoch)
        seen += [batch.tolist() for batch in loader]
    return seen


@pytest.fixture
def holding_little(monkeypatch):
    """As with large examples, most of a buffer has to be read again."""
    monkeypatch.setattr(shuffle, "_MOST_BYTES", 20)


@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 2), (StatefulDataLoader, 0)])
def test_a_shuffled_stream_with_random_transforms_resumes_exactly(kind, workers, caplog):
    make = loader_of("repacked", kind, workers)
    assert same(resumed(make, 6, max_epochs=1), fit(make, max_epochs=1))
    assert REPLAYED not in caplog.text


@pytest.mark.filterwarnings("ignore:.*the version of torch")
def test_a_bookmark_of_format_1_leads_back_without_a_replay(caplog):
    """The file was saved after six batches. It must never be written again."""
    make, path = loader_of("repacked"), shutil.copy(Path(__file__).with_name("format_1_stream.ckpt"), ".")
    quiet_trainer(max_epochs=1, enable_checkpointing=False).fit(module := Trail(), make(), ckpt_path=path)
    assert module.seen == fit(make, max_epochs=1).seen[6:] != []
    assert REPLAYED not in caplog.text


def test_a_resume_reads_few_rows_however_late_it_is():
    make = loader_of(lambda: mixed(generated(100, 10), max_buffer_input_shards=1), batch_size=40)
    expected = fit(make, stop=21).seen[20:]
    fit(make, "run", stop=20)
    ROWS_READ.value = 0
    assert fit(make, "run", stop=21).seen == expected
    assert 40 <= ROWS_READ.value < 200  # A replay would read over 800.


def test_a_function_that_keeps_a_count_is_replayed_and_named(caplog):
    make = loader_of(with_a_counter)
    assert same(resumed(make, 6, max_epochs=1), fit(make, max_epochs=1))
    assert REPLAYED in caplog.text
    assert "keeps calls from call to call" in caplog.text


def test_a_shuffle_without_a_seed_is_refused():
    with pytest.raises(sw.MisconfigurationException, match="another seed than before"):
        resumed(loader_of(lambda: generated(1, 60).shuffle(buffer_size=10)), 6)


def test_what_is_packed_comes_back_with_its_types():
    value = {"big": 2**100, "pair": (1, [b"a", None]), 3: np.float32(0.1), "array": np.eye(2), "ids": torch.arange(3)}
    assert repr(bookmarks.unpack(bookmarks.pack(value))) == repr(value)
    for other in (object(), {1, 2}, torch.ones(1, requires_grad=True), np.array([None])):
        with pytest.raises(TypeError):
            bookmarks.pack(other)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", STREAMS)
def test_each_pipeline_keeps_its_order_and_resumes_anywhere_without_a_replay(name, workers, caplog, holding_little):
    make = loader_of(name, workers=workers)
    unbroken = fit(make)
    if "noise" not in name and name != "unshuffled" and not (workers and name in ("repacked", "filtered")):
        assert unbroken.seen == by_hand(make)
    count = len(unbroken.seen)
    assert same(resumed(make, *([1, 4, 9, count - 2] if workers else range(1, count, 2))), unbroken)
    assert REPLAYED not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"kind": StatefulDataLoader, "workers": 2},
        {"kind": StatefulDataLoader, "workers": 2, "persistent_workers": True},
        {"workers": 3, "persistent_workers": True},
        {"workers": 2, "drop_last": True, "batch_size": 7},
        {"workers": 2, "batch_size": None, "collate_fn": lambda example: collate([example])},
    ],
)
def test_each_kind_of_loader_resumes_in_both_epochs_and_leaves_no_worker(options, caplog):
    make, before = loader_of("noise after", **options), set(multiprocessing.active_children())
    unbroken = fit(make)
    assert same(resumed(make, 3, len(unbroken.seen) - 3), unbroken)
    assert REPLAYED not in caplog.text
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.slow
def test_spawned_workers_resume(caplog):
    make = loader_of("noise after", workers=1, multiprocessing_context="spawn")
    assert same(resumed(make, 5, max_epochs=1), fit(make, max_epochs=1))
    assert REPLAYED not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_generator_in_a_closure_is_saved(workers, caplog):
    make = loader_of(with_own_generator, workers=workers)
    assert same(resumed(make, 6), fit(make))
    assert REPLAYED not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (StatefulDataLoader, 2)])
def test_a_rewind_and_a_fault_within_a_batch_go_back_without_a_replay(kind, workers, caplog):
    make = loader_of("repacked", kind, workers)
    unbroken = fit(make)
    for to, at in [(1, 5), (7, 20), (19, 19)]:

        def prepare(trainer, to=to, at=at):
            points = []
            on_nth(trainer, ("train_batch.completed", to), lambda: points.append(trainer.capture()))
            on_nth(trainer, ("train_batch.completed", at), lambda: trainer.rewind(points[0]))

        rewound = fit(make, prepare=prepare)
        assert len(rewound.seen) == len(unbroken.seen) + at - to
        assert same(rewound, unbroken)
    for signal in ("fetch.started", "fetch.processed", "backward.started"):
        with pytest.raises(Boom):
            fit(make, signal, prepare=lambda trainer, signal=signal: fail_at(trainer, 8, signal))
        assert same(fit(make, signal), unbroken)
    assert REPLAYED not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_raises_in_the_middle_of_a_batch_goes_on_from_there(workers, caplog, monkeypatch):
    def fragile(row):
        if row["x"] == 33 and hasattr(Boom, "is_due"):
            raise Boom
        return noise(row)

    make = loader_of(lambda: mixed(generated()).map(fragile), workers=workers)
    with monkeypatch.context() as patch, pytest.raises(Boom):
        patch.setattr(Boom, "is_due", True, raising=False)
        fit(make, "run")
    assert same(fit(make, "run"), fit(make))
    assert REPLAYED not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_with_another_batch_size_each_sample_still_comes_once(workers):
    first = fit(loader_of("generated", workers=workers), "run", stop=5)
    with pytest.warns(UserWarning, match="batch"):
        rest = fit(loader_of("generated", workers=workers, batch_size=3), "run", resume=None, max_epochs=1)
    assert sorted(x for batch in first.seen + rest.seen for x in batch) == list(range(60))


@pytest.mark.slow
def test_a_source_that_draws_is_replayed(caplog):
    def drawing():
        return ({"x": random.random()} for _ in range(60))

    make = loader_of(lambda: datasets.IterableDataset.from_generator(lambda: drawing()), workers=1)
    assert same(resumed(make, 6), fit(make))
    assert REPLAYED in caplog.text


@pytest.mark.slow
def test_a_stream_whose_later_rows_have_changed_says_so():
    def changed_from(first):
        return loader_of(lambda: generated(1, 60).map(lambda row: {"x": row["x"] + (row["x"] >= first)}))

    fit(changed_from(100), "run", stop=8)
    with pytest.raises(sw.MisconfigurationException, match="didn't give the batches that it gave before"):
        fit(changed_from(10), "run")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_version_that_shuffles_in_another_way_is_replayed(kind, monkeypatch, caplog):
    monkeypatch.setattr(tracker, "_is_understood", lambda: False)
    make = loader_of("generated", kind, 2)
    assert same(resumed(make, 6), fit(make))
    assert "shuffles in a way that can't be saved" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_the_scripts_own_state_dict_and_load_state_dict_keep_working(kind):
    def owner(loader):
        return loader if kind is StatefulDataLoader else loader.dataset

    first, second, states = kind(generated(), 4, collate_fn=collate), kind(generated(), 4, collate_fn=collate), []
    note = lambda _: states.append(owner(first).state_dict())  # noqa: E731
    fit(lambda: first, stop=3, prepare=lambda trainer: trainer.on("fetch.processed", note))
    owner(second).load_state_dict(states[-1])
    assert fit(lambda: second, stop=1).seen == [[16, 17, 18, 19]]  # A stream is read one batch ahead.


@pytest.mark.slow
def test_a_hook_gets_plain_batches_from_persistent_workers():
    loader, found = loader_of("generated", workers=2, persistent_workers=True)(), []
    look = lambda _: found.extend(torch.cat(list(loader)).tolist())  # noqa: E731
    fit(lambda: loader, max_epochs=1, prepare=lambda trainer: trainer.on("train_epoch.completed", look))
    assert sorted(found) == list(range(60))


@pytest.mark.slow
def test_a_validation_on_a_stream_goes_on_at_its_failed_batch(caplog):
    class Validating(Trail):
        def validation_step(self, batch, batch_idx):
            self.seen.append(batch.tolist())

    def run(folder, fails):
        sw.seed_everything(0)
        trainer = quiet_trainer(default_root_dir=folder, max_epochs=1, num_sanity_val_steps=0, resume="strict")
        trainer.on("validation_batch.started", boom, when=lambda event: fails and event.batch_idx == 6)
        trainer.fit(module := Validating(), [torch.ones(1)], loader_of("noise after", workers=2)(), ckpt_path="auto")
        return module.seen

    with pytest.raises(Boom):
        run("run", True)
    assert run("run", False) == run("unbroken", False)[7:]
    assert REPLAYED not in caplog.text


def resumes_on_each_rank():
    stream = split_dataset_by_node(mixed(tables(size=120)), rank(), 2).map(noise)
    make = loader_of(lambda: stream, workers=2, multiprocessing_context="fork")
    replays, flags = [], ddp_flags(watchdog=False, max_epochs=1)
    tracker.log.addFilter(lambda record: replays.append(REPLAYED in str(record.msg)) or True)
    unbroken = fit(make, "unbroken", **flags)
    fit(make, "run", stop=7, **flags)
    rest = fit(make, "run", **flags)
    return rest.seen == unbroken.seen[7:], torch.equal(rest.weight, unbroken.weight), any(replays)


@pytest.mark.slow
def test_each_rank_goes_back_to_its_own_place():
    assert results_of(resumes_on_each_rank, 2, timeout=200) == [(True, True, False)] * 2
