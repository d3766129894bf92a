"""A healed run ends with the bits of a hand-written loop that skips the same batches."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.healing import BudgetSpentError, RollBack, add_healing
from stepwell.loops import Loop
from stepwell.strategies import LossScaling
from tests.core.parts import assert_same_bits
from tests.healing.faulty import Faulty, by_hand, data, fit, healing_trainer, story
from tests.torch_versions import needs_simulated_device


@pytest.mark.parametrize("window", [pytest.param(1, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize(
    ("harm", "place"),
    [("nan", (0, 0)), ("inf", (1, 23)), ("spike", (1, 4)), ("gradient", (0, 23)), ("gradient", (0, 4))],
)
def test_a_fault_that_comes_again_costs_its_batch(harm, place, window):
    trainer, module = healing_trainer(accumulate_grad_batches=window), Faulty({place: harm})
    (warning,) = fit(trainer, module)
    assert trainer.skipped_batches == [place]
    assert story(trainer) == [("loss_spike" if harm == "spike" else "non_finite", *place, "skipped")]
    assert trainer.incidents[0]["sample_indices"] == module.samples[place]
    assert f"Epoch {place[0]}, batch {place[1]}" in warning and "is skipped" in warning
    assert_same_bits(module.state_dict(), by_hand([place], window))


def test_a_fault_that_comes_once_costs_no_data():
    trainer, module = healing_trainer(), Faulty(once={(0, 7): "backward", (1, 3): "spike"})
    assert len(fit(trainer, module)) == 2
    assert story(trainer) == [("non_finite", 0, 7, "repeated"), ("loss_spike", 1, 3, "repeated")]
    assert trainer.skipped_batches == []
    assert_same_bits(module.state_dict(), by_hand([]))


def test_a_spike_from_an_earlier_update_costs_the_batches_back_to_that_one():
    trainer, module = healing_trainer(plugins=RollBack(reach=4, time_share=1)), Faulty({(0, 23): "wreck"})
    (warning,) = fit(trainer, module)
    assert trainer.skipped_batches == [(0, 23), (1, 0)] and "with the 1 before it" in warning
    assert_same_bits(module.state_dict(), by_hand(trainer.skipped_batches))


def test_bad_batches_in_a_row_cost_none_before_them():
    faults = dict.fromkeys([(0, 5), (0, 6), (0, 7)], "nan")
    trainer, module = healing_trainer(), Faulty(faults, once={(0, 8): "nan"})
    assert len(fit(trainer, module)) == 4
    assert trainer.skipped_batches == list(faults)
    assert [action for *_, action in story(trainer)] == ["skipped"] * 3 + ["repeated"]
    assert_same_bits(module.state_dict(), by_hand(faults))


@pytest.mark.parametrize("clock", ["current_epoch", "global_step"])
def test_a_loss_that_moves_to_a_new_level_gets_all_its_batches_back(clock):
    class Scheduled(Faulty):
        def training_step(self, batch, batch_idx):
            return self.loss(batch[0]) + 1e3 * (getattr(self, clock) >= {"current_epoch": 1, "global_step": 24}[clock])

    trainer, module = healing_trainer(plugins=RollBack(reach=2, max_in_a_row=3)), Scheduled()
    assert len(fit(trainer, module)) == 1
    assert (story(trainer), trainer.skipped_batches) == ([("loss_spike", 1, 0, "accepted")], [])
    assert_same_bits(module.state_dict(), by_hand([]))


@pytest.mark.parametrize(
    ("limits", "stride", "words"),
    [({"max_incidents": 2}, 4, "more than max_incidents=2"), ({"reach": 2, "max_in_a_row": 2}, 1, "can't get past")],
)
def test_past_its_budget_the_run_fails_in_a_sound_state_with_what_was_tried(limits, stride, words):
    trainer = healing_trainer(plugins=RollBack(**limits))
    module = Faulty({(0, index): "nan" for index in range(5, 24, stride)})
    with pytest.raises(BudgetSpentError, match=rf"(?s){words}.*What was tried.*batch 5, step 5: The loss was nan"):
        fit(trainer, module)
    assert all(each.isfinite().all() for each in module.parameters())
    assert trainer.skipped_batches == ([(0, 5), (0, 9)] if stride > 1 else [])


class TwoOptimizers(Faulty):
    """The second loss is negative, and far from the first."""

    def training_step(self, batch, batch_idx, optimizer_idx):
        return super().training_step(batch, batch_idx) - 1e3 if optimizer_idx else self.loss(batch[0])

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[at].parameters(), lr=0.01) for at in (0, -1)]


class Manual(TwoOptimizers):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for index, optimizer in enumerate(self.optimizers()):
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx, index))
            optimizer.step()


class OwnBackward(Faulty):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        (loss := super().training_step(batch, batch_idx)).backward()
        self.optimizers().step()
        return loss


class Lazy(Faulty):
    def __init__(self, *faults):
        super().__init__(*faults)
        self.net[0] = nn.LazyLinear(8)


@pytest.mark.parametrize("kind", [TwoOptimizers, Manual, OwnBackward, Lazy])
def test_any_way_of_optimizing_is_healed(kind):
    faults = {(0, 3): "nan", (1, 2): "spike"}
    trainer, module = healing_trainer(), kind(faults)
    fit(trainer, module)
    assert trainer.skipped_batches == list(faults)
    told, expected = healing_trainer(heal=False), kind()
    for place in faults:
        told.skip_batch(*place)
    fit(told, expected)
    assert_same_bits(module.state_dict(), expected.state_dict())


def test_an_overflow_that_loss_scaling_vetoes_is_no_incident():
    trainer = healing_trainer(precision=16, plugins=LossScaling(2.0**24), accumulate_grad_batches=2)
    assert fit(trainer, Faulty({(0, 2): "nan"})) and trainer.global_step < 22
    assert story(trainer) == [("non_finite", 0, 2, "skipped")]


class Spoiling(Faulty):
    """One batch spoils a running mean, which no training loss shows."""

    def __init__(self):
        super().__init__()
        self.norm, self.validated = nn.BatchNorm1d(4, affine=False), []

    def training_step(self, batch, batch_idx):
        self.norm(batch[0] * (math.nan if (self.current_epoch, batch_idx) == (1, 20) else 1))
        return self.loss(batch[0])

    def validation_step(self, batch, batch_idx):
        self.validated.append(self.norm(batch).sum().item())


@pytest.mark.parametrize("place", ["validated", "saved", "returned"])
def test_a_bad_state_that_no_loss_shows_is_never(place):
    saver = ModelCheckpoint("saves", every_n_train_steps=45, save_top_k=-1) if place == "saved" else None
    trainer = healing_trainer(
        callbacks=saver, enable_checkpointing=bool(saver), limit_val_batches=int(place == "validated")
    )
    module = Spoiling()
    assert len(fit(trainer, module, data(), [torch.ones(2, 4)])) == 1
    assert story(trainer) == [("non_finite", 1, 20, "skipped")]
    states = [module.state_dict(), *(sw.load_checkpoint(each)["state_dict"] for each in Path().glob("saves/*"))]
    assert len(states) == 1 + bool(saver) and all(each["norm.running_mean"].isfinite().all() for each in states)
    assert (len(module.validated) >= 3) == (place == "validated") and not any(map(math.isnan, module.validated))


def test_it_holds_two_points_at_most_and_none_afterwards():
    trainer, alive, counts = healing_trainer(plugins=RollBack(reach=4, time_share=1)), weakref.WeakSet(), []
    trainer.on("capture", lambda event: (alive.add(event.point), counts.append(len(alive))), order=sw.Order.REPORT)
    fit(trainer, Faulty({(1, 6): "nan"}))
    assert len(counts) > 10 and max(counts) == 2 and not alive


def test_a_model_too_large_for_memory_goes_back_through_files():
    trainer, files = healing_trainer(plugins=RollBack(max_memory=100, reach=8, time_share=1)), set()
    trainer.on("capture", pytest.fail)
    trainer.on("train_batch.completed", lambda event: files.update(each.name for each in Path().glob(".rollback-*/*")))
    fit(trainer, module := Faulty({(0, 2): "nan", (1, 4): "wreck"}))
    assert trainer.skipped_batches == [(0, 2), (1, 4), (1, 5)]
    assert_same_bits(module.state_dict(), by_hand(trainer.skipped_batches))
    assert files == {"a.ckpt", "b.ckpt"} and not os.listdir()


def test_it_heals_a_bare_runtime():
    add_healing(runtime := sw.Runtime(max_epochs=2))
    fit(runtime, module := Faulty({(1, 1): "nan"}))
    assert_same_bits(module.state_dict(), by_hand([(1, 1)]))


def test_a_loop_that_it_cannot_watch_is_told_so():
    class Idle(Loop):
        done = True
        reset = advance = lambda self: None

    trainer = healing_trainer()
    trainer.fit_loop = Idle()
    (warning,) = fit(trainer, Faulty())
    assert "no NaN or spike is healed" in warning


def test_a_rewind_of_the_users_drops_the_points_after_it():
    trainer, points = healing_trainer(plugins=RollBack(reach=2, time_share=1)), []
    module = Faulty()

    @trainer.on("train_batch.completed", durable=True)
    def go_back(event):
        if trainer.global_step == 3 and not points:
            points.append(trainer.capture())
        if trainer.global_step == 20 and not module.faults:
            module.faults[0, 6] = "nan"
            trainer.rewind(points[0])

    fit(trainer, module)
    assert_same_bits(module.state_dict(), by_hand([(0, 6)]))


KILLED = {(0, 9): "nan", (0, 10): "nan", (1, 3): "spike"}


def _train_until_killed(signal_name=None, count=0):
    trainer = healing_trainer(
        callbacks=ModelCheckpoint(every_n_train_steps=4), enable_checkpointing=True, plugins=RollBack(reach=4)
    )
    heard = []

    def kill(event):
        heard.append(None)
        if len(heard) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    if signal_name:
        trainer.on(signal_name, kill, order=sw.Order.REPORT + 9, durable=True)
    fit(trainer, module := Faulty(KILLED), ckpt_path="auto")
    return trainer, module


@pytest.mark.parametrize(
    ("signal_name", "count"),
    [
        ("rewound", 4),
        *(
            pytest.param(name, count, marks=pytest.mark.slow)
            for name in ("going_back", "rewound", "skip.completed")
            for count in (1, 2, 3, 5, 6, 8, 10)
        ),
    ],
)
def test_a_run_that_is_killed_while_it_heals_ends_the_same(signal_name, count):
    process = multiprocessing.get_context("fork").Process(target=_train_until_killed, args=(signal_name, count))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    trainer, module = _train_until_killed()
    assert set(trainer.skipped_batches) >= KILLED.keys()
    assert [each[1:] for each in story(trainer)] == [(*place, "skipped") for place in KILLED]
    assert_same_bits(module.state_dict(), by_hand(trainer.skipped_batches))


@pytest.mark.slow
@needs_simulated_device
def test_on_a_device_no_healthy_step_waits_and_nothing_bad_is_kept(pytestconfig):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), *sys.path])}
    subprocess.run([sys.executable, "-m", "tests.healing.on_a_device"], env=environment, check=True)


def test_without_healing_a_nan_warns_once_and_names_the_flag():
    trainer = healing_trainer(heal=False)
    (warning,) = fit(trainer, Faulty({(0, 3): "nan"}))
    assert "by step 24" in warning and "heal=True" in warning and trainer.incidents == []


def test_without_healing_a_logged_nan_warns_even_if_the_weights_are_sound():
    class Logs(Faulty):
        def training_step(self, batch, batch_idx):
            self.log("train_loss", loss := self.loss(batch[0]) + math.nan)
            return loss

    (warning,) = fit(healing_trainer(heal=False), Logs())
    assert "'train_loss' is nan" in warning


@pytest.mark.parametrize("limit", [{"spike_factor": 1}, {"reach": -1}, {"time_share": 0}, {"max_memory": "4GB"}])
def test_a_limit_that_makes_no_sense_is_refused_by_name(limit):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(limit))):
        RollBack(**limit)
