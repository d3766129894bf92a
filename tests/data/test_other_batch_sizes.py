"""After a resume with another batch size, the rest of the epoch has each sample once, or the run says that it won't."""

import shutil
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler

import stepwell as sw
from stepwell.data import SeededLoader
from tests.models import Boom, boom, quiet_trainer

SAMPLES = list(range(23))


class Noting(sw.Module):
    """`seen` is the samples that have had a backward pass, by epoch."""

    def __init__(self, seen):
        super().__init__()
        self.weight, self.seen, self.validated = nn.Parameter(torch.ones(())), seen, []

    def training_step(self, batch, batch_idx):
        self.batch = batch.tolist()
        return (self.weight * (batch + torch.rand(()))).mean().square()

    def backward(self, loss):
        loss.backward()
        self.seen.setdefault(self.current_epoch, []).extend(self.batch)

    def validation_step(self, batch, batch_idx):
        self.validated += batch.tolist()
        self.log("mean", batch.double().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-4)
        schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 100) for _ in range(2)]
        return [optimizer], [{"scheduler": schedulers[0], "interval": "step"}, schedulers[1]]


def fit(data, seen, stop=None, signal="train_batch.completed", seed=0, path="auto", validation=None, **flags):
    """Fails at the `stop`th `signal`, if any. `heard` has the warnings besides that of an inexact resume."""
    sw.seed_everything(seed, verbose=False)
    trainer = quiet_trainer(**{"inspector": False, "watchdog": False, "num_sanity_val_steps": 0, **flags})
    if stop is not None:
        trainer.on(signal, lambda _: boom(_), every=stop, once=True)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            trainer.fit(Noting(seen), data(), validation, ckpt_path=path)
        except Boom:
            assert stop is not None
        else:
            assert stop is None
    trainer.heard = [str(each.message) for each in heard if "other batches than before" in str(each.message)]
    return trainer


def stateful(size, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(SAMPLES, size, shuffle=True, **options)


def shuffled(size, **options):
    return DataLoader(SAMPLES, size, shuffle=True, **options)


LOADERS = {
    "in order": lambda size: DataLoader(SAMPLES, size),
    "shuffled": shuffled,
    "own generator": lambda size: shuffled(size, generator=torch.Generator().manual_seed(1)),
    "subset": lambda size: DataLoader(SAMPLES, size, sampler=SubsetRandomSampler(SAMPLES)),
    "batch sampler": lambda size: DataLoader(SAMPLES, batch_sampler=BatchSampler(RandomSampler(SAMPLES), size, False)),
    "seeded": lambda size: SeededLoader(shuffled(size)),
    "seeded subset": lambda size: SeededLoader(DataLoader(SAMPLES, size, sampler=SubsetRandomSampler(SAMPLES))),
    "torchdata": stateful,
    "workers": lambda size: shuffled(size, num_workers=1),
    "persistent workers": lambda size: shuffled(size, num_workers=1, persistent_workers=True),
    "torchdata workers": lambda size: stateful(size, num_workers=1),
}


def sized(size, name="shuffled"):
    return lambda: LOADERS[name](size)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("workers" in name)) for name in LOADERS]
)
def test_the_epoch_goes_on_in_its_order_through_two_changes(name):
    unbroken, seen = {}, {}
    fit(sized(4, name), unbroken, default_root_dir="unbroken")
    fit(sized(4, name), seen, stop=8, max_epochs=3)
    assert not fit(sized(3, name), seen, stop=2, seed=1, max_epochs=3).heard
    assert not fit(sized(7, name), seen, seed=2, max_epochs=3).heard
    assert (seen[0], seen[1]) == (unbroken[0], unbroken[1])
    assert sorted(seen[2]) == SAMPLES


