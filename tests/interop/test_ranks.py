"""A Lightning project on several processes."""

import os
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks as theirs

import stepwell as sw
from tests.distributed.ranks import rank, results_of
from tests.interop.project import Data, Model, assert_same_weights, fitted


class Failing(Model):
    fails_at = None

    def on_train_batch_start(self, batch, batch_idx):
        assert self.global_step != self.fails_at
        self.ranks = self.all_gather(self.global_rank).tolist()


def script(folder, strategy, fails_at=None):
    def module():
        made = Failing(dropout=0.3)
        made.fails_at = fails_at
        return made

    saver = theirs.ModelCheckpoint(monitor="val_loss")
    callbacks = [saver, theirs.EarlyStopping("val_loss"), theirs.LearningRateMonitor()]
    flags = {"strategy": strategy, "devices": 2, "callbacks": callbacks, "logger": pl.loggers.CSVLogger(folder)}
    return fitted(sw.Trainer, module, partial(Data, shuffle=True), "auto", default_root_dir=folder, **flags), saver


def unbroken_and_resumed():
    unbroken, _ = script("unbroken", pl.strategies.DDPStrategy())
    with pytest.raises(AssertionError):
        script("broken", "ddp", fails_at=3)
    resumed, saver = script("broken", "ddp")
    assert resumed.ckpt_path is not None
    assert_same_weights(resumed, unbroken)
    assert pl.utilities.rank_zero_only(lambda: True, default=False)() == (rank() == 0)
    return resumed.module.state_dict()["head.1.bias"], resumed.module.ranks, saver.best_model_path, resumed.log_dir


def test_ddp_resumes_exactly_and_all_ranks_agree():
    first, second = results_of(unbroken_and_resumed, 2)
    assert torch.equal(first[0], second[0])
    assert first[1:] == second[1:]
    assert first[1] == [0, 1]
    assert os.path.exists(first[2])
    assert sorted(os.listdir("broken/lightning_logs")) == ["version_0", "version_1"]


def on_two(strategy):
    trainer = fitted(sw.Trainer, partial(Model, norm=False), strategy=strategy, devices=2, logger=False, max_epochs=1)
    return trainer.global_step, float(trainer.callback_metrics["val_loss"])


@pytest.mark.slow
def test_fsdp_trains_as_ddp_does():
    assert results_of(on_two, 2, "fsdp")[0] == pytest.approx(results_of(on_two, 2, "ddp")[0])


@pytest.mark.slow
def test_spawned_workers_hand_back_weights_and_paths():
    trainer, saver = script("spawned", "ddp_spawn")
    assert (type(trainer.module), type(saver)) == (Failing, theirs.ModelCheckpoint)
    best = torch.load(saver.best_model_path)
    assert best["global_step"] == trainer.global_step == 6
    assert_same_weights(Failing.load_from_checkpoint(saver.best_model_path), trainer)
    assert os.listdir("spawned/lightning_logs") == ["version_0"]
    assert trainer.logger.version == 0
