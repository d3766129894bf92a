"""A run that is interrupted anywhere and resumed ends with the bits of an unbroken one."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint, WeightAveraging
from tests.marks import quick_one_in
from tests.models import Boom, quiet_trainer
from tests.recovery.runs import DATA, DATA_IN_WORKERS, Collecting, Manual, Net, Samples, Setup, differences

SMALL = {"limit_train_batches": 3, "limit_val_batches": 1}
SETUPS = {
    "one optimizer": Setup(),
    "two optimizers, accumulating": Setup(optimizers=2, flags={"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}),
    "validating in mid-window": Setup(flags={"accumulate_grad_batches": 3, "val_check_interval": 2}),
    "collecting outputs": Setup(Collecting),
    "manual": Setup(Manual),
    "loss scaling": Setup(optimizers=2, flags={"precision": 16, "accumulate_grad_batches": 2}),
    "double": Setup(flags={"precision": 64}),
    "averaging": Setup(callbacks=lambda: [WeightAveraging()]),
    "reloading": Setup(flags={"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4, **SMALL}),
    "stopping in mid-epoch": Setup(flags={"max_steps": 7}),
}


def sweep(setup, action, first=0, stride=1):
    """The signals at which an interruption leaves a torn state. At all others the resume must be exact."""
    expected, signals = setup.unbroken()
    torn = set()
    for place in range(first, len(signals), stride):
        found = setup.interrupted(place, action=action)
        if found is None:
            torn.add(signals[place])
        else:
            assert differences(expected, found) == [], f"{action} at signal {place}, {signals[place]}"
    return torn


@pytest.mark.parametrize("first", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 7))])
def test_a_failure_at_every_signal_of_a_run(first):
    setup = Setup(optimizers=2, flags={"accumulate_grad_batches": 2, **SMALL})
    assert sweep(setup, "raise", first, stride=7) == set()


@pytest.mark.parametrize(
    ("name", "action"),
    [
        pytest.param(name, action, marks=[pytest.mark.slow] * ((row - column) % 3 > 0))
        for row, name in enumerate(SETUPS)
        for column, action in enumerate(["raise", "save", "suspend"])
    ],
)
def test_a_spread_of_places_in_each_kind_of_run(name, action):
    torn = sweep(SETUPS[name], action, first=len(action), stride=53)
    assert not torn or (name == "manual" and action != "suspend")


@pytest.mark.slow
def test_a_manual_step_is_torn_only_between_its_update_and_its_end():
    setup = Setup(Manual, flags={"max_epochs": 1, "limit_train_batches": 2, "limit_val_batches": 1})
    after_the_update = {"optimizer_step.processed", "optimizer_step.completed"}
    zero_grad = {f"zero_grad.{state}" for state in ("ready", "started", "processed", "completed")}
    assert sweep(setup, "raise") == after_the_update | zero_grad


@pytest.mark.parametrize("data", quick_one_in(3, DATA))
def test_each_kind_of_data(data):
    assert sweep(Setup(data=data, flags={"max_epochs": 3}), "raise", first=3, stride=47) == set()


@pytest.mark.parametrize("data", quick_one_in(3, DATA_IN_WORKERS))
def test_each_kind_of_data_in_workers(data):
    assert sweep(Setup(data=data), "raise", first=90, stride=131) == set()


@settings(
    max_examples=25,
    phases=[Phase.generate],  # Shrinking would take many minutes.
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    module=st.sampled_from([Net, Collecting]),
    optimizers=st.integers(1, 2),
    data=st.sampled_from(sorted(DATA)),
    flags=st.fixed_dictionaries(
        {},
        optional={
            "accumulate_grad_batches": st.sampled_from([2, 3, {1: 2}]),
            "val_check_interval": st.integers(2, 3),
            "limit_train_batches": st.integers(3, 4),
            "precision": st.sampled_from([16, "bf16"]),
            "gradient_clip_val": st.just(0.1),
        },
    ),
    places=st.lists(st.integers(0, 260), min_size=1, max_size=4),
    action=st.sampled_from(["raise", "save", "suspend"]),
)
def test_any_configuration_interrupted_several_times(module, optimizers, data, flags, places, action):
    setup = Setup(module, optimizers, data, flags)
    assert differences(setup.unbroken()[0], setup.interrupted(*places, action=action)) == []


def test_a_validation_that_begins_right_after_a_resume_can_be_repeated():
    setup = Setup(Collecting, flags={"val_check_interval": 2})
    expected, signals = setup.unbroken()
    before_it = [place for place, name in enumerate(signals) if name == "train_batch.completed"][1]
    assert differences(expected, setup.interrupted(before_it, 20, action="suspend")) == []


def test_a_stream_is_resumed_just_before_its_limit():
    setup = Setup(data="stream", flags={"limit_train_batches": 3, "max_epochs": 1})
    assert sweep(setup, "raise", first=140, stride=9) == set()


def resumed_after(setup, sabotage):
    trainer, fit = setup.build("run")
    sabotage(trainer)
    with pytest.raises(Boom):
        fit()
    return setup.build("run", seed=1)[1](ckpt_path="auto")


def on_call(number, action=lambda: None):
    """A function that raises on its `number`th call."""
    calls = iter(range(1, 10**6))

    def count(*_):
        if next(calls) == number:
            action()
            raise Boom

    return count


def fail_in_backward(number):
    """Fails when the head's gradients have been added to, and the body's haven't."""

    def sabotage(trainer):
        trainer.on("train.ready", lambda event: event.module.body[0].weight.register_hook(on_call(number)))

    return sabotage