def test_half_the_batch_and_twice_the_accumulation_make_the_same_steps():
    seen, indices = {}, []
    data = list(range(40))
    fit(lambda: DataLoader(data, 4), seen, stop=6, signal="forward.started", max_epochs=1)
    callback = sw.callbacks.LambdaCallback(on_train_batch_start=lambda *arguments: indices.append(arguments[3]))
    trainer = fit(lambda: DataLoader(data, 2), seen, max_epochs=1, accumulate_grad_batches=2, callbacks=[callback])
    assert (seen, indices, trainer.global_step) == ({0: data}, list(range(10, 20)), 10)


SIGNALS = ["fetch.started", "train_batch.ready", "backward.processed", "train_batch.processed"]
MORE_SIGNALS = ["forward.processed", "closure.completed", "optimizer_step.completed", "train_batch.completed"]
MORE_SIGNALS += ["scheduler_step.started", "scheduler_step.completed"]


def each_sample_once_after(signal, stop, before, after):
    """`before` and `after` are a batch size and an accumulation."""
    seen, root = {}, f"{signal} {stop} {before} {after}"
    flags = {"max_epochs": 1, "default_root_dir": root, "validation": [torch.ones(1)]}
    fit(sized(before[0]), seen, stop, signal, accumulate_grad_batches=before[1], **flags)
    repeated = signal in ("backward.processed", "closure.completed")  # Unless it was added to a window.
    trainer = fit(sized(after[0]), seen, seed=1, accumulate_grad_batches=after[1], **flags)
    assert sorted(set(seen[0]) if repeated else seen[0]) == SAMPLES, root
    by_step, by_epoch = (each.scheduler.last_epoch for each in trainer.lr_scheduler_configs)
    assert (by_step, by_epoch, trainer.module.validated) == (trainer.global_step, 1, [1]), root
    assert not trainer.optimization.accumulating and not trainer.heard, root


