import os
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.tuning import LRFinder, Tuner
from tests.callbacks.helpers import trainer, weights
from tests.models import Boom, Regressor, boom, loader


class Tunable(Regressor):
    """Runs out of memory above `room` samples, as the device that we lack would."""

    def __init__(self, lr=1e-3, batch_size=2, room=1000):
        torch.manual_seed(0)
        super().__init__()
        self.lr, self.batch_size, self.room = lr, batch_size, room

    def forward(self, inputs):
        if len(inputs) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.layer(inputs)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]

    def train_dataloader(self):
        return DataLoader(loader(25).dataset, self.batch_size)

    predict_dataloader = train_dataloader


@pytest.mark.parametrize(("mode", "rates"), [("exponential", [0.01, 0.03, 0.09]), ("linear", [0.01, 0.05, 0.09])])
@pytest.mark.parametrize("window", [1, 2])
def test_the_range_test_is_that_of_a_hand_written_loop(mode, rates, window):
    module, batches, seen, expected = Tunable(), iter(loader(6)), [], []
    for rate in rates:
        optimizer = torch.optim.SGD(module.parameters(), lr=rate)
        optimizer.zero_grad()
        loss = sum(module.loss(next(batches)) for _ in range(window)) / window
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
        shares = [0.98**age for age in reversed(range(len(seen)))]
        expected.append(sum(share * each for share, each in zip(shares, seen, strict=True)) / sum(shares))
    finder = Tuner(trainer(accumulate_grad_batches=window)).lr_find(
        Tunable(), loader(6), min_lr=0.01, max_lr=0.09, num_training=3, mode=mode, update_attr=False
    )
    assert finder.results == {"lr": pytest.approx(rates), "loss": pytest.approx(expected, rel=1e-5)}


def test_tune_sets_a_rate_that_trains_better_and_stops_when_the_loss_explodes():
    data = list(loader(1, 16))

    def final_loss(module):
        trainer(max_steps=1, limit_val_batches=0).fit(module, data)
        return module.loss(data[0]).item()

    module = Tunable()
    finder = trainer(auto_lr_find=True).tune(module, data, lr_find_kwargs={"max_lr": 1e4})["lr_find"]
    assert module.lr == finder.suggestion()
    assert 0.01 < module.lr < 1
    assert len(finder.results["lr"]) < 100
    assert final_loss(module) < final_loss(Tunable())


@pytest.mark.parametrize(("flag", "name"), [(True, "learning_rate"), ("eta", "eta")])
def test_the_rate_is_set_among_the_hyperparameters_too(flag, name):
    class Saved(Regressor):
        def __init__(self, learning_rate=7.0, eta=7.0):
            super().__init__()
            self.save_hyperparameters()

    finder = trainer(auto_lr_find=flag).tune(module := Saved(), loader(1, 16))["lr_find"]
    assert dict(module.hparams) == {"learning_rate": 7.0, "eta": 7.0, name: finder.suggestion()}


def test_manual_optimization_gives_the_same_curve():
    class Manual(Tunable):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.lr_schedulers().step()

    curves = [Tuner(trainer()).lr_find(kind(), num_training=8, update_attr=False).results for kind in (Tunable, Manual)]
    assert curves[0] == curves[1]
    assert len(curves[0]["lr"]) == 8


def test_the_suggestion_is_the_steepest_fall_and_the_plot_marks_it():
    finder = LRFinder()
    finder.results = {"lr": [2.0**power for power in range(17)], "loss": [99, *[9] * 10, 8, 5, 2, 1, 4, float("nan")]}
    assert finder.suggestion() == 2.0**12
    axes = (figure := finder.plot(suggest=True)).axes[0]
    assert (axes.get_xscale(), axes.lines[1].get_xydata().tolist()) == ("log", [[2.0**12, 5]])
    assert axes.lines[0].get_ydata()[:2].tolist() == [99, 9]
    assert figure.canvas.manager is None


def test_without_a_suggestion_the_rate_stays():
    with pytest.warns(UserWarning, match="no suggestion after 5 steps"):
        Tuner(trainer()).lr_find(module := Tunable(), num_training=5)
    assert module.lr == 1e-3


