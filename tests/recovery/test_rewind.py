"""A run that goes back, from anywhere to anywhere, ends with the bits of one that never did."""

import pytest
import torch
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import WeightAveraging
from tests.marks import quick_one_in
from tests.models import Boom, Regressor, boom, quiet_trainer
from tests.recovery.runs import Collecting, Manual, Net, Samples, Setup, differences

SMALL = {"limit_train_batches": 3, "limit_val_batches": 1, "inspector": False, "watchdog": False}
SETUPS = {
    "accumulating": Setup(optimizers=2, flags={"accumulate_grad_batches": 2, **SMALL}),
    "validating in mid-window": Setup(flags={"accumulate_grad_batches": 3, "val_check_interval": 2, **SMALL}),
    "collecting outputs": Setup(Collecting, data="stream", flags=SMALL),
    "manual": Setup(Manual, flags=SMALL),
    "loss scaling": Setup(optimizers=2, flags={"precision": 16, "accumulate_grad_batches": 2, **SMALL}),
    "averaging": Setup(callbacks=lambda: [WeightAveraging()], flags=SMALL),
    "stopping in mid-epoch": Setup(flags={"max_steps": 5, **SMALL}),
}


def at_signal(trainer, place, action):
    """Calls `action` at the `place`th signal of the loops."""
    heard = []

    def count(event):
        of_the_loops = trainer.machine(event.machine).resumable and not trainer.sanity_checking
        if of_the_loops and event.state not in ("failed", "suspended"):
            heard.append(event.name)
            if len(heard) == place + 1:
                action()

    trainer.on("*", count, durable=True, order=sw.Order.USER + (1 if place % 2 else -1))
    return heard


def unbroken(setup):
    trainer, fit = setup.build("whole")
    signals = at_signal(trainer, -1, None)
    return fit(), signals


def rewound(setup, to, place):
    """The outcome after going back from the signal `place` to a point from the signal `to`. `None` if that is torn."""
    trainer, fit = setup.build("run")
    points, arrivals = [], []

    def capture():
        if not trainer.checkpoint_connector.dump()["stepwell"]["torn"]:
            points.append(trainer.capture())

    at_signal(trainer, to, capture)
    at_signal(trainer, place, lambda: points and trainer.rewind(points[0]))
    trainer.on("rewound", lambda event: arrivals.append(event.point))
    found = fit()
    assert arrivals == points
    return found if points else None


def sweep(setup, stride, first=0):
    """From every `stride`th pair of a signal and a batch that was completed by then."""
    expected, signals = unbroken(setup)
    batches = [0, *(place for place, name in enumerate(signals) if name == "train_batch.completed")]
    pairs = [(to, place) for place in range(len(signals)) for to in batches if to <= place]
    for to, place in pairs[first::stride]:
        assert differences(expected, rewound(setup, to, place)) == [], f"from {place}, {signals[place]}, to {to}"


@pytest.mark.parametrize("name", quick_one_in(3, SETUPS))
def test_from_a_spread_of_signals_to_earlier_batches(name):
    sweep(SETUPS[name], stride=53, first=len(name))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(2))
@pytest.mark.parametrize("name", ["accumulating", "manual"])
def test_from_every_signal_to_every_earlier_batch(name, first):
    sweep(SETUPS[name], stride=2, first=first)


@pytest.mark.parametrize("name", quick_one_in(3, SETUPS, 1))
def test_to_a_point_from_any_signal(name):
    expected, signals = unbroken(SETUPS[name])
    for to in range(len(name) % 7, len(signals), 19):
        found = rewound(SETUPS[name], to, min(to + 70, len(signals) - 1))
        assert name == "manual" if found is None else differences(expected, found) == [], (to, signals[to])


@pytest.mark.parametrize("name", quick_one_in(3, [name for name in SETUPS if name != "manual"], 2))
def test_a_failure_at_any_signal_is_undone_and_tried_again(name):
    expected, signals = unbroken(SETUPS[name])
    for place in range(len(name) % 5, len(signals), 17):
        trainer, fit = SETUPS[name].build("run")
        at_signal(trainer, place, boom)
        trainer.on("*.failed", lambda event: event.trainer.rewind())
        assert differences(expected, fit()) == [], (place, signals[place])
        assert trainer.state.finished


