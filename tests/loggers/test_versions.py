"""Which log version a resumed run writes to."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stepwell.callbacks import ModelCheckpoint
from stepwell.loggers import CSVLogger, TensorBoardLogger
from tests.models import Boom, Regressor, fail_at, quiet_trainer

KINDS = [CSVLogger, TensorBoardLogger, partial(TensorBoardLogger, sub_dir="a/b")]


class Logs(Regressor):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss


def trainer(kind, root="logs"):
    torch.manual_seed(0)
    return quiet_trainer(logger=kind(root, name=""), log_every_n_steps=1, enable_checkpointing=False, auto_save=True)


def interrupted(kind):
    with pytest.raises(Boom):
        fail_at(trainer(kind), 5).fit(Logs())


def losses(logger):
    if isinstance(logger, CSVLogger):
        return Path(logger.log_dir, "metrics.csv").read_text().splitlines()[1:]
    return [(each.step, each.value) for each in EventAccumulator(logger.log_dir).Reload().Scalars("loss")]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", KINDS)
def test_auto_goes_on_in_the_version_of_its_checkpoint(kind):
    interrupted(kind)
    (resumed := trainer(kind)).fit(Logs(), ckpt_path="auto")
    (unbroken := trainer(kind, "unbroken")).fit(Logs())
    assert os.listdir("logs") == ["version_0"] and resumed.logger.version == 0
    assert losses(resumed.logger) == losses(unbroken.logger) and len(losses(resumed.logger)) == 8


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_that_another_run_has_taken_since_is_left_alone(kind):
    interrupted(kind)
    shutil.rmtree("logs")
    other = kind("logs", name="")
    other.log_metrics({"theirs": 1}, 7)
    other.finalize("success")
    before = contents("logs/version_0")
    (resumed := trainer(kind)).fit(Logs(), ckpt_path="auto")
    assert resumed.logger.version == 1 and contents("logs/version_0") == before


def test_a_folder_that_setup_has_noted_can_still_be_written_to():
    class Noting(Logs):
        def setup(self, stage):
            self.folder = Path(self.trainer.log_dir)

        def on_train_end(self):
            (self.folder / "notes.txt").write_text("kept")

    with pytest.raises(Boom):
        fail_at(trainer(CSVLogger), 5).fit(Noting())
    (resumed := trainer(CSVLogger)).fit(module := Noting(), ckpt_path="auto")
    assert resumed.logger.version == 0 and (module.folder / "notes.txt").read_text() == "kept"


def test_a_checkpoint_from_before_the_first_row_goes_on_in_the_version_that_it_lies_in():
    def saving(root):
        torch.manual_seed(0)
        saver = ModelCheckpoint(every_n_train_steps=2)
        return quiet_trainer(logger=CSVLogger(root, name=""), log_every_n_steps=3, callbacks=[saver], auto_save=False)

    with pytest.raises(Boom):
        fail_at(saving("logs"), 3).fit(Logs())
    (resumed := saving("logs")).fit(Logs(), ckpt_path="auto")
    (unbroken := saving("unbroken")).fit(Logs())
    assert os.listdir("logs") == ["version_0"]
    assert losses(resumed.logger) == losses(unbroken.logger) and len(losses(resumed.logger)) == 2


@pytest.mark.parametrize("kind", KINDS[:2])
def test_reruns_of_a_finished_job_do_not_pile_up_backups(kind):
    class ByEpoch(Regressor):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_step=False, on_epoch=True)
            return loss

    for _ in range(3):
        (run := quiet_trainer(logger=kind("logs", name=""))).fit(ByEpoch(), ckpt_path="auto")
    assert len(losses(run.logger)) == 2 and len(list(Path("logs").rglob("*.bak"))) <= 1