@pytest.mark.parametrize("signal", SIGNALS)
def test_a_batch_that_was_cut_is_finished_or_else_divided_anew(signal):
    each_sample_once_after(signal, 1, (4, 1), (16, 1))
    each_sample_once_after(signal, 6, (4, 2), (2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("signal", SIGNALS + MORE_SIGNALS)
def test_any_place_and_any_change(signal):
    each_sample_once_after(signal, 1, (4, 1), (4, 2))
    each_sample_once_after(signal, 6, (4, 1), (32, 2))
    each_sample_once_after(signal, 2, (4, 3), (9, 1))
    each_sample_once_after(signal, 1, (4, 3), (2, 2))


@pytest.mark.parametrize("name", ["shuffled", "seeded", "torchdata"])
def test_a_resume_inside_the_rest_is_exact(name):
    fit(sized(4, name), {}, stop=2)
    shutil.copy(".pl_auto_save.ckpt", "changed.ckpt")
    expected = fit(sized(3, name), {}, path="changed.ckpt", default_root_dir="unbroken").module.weight
    for stop in (2, 5):
        fit(sized(3, name), {}, stop=stop, path="changed.ckpt", default_root_dir=str(stop))
        trainer = fit(sized(3, name), {}, seed=1, default_root_dir=str(stop), resume="strict")
        assert torch.equal(trainer.module.weight, expected)


def test_a_rewind_goes_back_into_the_rest_and_to_before_it():
    class Rewinds(sw.Callback):
        def __init__(self):
            self.points, self.batches = [], []

        def on_train_start(self, trainer, module):
            self.points = self.points or [trainer.capture()]

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.batches.append(batch.tolist())
            if len(self.batches) == 1:
                self.points.append(trainer.capture())
            if len(self.batches) in (3, 5):
                trainer.rewind(self.points[len(self.batches) == 3])

    fit(sized(4, "in order"), {}, stop=2, max_epochs=1)
    fit(sized(3, "in order"), {}, max_epochs=1, callbacks=[rewinds := Rewinds()])
    assert [batch[0] for batch in rewinds.batches] == [8, 11, 14, 11, 14, 8, 11, 14, 17, 20]


def test_a_second_fit_with_another_batch_size_finishes_the_epoch():
    module, trainer = Noting(seen := {}), quiet_trainer(max_steps=2, max_epochs=1)
    trainer.fit(module, shuffled(4))
    trainer.fit_loop.max_steps = -1
    trainer.fit(module, shuffled(2))
    assert sorted(seen[0]) == SAMPLES


@pytest.mark.parametrize(
    ("options", "flags", "count"), [({"drop_last": True}, {}, 12), ({}, {"limit_train_batches": 0.5}, 12)]
)
def test_an_epoch_with_nothing_left_closes_its_window_and_is_validated(options, flags, count):
    flags = {"max_epochs": 1, "validation": [torch.ones(1)], "accumulate_grad_batches": 4, **flags}
    fit(
        lambda: DataLoader(SAMPLES, 2),
        seen := {},
        stop=7,
        signal="fetch.started",
        **{**flags, "limit_train_batches": 1.0},
    )
    trainer = fit(lambda: DataLoader(SAMPLES, 12, **options), seen, **flags)
    assert (seen[0], trainer.global_step, trainer.module.validated) == (SAMPLES[:count], 2, [1])


def test_a_validation_that_failed_goes_on_with_smaller_batches():
    flags = {"max_epochs": 1, "signal": "validation_batch.started"}
    first = fit(sized(12), {}, stop=3, validation=DataLoader(SAMPLES, 4), **flags)
    second = fit(sized(12), {}, validation=DataLoader(SAMPLES, 3), **flags)
    assert first.module.validated + second.module.validated == SAMPLES
    assert second.callback_metrics["mean"] == pytest.approx(11)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


class Chunks:
    def __init__(self, size):
        self._batches = [SAMPLES[at : at + size] for at in range(0, len(SAMPLES), size)]

    def __iter__(self):
        return iter(self._batches)

    def __len__(self):
        return len(self._batches)


class Unseeded(RandomSampler):
    def __iter__(self):
        Unseeded.passes = getattr(Unseeded, "passes", 0) + 1
        return iter(SAMPLES[Unseeded.passes :] + SAMPLES[: Unseeded.passes])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda size: DataLoader(Stream(), size), "only a DataLoader that has indices"),
        (lambda size: DataLoader(SAMPLES, batch_sampler=Chunks(size)), "had 6 batches and now has 12"),
        (lambda size: DataLoader(SAMPLES, size, sampler=Unseeded(SAMPLES)), "sampler doesn't repeat its order"),
        (lambda size: DataLoader(SAMPLES[size:], size), "had 19 samples, and now has 21"),
    ],
)
def test_where_it_cannot_be_done_the_run_says_why(make, reason):
    fit(lambda: make(4), {}, stop=2, max_epochs=1)
    trainer = fit(lambda: make(2), {}, max_epochs=1)
    (warning,) = trainer.heard
    assert "goes on at batch_idx 2" in warning and reason in warning and trainer.state.finished


def test_skipped_batches_that_now_hold_other_samples_are_named():
    skip = sw.callbacks.LambdaCallback(on_train_start=lambda trainer, _: trainer.skip_batch(0, 4))
    fit(sized(4), {}, stop=2, callbacks=[skip])
    (warning,) = fit(sized(2), {}).heard
    assert "the skipped batches [4]" in warning


def test_a_checkpoint_that_counts_in_batches_goes_on_at_its_batch_and_says_so():
    class AsEarlierReleasesSaved(sw.Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            del checkpoint["position"]["data"]["feeds"]["train"][0]["division"]

    fit(sized(4, "in order"), {}, stop=2, max_epochs=1)
    (warning,) = fit(sized(2, "in order"), seen := {}, max_epochs=1, callbacks=[AsEarlierReleasesSaved()]).heard
    assert "its checkpoint is of an earlier release" in warning and seen[0] == SAMPLES[4:]
