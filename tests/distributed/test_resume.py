"""An interrupted job of several ranks ends with the bits of an unbroken one, on every rank."""

import signal
import warnings
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from tests.distributed.ranks import be_impatient, ddp_flags, rank, results_of
from tests.models import Boom, boom
from tests.recovery.runs import Manual, Net, Setup, differences, interrupt_at


class Doubling:
    """BatchNorm refuses a batch of one, which a rank's share may end with."""

    def loss(self, batch):
        return super().loss(torch.cat([batch, -batch]))


class Wide(Doubling, Net):
    pass


class WideManual(Doubling, Manual):
    pass


SETUPS = {
    "plain": {},
    "window": {"flags": {"accumulate_grad_batches": 2, "val_check_interval": 1}},
    "two optimizers": {"optimizers": 2},
    "manual": {"module": WideManual},
    "stream": {"data": "stream", "flags": {"accumulate_grad_batches": 2}},
    "seeded": {"data": "seeded"},
    "torchdata": {"data": "torchdata"},
    "workers": {"data": "workers"},
}


def setup_of(name, **more):
    options = SETUPS[name]
    flags = ddp_flags(inspector=False, watchdog=False, **options.get("flags", {}))
    return Setup(**{"module": Wide, **options, "flags": flags, **more})


def resumed(setup, folder):
    """The outcome, and whether a checkpoint was used. Only then may the process have another seed."""
    trainer, fit = setup.build(folder, seed=rank())
    used = []

    def reseed(event):
        used.append(event.path)
        sw.seed_everything(99)

    trainer.on("checkpoint_loaded", reseed)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Resuming")
        warnings.filterwarnings("ignore", "A checkpoint is passed over")
        return fit(ckpt_path="auto"), bool(used)


def sweep(name, stride):
    """Each place at which a failure of one rank leads to other bits, and the share that the auto-save served."""
    be_impatient()
    setup = setup_of(name)
    trainer, fit = setup.build(f"{name}/unbroken", seed=rank())
    signals = []
    trainer.on("restore.completed", lambda _: trainer.on("*", lambda e: signals.append(e.name), durable=True))
    expected, wrong, served = fit(), {}, []
    places = range(stride // 2, min(trainer.strategy.exchange(signals.index("train.completed"), "places")), stride)
    for number, place in enumerate(places):
        folder = f"{name}/{place}"
        trainer, fit = setup.build(folder, seed=rank())
        if rank() == number % trainer.world_size:
            interrupt_at(trainer, place, "raise", None)
        with pytest.raises(sw.DeadlockDetectedException, match="Boom"):
            fit()
        try:
            found, used = resumed(setup, folder)
        except sw.DeadlockDetectedException as error:
            found, used = str(error), False
        served.append(used)
        if different := differences(found, expected):
            wrong[place, signals[place], number % trainer.world_size] = found if isinstance(found, str) else different
    return wrong, sum(served) / len(served)


def sweeps(strides):
    return {name: sweep(name, stride) for name, stride in strides.items()}


def check_sweeps(world_size, strides, timeout=200):
    for each in results_of(sweeps, world_size, strides, timeout=timeout):
        for name, (wrong, served) in each.items():
            assert not wrong, "\n".join(f"{name} {place}: {found}" for place, found in wrong.items())
            assert served >= 0.5, name


def test_a_failure_of_one_rank():
    check_sweeps(3, {"window": 83})


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("name", SETUPS)
def test_a_failure_of_one_rank_at_many_places(name, world_size):
    check_sweeps(world_size, {name: 13}, timeout=1800)


def in_order(name):
    setup, found = setup_of(name), {}
    expected = setup.build("unbroken", seed=rank())[1]()

    # One rank gets SIGTERM, twice in the job's life.
    for attempt in range(2):
        trainer, fit = setup.build("terminated", seed=rank())
        if rank() == attempt:
            trainer.on("backward.started", lambda _: signal.raise_signal(signal.SIGTERM), once=True)
        with pytest.raises(SystemExit, match="143"):
            fit(ckpt_path="auto")
    found["files"] = sorted("".join(path.suffixes) for path in Path("terminated/.pl_auto_save.ckpt").iterdir())
    found["terminated"] = setup.build("terminated", seed=50)[1](ckpt_path="terminated/.pl_auto_save.ckpt")

    # All ranks save, in the first batch of a window.
    trainer, fit = setup.build("saved", seed=rank())
    trainer.on("train_batch.completed", lambda _: trainer.save_checkpoint("by hand.ckpt"), once=True, when=_third_batch)
    fit()
    found["saved"] = setup.build("saved", seed=50)[1](ckpt_path="by hand.ckpt")

    periodic = setup_of(name, callbacks=lambda: [ModelCheckpoint("periodic", every_n_train_steps=3)])
    periodic.flags.update(enable_checkpointing=True, auto_save=False)
    trainer, fit = periodic.build("periodic", seed=rank())
    trainer.on("backward.started", boom, when=lambda _: trainer.global_step == 3)
    with pytest.raises(Boom):
        fit()
    found["periodic"], used = resumed(periodic, "periodic")
    assert used
    return found.pop("files"), {way: differences(outcome, expected) for way, outcome in found.items()}


def _third_batch(event):
    return event.trainer.training and event.trainer.machine("train_batch").total.started % 3 == 0


@pytest.mark.parametrize(("world_size", "name"), [(2, "window"), (3, "plain")])
def test_sigterm_to_one_rank_and_saves_of_all(world_size, name):
    parts = [f".rank{each}.part" for each in range(1, world_size)]
    for files, wrong in results_of(in_order, world_size, name):
        assert files == [*parts, ".shared.ckpt"]
        assert wrong == {"terminated": [], "saved": [], "periodic": []}


def interrupted_or_continued():
    trainer, fit = setup_of("plain", data="list").build(".")
    trainer.on("train_batch.completed", lambda _: trainer.suspend(), every=3, once=True)
    with warnings.catch_warnings(record=True) as heard:
        fit(ckpt_path="auto")
    return trainer.global_step, [str(each.message) for each in heard if "same bits" in str(each.message)]


def test_another_number_of_ranks_continues_with_a_warning():
    assert results_of(interrupted_or_continued, 2) == 2 * [(3, [])]
    for step, (warning,) in results_of(interrupted_or_continued, 3):
        assert step == 6
        assert "the number of processes was 2 and is now 3" in warning
    trainer, fit = Setup(Wide, data="list").build(".")
    trainer.on("train_batch.completed", lambda _: trainer.suspend(), once=True)
    with pytest.warns(UserWarning, match="the number of processes was 3 and is now 1"):
        fit(ckpt_path="auto")
    assert trainer.global_step == sw.load_checkpoint(".pl_auto_save.ckpt")["global_step"] == 7
    assert sw.load_checkpoint(".pl_auto_save.1.ckpt")["global_step"] == 6
    assert results_of(interrupted_or_continued, 2)[0][0] == sw.load_checkpoint(".pl_auto_save.ckpt")["global_step"] == 9