def test_a_point_serves_many_times_and_all_is_back_when_rewound_is_heard():
    setup, seen, points, set_ups = SETUPS["accumulating"], [], [], []
    trainer, fit = setup.build("run")

    def state():
        weights = {key: each.clone() for key, each in trainer.module.state_dict().items()}
        return {"weights": weights, "step": trainer.global_step, "generator": torch.get_rng_state()}

    def capture(event):
        points.append(trainer.capture())
        seen.append(state())

    trainer.on("setup.started", set_ups.append)
    trainer.on("train_batch.completed", capture, every=2, once=True, order=sw.Order.REPORT + 1)
    trainer.on("validation.started", lambda _: trainer.rewind(points[0]), when=lambda _: points and len(seen) < 4)
    trainer.on("rewound", lambda _: seen.append(state()))
    assert differences(unbroken(setup)[0], fit()) == []
    assert [differences(seen[0], each) for each in seen] == [[]] * 4
    assert len(set_ups) == 1


@pytest.mark.parametrize("way", ["rewind", "restore"])
def test_a_handler_goes_back_to_a_file(way):
    setup = SETUPS["accumulating"]
    trainer, fit = setup.build("run")
    go_back = trainer.rewind if way == "rewind" else trainer.checkpoint_connector.restore
    at_signal(trainer, 40, lambda: trainer.save_checkpoint("early.ckpt"))
    heard = at_signal(trainer, 250, lambda: go_back("early.ckpt"))
    expected, signals = unbroken(setup)
    assert differences(expected, fit()) == []
    assert len(heard) > len(signals) + 200


def test_between_runs_the_next_fit_goes_on_from_the_point():
    setup, points = SETUPS["accumulating"], []
    trainer, fit = setup.build("run")
    at_signal(trainer, 120, lambda: points.append(trainer.capture()))
    expected = fit()["weights"]
    expected = {key: each.clone() for key, each in expected.items()}
    trainer.rewind(points[0])
    assert trainer.global_step == points[0].global_step == 1
    assert differences(expected, fit()["weights"]) == []
    assert differences(expected, setup.build("other", seed=1)[1](ckpt_path=points[0])["weights"]) == []


def test_layers_that_were_unfrozen_since_are_frozen_again():
    class Unfreezing(Net):
        def configure_optimizers(self):
            self.body.requires_grad_(False)
            return torch.optim.Adam(self.head.parameters())

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.body.requires_grad_(True)
                self.trainer.optimizers[0].add_param_group({"params": self.body.parameters()})

    setup = Setup(Unfreezing, flags=SMALL)
    expected, signals = unbroken(setup)
    for to in (30, len(signals) - 80):
        assert differences(expected, rewound(setup, to, len(signals) - 1)) == []


def test_a_plugin_can_keep_its_state_through_a_rewind():
    class Counter:
        def __init__(self, keep):
            self.keep_on_rewind, self.batches = keep, 0

        def attach(self, runtime):
            runtime.on("train_batch.processed", lambda _: setattr(self, "batches", self.batches + 1))

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    counters, points = [Counter(True), Counter(False)], []
    trainer = quiet_trainer(plugins=counters, max_epochs=1)
    trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()), once=True)
    trainer.on("train.completed", lambda _: trainer.rewind(points[0]), once=True)
    trainer.fit(Regressor())
    assert [each.batches for each in counters] == [7, 4]


def test_a_torn_update_cannot_be_undone_without_a_point_but_can_with_one():
    def run(from_point):
        trainer, fit = Setup(flags=SMALL).build("run")
        points, failures = [], iter([False, False, True])
        trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()), once=True)
        trainer.bus.around("optimizer_step", lambda _, work: (work(), next(failures, False) and boom()))
        trainer.on("train_batch.failed", lambda _: trainer.rewind(*points[:from_point]))
        return fit()

    with pytest.raises(Boom) as caught:
        run(from_point=False)
    assert "can't undo this batch, since an optimizer was in the middle" in " ".join(caught.value.__notes__)
    assert differences(unbroken(Setup(flags=SMALL))[0], run(from_point=True)) == []


def test_what_cannot_work_is_refused_in_the_handler_and_the_run_goes_on():
    other, refusals = quiet_trainer(max_epochs=1), []
    other.fit(Net(), DataLoader(Samples(), 2))
    other.save_checkpoint("other.ckpt")
    other.save_checkpoint("weights.ckpt", weights_only=True)
    trainer = quiet_trainer(max_epochs=1)

    def attempt(point):
        try:
            trainer.rewind(point)
        except Exception as error:
            refusals.append(str(error))

    for point in (None, "missing.ckpt", "other.ckpt", "weights.ckpt", 3):
        trainer.on("train_batch.completed", lambda _, point=point: attempt(point), once=True)
    trainer.on("run.completed", lambda _: attempt(trainer.capture()))
    trainer.fit(Regressor())
    expected = ["none is", "no checkpoint", "another model", "only the weights", "doesn't name", "already ending"]
    assert [words for words, found in zip(expected, refusals, strict=True) if words not in found] == []
    assert trainer.global_step == 4
    with pytest.raises(sw.MisconfigurationException, match="Recovery"):
        sw.Runtime().capture()