@pytest.mark.parametrize("number", range(1, 11))
def test_a_failure_inside_backward_goes_back_to_the_start_of_the_window(number):
    setup = Setup(flags={"accumulate_grad_batches": 3, "val_check_interval": 2})
    assert differences(setup.unbroken()[0], resumed_after(setup, fail_in_backward(number))) == []


def test_backward_can_fail_twice_in_one_window():
    setup = Setup(flags={"accumulate_grad_batches": 4})
    trainer, fit = setup.build("run")
    trainer.on("train_batch.completed", on_call(1))
    with pytest.raises(Boom):
        fit()
    trainer, fit = setup.build("run", seed=1)
    fail_in_backward(2)(trainer)
    with pytest.raises(Boom):
        fit(ckpt_path="auto")
    assert differences(setup.unbroken()[0], setup.build("run", seed=2)[1](ckpt_path="auto")) == []


@pytest.mark.parametrize("number", [1, 2, 3, 6])
def test_a_failure_inside_a_manual_backward(number):
    setup = Setup(Manual)
    assert differences(setup.unbroken()[0], resumed_after(setup, fail_in_backward(number))) == []


@pytest.mark.parametrize("data", ["shuffled", "stream", "combined", "own state"])
@pytest.mark.parametrize("number", [1, 6, 16, 23])
def test_a_failure_inside_the_loader(data, number, monkeypatch):
    setup, fail, load = Setup(data=data, flags={"num_sanity_val_steps": 0}), on_call(number), Samples.__getitem__
    expected = setup.unbroken()[0]
    monkeypatch.setattr(Samples, "__getitem__", lambda self, index: (load(self, index), fail())[0])
    assert differences(expected, resumed_after(setup, lambda _: None)) == []


def test_a_failure_in_the_middle_of_the_step():
    def sabotage(trainer):
        trainer.on("train.ready", lambda event: event.module.head.register_forward_hook(on_call(4)))

    setup = Setup(optimizers=2)
    assert differences(setup.unbroken()[0], resumed_after(setup, sabotage)) == []


def test_a_failure_inside_a_schedulers_step():
    def sabotage(trainer):
        fail = on_call(3)
        trainer.bus.around("scheduler_step", lambda event, work: (work(), fail()))

    assert differences(Setup().unbroken()[0], resumed_after(Setup(), sabotage)) == []


