"""A skipped batch is a `continue` in a hand-written loop."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import stepwell as sw
from tests.core.parts import assert_same_bits, listen
from tests.marks import quick_one_in
from tests.models import boom, quiet_trainer
from tests.recovery.runs import Samples, Setup, differences


class Model(sw.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))

    def training_step(self, batch, batch_idx):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def data():
    return DataLoader(Samples(), 2, shuffle=True)


def by_hand(model, window, skipped):
    sw.seed_everything(0)
    [optimizer], [config] = model.configure_optimizers()
    steps = pending = 0
    for epoch in range(2):
        for index, batch in enumerate(data()):
            if (epoch, index) not in skipped:
                (model.training_step(batch, index) / window).backward()
                pending += 1
            if pending and ((index + 1) % window == 0 or index == 4):
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                config["scheduler"].step()
                steps, pending = steps + 1, 0
    return steps


@pytest.mark.parametrize("window", [1, 2, 3])
@pytest.mark.parametrize("skipped", [[(0, 0)], [(0, 1), (1, 2)], [(0, 4)], [(1, 2), (1, 3), (1, 4)]])
def test_the_weights_are_those_of_a_loop_that_continues(window, skipped):
    model, runtime = Model(), sw.Runtime(max_epochs=2, accumulate_grad_batches=window, gradient_clip_val=0.5)
    expected = copy.deepcopy(model)
    steps = by_hand(expected, window, skipped)
    for batch in reversed(skipped):
        runtime.skip_batch(*batch)
    heard = [
        listen(runtime, name, lambda e: (runtime.current_epoch, e.batch_idx)) for name in ("train_batch.*", "forward.*")
    ]
    sw.seed_everything(0)
    runtime.fit(model, data())
    assert_same_bits(model, expected)
    assert (runtime.global_step, runtime.skipped_batches) == (steps, skipped)
    assert {*heard[0]} == {*heard[1]} == {(epoch, index) for epoch in range(2) for index in range(5)} - {*skipped}


def test_an_update_at_a_skipped_batch_is_saved_and_logged_like_any_other():
    class Logs(Model):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx))
            return super().training_step(batch, batch_idx)

    saver, logger = (
        sw.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1),
        sw.loggers.CSVLogger("."),
    )
    trainer = quiet_trainer(
        max_epochs=1, accumulate_grad_batches=2, callbacks=saver, logger=logger, log_every_n_steps=1
    )
    trainer.skip_batch(0, 1)
    trainer.fit(Logs(), data())
    assert sw.load_checkpoint("step=0.ckpt")["skipped_batches"] == [(0, 1)]
    with open(f"{trainer.log_dir}/metrics.csv") as file:
        assert file.read().split()[1:] == ["0,0,0.0", "0,1,3.0", "0,2,4.0"]


class Skipping(Setup):
    def build(self, folder, seed=0):
        trainer, fit = super().build(folder, seed)
        if seed == 0:  # A resumed run has the list from its checkpoint.
            for batch in ((0, 1), (1, 0), (1, 2)):
                trainer.skip_batch(*batch)
        return trainer, fit


@pytest.mark.parametrize("data", quick_one_in(2, ["shuffled", "stream"]))
def test_a_run_resumes_from_every_signal_of_a_skip(data):
    flags = {"accumulate_grad_batches": 2, "limit_train_batches": 3, "limit_val_batches": 1, "precision": 16}
    setup = Skipping(data=data, flags=flags)
    expected, signals = setup.unbroken()
    first = signals.index("skip.ready")
    places = {
        *range(first - 4, signals.index("skip.completed") + 2),
        *(at for at, name in enumerate(signals) if "skip" in name),
    }
    for place in sorted(places):
        assert differences(expected, setup.interrupted(place)) == [], (place, signals[place])


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("signal", ["fetch.processed", "train_batch.ready", "forward.processed", "backward.ready"])
def test_a_batch_that_fails_is_undone_and_skipped(signal, window):
    setup = Setup(flags={"accumulate_grad_batches": window})
    told, fit = setup.build("told")
    told.skip_batch(1, 1)
    expected = fit()
    trainer, fit = setup.build("run")
    bad = lambda e: trainer.training and (trainer.current_epoch, e.batch_idx) == (1, 1) and not trainer.skipped_batches  # noqa: E731
    trainer.on(signal, boom, when=bad)
    trainer.on("train_epoch.failed", lambda _: (trainer.skip_batch(1, 1), trainer.rewind()))
    assert differences(expected, fit()) == []


def test_a_batch_that_one_optimizer_has_learnt_from_is_skipped_in_part_with_a_warning():
    trainer, fit = Setup(optimizers=2).build("run")
    trainer.on("forward.started", boom, when=lambda e: (trainer.global_step, e.optimizer_idx) == (2, 1))
    trainer.on("train_batch.failed", lambda e: (trainer.skip_batch(0, e.batch_idx), trainer.rewind()))
    with pytest.warns(UserWarning, match="Batch 2 of epoch 0 can be skipped only in part"):
        assert fit()["step"] == (1, 10)


@pytest.mark.parametrize("batch", [(-1, 0), (0, "1"), (0.5, 0)])
def test_only_whole_numbers_name_a_batch(batch):
    with pytest.raises(sw.MisconfigurationException, match="Give an int"):
        sw.Runtime().skip_batch(*batch)