@pytest.mark.parametrize(
    ("room", "options", "size"),
    [
        (21, {}, 16),
        (21, {"mode": "binsearch"}, 21),
        (21, {"mode": "binsearch", "init_val": 40, "method": "predict"}, 21),
        (5, {"init_val": 32}, 4),
        (1000, {"init_val": 16}, 50),
        (1000, {"max_trials": 2}, 4),
        (1000, {"max_val": 5}, 5),
    ],
)
def test_the_largest_batch_that_fits_is_found(room, options, size):
    assert Tuner(trainer()).scale_batch_size(module := Tunable(room=room), **options) == size
    assert module.batch_size == size


def test_tune_sets_the_batch_size_of_a_data_module():
    class Data(sw.DataModule):
        batch_size = 1

        def train_dataloader(self):
            return DataLoader(loader(25).dataset, self.batch_size)

    results = trainer(auto_scale_batch_size="binsearch").tune(Tunable(room=3), datamodule=(data := Data()))
    assert (results, data.batch_size) == ({"scale_batch_size": 3}, 3)


def test_another_error_is_raised_and_leaves_the_module_as_it_was():
    (module := Tunable()).on_train_epoch_end = boom
    with pytest.raises(Boom):
        Tuner(trainer()).scale_batch_size(module, init_val=8)
    assert (module.batch_size, weights(module)) == (2, weights(Tunable()))


@pytest.mark.parametrize("precision", [32, 64, 16])
def test_tuning_changes_nothing_that_training_computes_and_writes_no_file(precision):
    class Busy(Tunable):
        def __init__(self):
            super().__init__(batch_size=4)
            random.seed(0)
            self.norm, self.head, self.seen = nn.BatchNorm1d(2), None, []
            self.order = torch.Generator().manual_seed(5)

        def setup(self, stage):
            self.head = self.head or nn.Linear(2, 2)

        def configure_callbacks(self):
            return ModelCheckpoint()

        def training_step(self, batch, batch_idx):
            self.seen.append(batch_idx)
            outputs = self.head(nn.functional.dropout(self.norm(self(batch[0])), 0.2))
            self.log("loss", loss := (outputs - batch[1]).square().mean() * random.random() / len(self.seen))
            self.logger.log_metrics({"direct": 1.0}, step=self.global_step)
            return loss

        def train_dataloader(self):
            return DataLoader(loader(16).dataset, self.batch_size, shuffle=True, generator=self.order)

    def make():
        return trainer(max_epochs=1, logger=sw.loggers.CSVLogger("logs"), precision=precision)

    module, run = Busy(), make()
    Tuner(run).lr_find(module, num_training=12, update_attr=False)
    assert Tuner(run).scale_batch_size(module, max_val=4) == 4
    assert (os.listdir(), run.global_step, run.callback_metrics) == ([], 0, {})
    assert all(each.grad is None and each.dtype is torch.float32 for each in module.parameters())
    run.fit(module)
    make().fit(untuned := Busy())
    assert weights(module) == weights(untuned)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tuner: tuner.lr_find(Regressor()), "'lr' or 'learning_rate'"),
        (lambda tuner: tuner.lr_find(Tunable(), min_lr=2), "min_lr=2"),
        (lambda tuner: tuner.lr_find(Tunable(), mode="cosine"), "'cosine'"),
        (lambda tuner: tuner.lr_find(Tunable(), num_training=1), "num_training=1"),
        (lambda tuner: tuner.lr_find(Tunable(), iter(loader())), "only once"),
        (lambda tuner: tuner.scale_batch_size(Regressor()), "'batch_size'"),
        (lambda tuner: tuner.scale_batch_size(Tunable(), loader()), "passed in"),
        (lambda tuner: tuner.scale_batch_size(Tunable(), mode="guess"), "'guess'"),
        (lambda tuner: tuner.scale_batch_size(Tunable(room=0)), "batch size of 1"),
    ],
)
def test_what_cannot_be_tuned_is_refused(call, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        call(Tuner(trainer()))


def test_fast_dev_run_tunes_nothing():
    with pytest.warns(UserWarning, match="fast_dev_run"):
        assert trainer(fast_dev_run=True, auto_lr_find=True).tune(Tunable()) == {"lr_find": None}
