import copy
import pickle
import tracemalloc

import pytest
import torch
from torchmetrics import CatMetric, MeanAbsoluteError, MeanMetric, MeanSquaredError, MetricCollection, SumMetric

from stepwell.metrics import Metrics
from tests.metrics.scripted import Scripted, floats, quiet_trainer
from tests.models import Boom, Regressor, boom, fail_at, loader


def test_a_metric_gives_step_values_and_is_reset_after_the_end_hooks():
    seen = []

    def step(module, batch, index):
        module.total(index + 1)
        module.log("total", module.total, on_epoch=True)

    module = Scripted(train=step, on_train_epoch_end=lambda m: seen.append(float(m.total.compute())))
    module.total = SumMetric()
    trainer = quiet_trainer(max_epochs=2)
    trainer.fit(module)
    assert seen == [10, 10] and not module.total.update_called
    assert floats(trainer.callback_metrics) == {"total": 10, "total_step": 4, "total_epoch": 10}


def test_one_metric_serves_test_and_then_fit():
    def step(module, batch, index):
        module.total.update(1)
        module.log("n", module.total)

    module, trainer = Scripted(val=step, test=step), quiet_trainer()
    module.total = SumMetric()
    assert trainer.test(module, loader(5), verbose=False) == [{"n": 5}]
    trainer.fit(module)
    assert floats(trainer.callback_metrics) == {"n": 2}


def test_the_sanity_check_leaves_no_trace_in_a_metric_that_is_not_logged():
    module = Scripted(val=lambda m, b, i: m.total.update(1))
    module.total = SumMetric()
    quiet_trainer(num_sanity_val_steps=2).fit(module)
    assert module.total.compute() == 2


class Measured(Regressor):
    def __init__(self):
        super().__init__()
        self.mean, self.seen = MeanMetric(), CatMetric()
        self.errors = MetricCollection(
            {"mse": MeanSquaredError(), "rmse": MeanSquaredError(squared=False), "mae": MeanAbsoluteError()}
        )

    def on_train_epoch_start(self):
        self.log("start", self.global_step, reduce_fx="sum")

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean(loss)
        self.seen.update(loss.detach())
        self.log_dict({"loss": loss, "metric": self.mean}, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def validation_step(self, batch, batch_idx):
        self.errors.update(self(batch[0]), batch[1])
        self.log_dict(self.errors)
        self.log("val", self.loss(batch))


def recording_trainer(history, **flags):
    trainer = quiet_trainer(**{"max_epochs": 2, "auto_save": True, **flags})

    def note(event):
        history[trainer.current_epoch] = floats(trainer.callback_metrics)

    trainer.on("train_epoch.completed", note)
    return trainer


@pytest.fixture
def unbroken():
    history, module = {}, Measured()
    recording_trainer(history).fit(module)
    torch.manual_seed(0)
    return history, module


def test_a_collection_agrees_with_the_plain_mean(unbroken):
    for values in unbroken[0].values():
        assert values["mse"] == pytest.approx(values["val"]) == pytest.approx(values["rmse"] ** 2)


@pytest.mark.parametrize(
    ("signal", "passes"),
    [
        ("backward.ready", 1),
        ("backward.ready", 5),
        ("backward.ready", 7),
        ("train_batch.processed", 6),
        ("validation_batch.ready", 4),
        ("forward.processed", 12),
        ("validation.processed", 2),
        ("train_epoch.processed", 2),
    ],
)
def test_epoch_values_and_metric_states_resume_exactly(unbroken, signal, passes):
    history = {}
    trainer = recording_trainer(history)
    trainer.on(signal, boom, every=passes)
    with pytest.raises(Boom):
        trainer.fit(Measured())
    module = Measured()
    recording_trainer(history).fit(module, ckpt_path=".pl_auto_save.ckpt")
    assert history == unbroken[0]
    assert torch.equal(module.seen.compute(), unbroken[1].seen.compute())


@pytest.mark.parametrize("through_a_file", [False, True])
def test_an_epoch_cut_short_by_max_steps_keeps_its_values_for_the_fit_that_finishes_it(unbroken, through_a_file):
    history, module = {}, Measured()
    trainer = recording_trainer(history, max_steps=6)
    trainer.fit(module)
    if through_a_file:
        trainer.save_checkpoint("cut.ckpt")
        recording_trainer(history).fit(Measured(), ckpt_path="cut.ckpt")
    else:
        trainer.test(module, verbose=False)
        trainer.fit_loop.max_steps = None
        trainer.fit(module)
    assert history == unbroken[0]


def test_a_trainer_that_has_logged_can_be_copied():
    trainer = quiet_trainer()
    trainer.fit(Measured())
    for twin in (copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))):
        assert twin.callback_metrics == trainer.callback_metrics != {}


def test_a_restore_point_does_not_copy_a_metrics_growing_list():
    module, trainer, costs = Scripted(train=lambda m, b, i: m.seen.update(float(i))), quiet_trainer(), []
    module.seen = CatMetric()
    (metrics,) = (each for each in trainer.plugins if isinstance(each, Metrics))

    @trainer.on("train_batch.completed", every=300)
    def measure(event):
        tracemalloc.start()
        metrics.freeze_state()
        costs.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    trainer.fit(module, loader(900))
    # A copy would take 8 bytes for each item. One reading may catch the list as it grows.
    assert min(costs[1:]) < costs[0] + 300 * 8 / 2


@pytest.mark.parametrize("change", ["update", "forward", "reset", "replace"])
def test_a_list_state_goes_back_to_the_start_of_the_failed_batch(change):
    def step(module, batch, index):
        if change == "reset" and index == 2:
            module.seen.reset()
        (module.seen if change == "forward" else module.seen.update)(torch.tensor([float(index)]))
        if change == "replace" and index >= 3:
            module.seen.value[1] = module.seen.value.pop()

    def build():
        module = Scripted(train=step)
        module.seen = CatMetric()
        return module

    quiet_trainer().fit(unbroken := build(), loader(7))
    for failing in (2, 3, 5):
        with pytest.raises(Boom):
            fail_at(quiet_trainer(auto_save=True), failing, "backward.ready").fit(build(), loader(7))
        quiet_trainer().fit(resumed := build(), loader(7), ckpt_path=".pl_auto_save.ckpt")
        assert resumed.seen.compute().tolist() == unbroken.seen.compute().tolist()
