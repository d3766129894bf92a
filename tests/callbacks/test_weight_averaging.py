import copy
import re

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import stepwell as sw
from stepwell.callbacks import EMAWeightAveraging, ModelCheckpoint, WeightAveraging
from tests.callbacks.helpers import fail_at, trainer, weights
from tests.models import Boom, Regressor


class Net(Regressor):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 2))

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))


def floats(module):
    return {name: value for name, value in module.state_dict().items() if value.is_floating_point()}


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, range(1, 13)),
        ({"decay": 0.75}, range(1, 13)),
        ({"use_buffers": False}, range(1, 13)),
        ({"interval": "epoch", "update_starting_at_epoch": 1}, [8, 12]),
        ({"update_every_n_steps": 3, "update_starting_at_step": 2}, [3, 6, 9, 12]),
        ({"avg_fn": lambda average, new, count: torch.maximum(average, new)}, range(1, 13)),
    ],
)
def test_fit_ends_with_the_average_of_an_undisturbed_training(options, steps):
    plain, run = Net(), trainer(max_epochs=3)
    ema = get_ema_multi_avg_fn(options["decay"]) if "decay" in options else None
    expected = AveragedModel(
        plain.layer, avg_fn=options.get("avg_fn"), multi_avg_fn=ema, use_buffers=options.get("use_buffers", True)
    )
    run.on("train_batch.completed", lambda event: run.global_step in steps and expected.update_parameters(plain.layer))
    run.fit(plain)
    trainer(averaging := WeightAveraging(**options), max_epochs=3).fit(module := Net())
    torch.testing.assert_close(floats(module.layer), floats(expected.module))
    assert averaging.n_averaged == len(steps)


def test_an_accumulation_window_counts_once():
    trainer(averaging := EMAWeightAveraging(), max_epochs=1, accumulate_grad_batches=2).fit(Net())
    assert (averaging.n_averaged, averaging.decay) == (2, 0.999)


@pytest.mark.parametrize("weights_only", [False, True])
def test_validation_and_the_checkpoint_have_the_average(weights_only):
    saver = ModelCheckpoint("out", "{epoch}", "loss", save_top_k=-1, save_weights_only=weights_only)
    trainer(WeightAveraging(), saver, max_epochs=2).fit(Net())
    trainer(WeightAveraging(), max_epochs=1).fit(one_epoch := Net())
    path, score = next(iter(saver.best_k_models.items()))
    assert weights(path) == weights(one_epoch)
    (run := trainer()).validate(one_epoch, verbose=False)
    assert run.callback_metrics["loss"] == score


def averaged(**flags):
    return trainer(WeightAveraging(decay=0.5), **{"max_epochs": 2, **flags})


@pytest.fixture(scope="module")
def whole():
    (run := averaged()).fit(Net())
    return weights(run.module), run.callback_metrics["loss"]


PLACES = [
    ("backward.processed", 6),
    ("train_batch.processed", 6),
    ("train_batch.completed", 6),
    ("validation.ready", 1),
    ("validation_batch.started", 2),
    ("validation_batch.started", 4),
    ("validation.processed", 1),
    ("validation.completed", 1),
    ("train_epoch.completed", 2),
    ("train.processed", 1),
]


@pytest.mark.parametrize(("signal", "count"), PLACES)
def test_a_resume_after_a_failure_is_exact(whole, signal, count):
    with pytest.raises(Boom):
        fail_at(averaged(auto_save=True), signal, count).fit(Net())
    (run := averaged()).fit(Net(), ckpt_path=".pl_auto_save.ckpt")
    assert (weights(run.module), run.callback_metrics["loss"]) == whole


@pytest.mark.parametrize(("signal", "count"), PLACES)
def test_a_resume_from_a_checkpoint_taken_anywhere_is_exact(whole, signal, count):
    run, heard = averaged(num_sanity_val_steps=0), []
    run.on(signal, lambda event: heard.append(1) or (len(heard) == count and run.save_checkpoint("here.ckpt")))
    run.fit(Net())
    assert weights(run.module) == whole[0]
    (run := averaged()).fit(Net(), ckpt_path="here.ckpt")
    assert (weights(run.module), run.callback_metrics["loss"]) == whole


def test_more_training_goes_on_from_the_trained_weights_not_the_average(whole):
    (run := averaged(max_epochs=1)).fit(module := Net())
    run.save_checkpoint("end.ckpt")
    assert weights("end.ckpt") == weights(module)
    run.fit_loop.max_epochs = 2
    run.fit(module)
    averaged().fit(resumed := Net(), ckpt_path="end.ckpt")
    assert weights(module) == weights(resumed) == whole[0]


def test_a_failure_in_validation_leaves_the_trained_weights_in_the_module():
    trainer(max_epochs=1).fit(plain := Net())
    with pytest.raises(Boom):
        fail_at(run := averaged(), "validation_batch.started", 1).fit(module := Net())
    assert weights(module) == weights(plain)
    assert copy.deepcopy(run.callbacks[0]).n_averaged == 4


def test_tied_weights_are_averaged_under_each_of_their_names():
    module = Net()
    module.twin = module.layer[0]
    trainer(WeightAveraging(), saver := ModelCheckpoint("out"), max_epochs=1).fit(module)
    assert weights(saver.best_model_path) == weights(module)


@pytest.mark.parametrize(
    "options", [{"decay": 2}, {"interval": "batch"}, {"update_every_n_steps": 0}, {"decay": 0.5, "avg_fn": max}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(options))):
        WeightAveraging(**options)


def test_two_averages_are_refused():
    with pytest.raises(sw.MisconfigurationException, match="only one"):
        trainer(WeightAveraging(), EMAWeightAveraging(), max_epochs=1).fit(Net())


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        self.register_buffer("seen", torch.zeros(()))
        self.fixed = nn.Parameter(torch.tensor([0.5, -torch.inf]), requires_grad=False)

    def on_train_batch_start(self, batch, batch_idx):
        self.seen += 1


@pytest.mark.parametrize("decay", [None, 0.9])
def test_constants_and_buffers_that_are_no_statistics_are_left_alone(tmp_path, decay):
    module, run = Masked(), trainer(WeightAveraging(decay=decay), max_epochs=2)
    run.on("validation.completed", lambda event: run.save_checkpoint(tmp_path / "a.ckpt"), durable=True)
    run.fit(module)
    for state in (module.state_dict(), sw.load_checkpoint(tmp_path / "a.ckpt")["state_dict"]):
        assert torch.equal(state["mask"], Masked().mask) and torch.equal(state["fixed"], Masked().fixed)
        assert state["seen"] == run.global_step


def test_a_file_in_which_every_buffer_was_averaged_resumes_with_the_trained_buffers(tmp_path, monkeypatch):
    whole, resumed = Masked(), Masked()
    trainer(WeightAveraging(), max_epochs=2).fit(whole)
    with monkeypatch.context() as patch:
        patch.setattr("stepwell.callbacks.weight_averaging._STATISTIC", re.compile(""))
        first = trainer(WeightAveraging(), max_epochs=1)
        first.on("train_epoch.completed", lambda event: first.save_checkpoint(tmp_path / "a.ckpt"), durable=True)
        first.fit(Masked())
    assert sw.load_checkpoint(tmp_path / "a.ckpt")["state_dict"]["seen"] < first.global_step
    trainer(WeightAveraging(), max_epochs=2).fit(resumed, ckpt_path=tmp_path / "a.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