@pytest.mark.parametrize("data", quick_one_in(2, ["shuffled", "stream", "own state", "torchdata"], 1))
def test_every_periodic_checkpoint_resumes_exactly(data, tmp_path):
    def checkpoints():
        return [
            ModelCheckpoint("steps", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint("validations", monitor="val0", save_top_k=-1),
        ]

    flags = {"enable_checkpointing": True, "accumulate_grad_batches": 2, "val_check_interval": 2}
    setup = Setup(data=data, flags=flags, callbacks=checkpoints)
    expected = setup.unbroken()[0]
    paths = sorted(tmp_path.glob("*/*.ckpt"))
    assert len(paths) == 10
    for path in paths:
        assert differences(expected, setup.build("run", seed=1)[1](ckpt_path=path)) == [], path


@pytest.mark.parametrize("data", ["shuffled", "stream", "combined", "own state", "seeded"])
@pytest.mark.parametrize("steps", [3, 5])
def test_a_run_that_ended_at_max_steps_is_continued_in_mid_epoch(data, steps):
    class Plain(Net):
        def on_train_epoch_end(self):
            pass

    trainer, fit = Setup(Plain, data=data, flags={"max_steps": steps}).build("run")
    fit()
    trainer.save_checkpoint("end.ckpt")
    setup = Setup(Plain, data=data)
    expected, found = setup.unbroken()[0], setup.build("run", seed=1)[1](ckpt_path="end.ckpt")
    # The epoch that was cut short has ended twice.
    assert differences(expected, found) == ["/plugin"] * (steps == 3)


def test_an_ordinary_loader_skips_its_indices_without_loading_them():
    class Plain(Net):
        def on_train_epoch_end(self):
            pass

    def fit(samples, **options):
        trainer = sw.Trainer(max_steps=40 + len(options), logger=False, enable_progress_bar=False)
        trainer.fit(Plain(), DataLoader(samples, 2, shuffle=True), **options)

    fit(Samples(100))
    fit(samples := Samples(100), ckpt_path="auto")
    assert len(samples.loaded) == 2


def test_only_the_start_of_the_unfinished_passes_is_heard_again():
    trainer, fit = Setup(optimizers=2).build("run")
    trainer.on("backward.ready", on_call(4))
    with pytest.raises(Boom):
        fit()
    trainer, fit = Setup(optimizers=2).build("run")
    heard = []
    trainer.on("*.ready", lambda event: heard.append((event.machine, event.resumed)))
    trainer.on("forward.started", lambda event: heard.append((event.batch_idx, event.optimizer_idx)))
    fit(ckpt_path="auto")
    heard = heard[heard.index(("train", True)) :]
    again = ["train_batch", "training_batch_loop", "optimizer_loop", "optimizer_step", "closure"]
    assert heard[:10] == [
        ("train", True),
        ("train_epoch", True),
        ("fetch", False),
        *((name, True) for name in again),
        ("forward", False),
        (1, 1),
    ]


def test_torchmetrics_go_on_from_their_state():
    import torchmetrics

    class Measured(Net):
        def __init__(self, optimizers):
            super().__init__(optimizers)
            self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.mean(loss.detach())
            self.all.update(loss.detach())
            self.log("mean", self.mean, on_epoch=True)
            return loss

        def on_train_epoch_end(self):
            self.trail = self.trail + self.all.compute().cumsum(0).sum()

    assert sweep(Setup(Measured), "raise", stride=29) == set()


def test_a_decision_to_stop_early_survives_any_interruption():
    class Stopping(Setup):
        def build(self, folder, seed=0):
            trainer, fit = super().build(folder, seed)
            trainer.early_stopping_callback.patience, trainer.early_stopping_callback.min_delta = 1, 100.0
            return trainer, fit

    setup = Stopping(flags={"max_epochs": 5, **SMALL})
    expected, signals = setup.unbroken()
    assert expected["step"] == (1, 6)
    for place in range(len(signals) - 16, len(signals)):
        for action in ("raise", "save"):
            assert differences(expected, setup.interrupted(place, action=action)) == [], (signals[place], action)


class Episodes(sw.loops.Loop):
    """A user's loop that makes its own data and takes its own steps."""

    @dataclass
    class Count(sw.loops.BaseProgress):
        episodes: int = 0

    def __init__(self, fail_at=None):
        super().__init__()
        self.count, self.fail_at = self.Count(), fail_at

    @property
    def done(self):
        return self.count.episodes == 6

    def reset(self):
        pass

    def advance(self):
        module = self.trainer.module
        loss = module.loss(torch.randn(3, 4))
        if self.count.episodes == self.fail_at:
            raise Boom
        module.optimizers().zero_grad()
        loss.backward()
        module.optimizers().step()
        self.count.episodes += 1


def test_a_users_own_loop_without_a_loader_resumes_with_no_extra_code():
    def train(folder, **options):
        sw.seed_everything(0)
        trainer = quiet_trainer(default_root_dir=folder)
        trainer.fit_loop = Episodes(**options)
        trainer.fit(module := Net(), ckpt_path="auto")
        return {"step": trainer.global_step, **module.state_dict()}

    with pytest.raises(Boom):
        train("broken", fail_at=4)
    assert sw.load_checkpoint("broken/.pl_auto_save.ckpt")["global_step"] == 4
    assert differences(train("unbroken"), train("broken")) == []


@pytest.mark.gpu
def test_the_devices_generator_is_restored():
    with torch.backends.cudnn.flags(deterministic=True):
        assert sweep(Setup(flags={"accelerator": "cuda", "devices": 1}), "raise", stride=53) == set()
