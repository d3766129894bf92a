"""A logger's error or a failed periodic save doesn't end a healing run, unless it can no longer save at all."""

import csv
import errno
import os
import warnings
from pathlib import Path

import pytest
import torch

from stepwell import storage
from stepwell.callbacks import LearningRateMonitor, ModelCheckpoint
from stepwell.healing import BudgetSpentError, RetryOutputs
from stepwell.loggers import CSVLogger
from stepwell.loggers.table import Table
from tests.models import Regressor, loader, quiet_trainer


class Logs(Regressor):
    def training_step(self, batch, batch_idx):
        self.log("seen", float(self.global_step))
        self.log("score", [5.0, 1.0, 3.0, 4.0][self.global_step % 4])
        return self.loss(batch)


class Remote:
    def __init__(self, failing):
        self.failing, self.calls, self.steps = failing, 0, []

    def log_metrics(self, metrics, step):
        self.calls += 1
        if self.failing(self.calls):
            raise ConnectionError("the server is away")
        self.steps += [step] * ("seen" in metrics)


def fit(*plugins, **flags):
    trainer = quiet_trainer(
        **{"max_epochs": 1, "limit_val_batches": 0, "log_every_n_steps": 1, **flags}, plugins=list(plugins)
    )
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        trainer.fit(Logs(), loader())
    return trainer, [str(each.message) for each in warned]


def outline(trainer):
    return [(each["kind"], each["action"]) for each in trainer.incidents]


def full_disk(monkeypatch, failing):
    """Has the writes of checkpoints fail for which `failing(number, path)` is true."""
    write, calls = storage.write, []

    def maybe(path, *args, **kwargs):
        if ".ckpt" in str(path):
            calls.append(path)
            if failing(len(calls), str(path)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, *args, **kwargs)

    monkeypatch.setattr(storage, "write", maybe)


def test_a_logger_that_fails_once_loses_no_row():
    logger = Remote(lambda call: call == 2)
    trainer, warned = fit(logger=logger, heal=True, enable_checkpointing=False)
    assert logger.steps == [0, 1, 2, 3]
    assert outline(trainer) == [("logger_error", "retried")]
    assert len(warned) == 1 and "the server is away" in warned[0]


def test_a_logger_that_is_down_is_one_incident_and_the_others_get_their_rows():
    down, up = Remote(bool), Remote(lambda call: False)
    trainer, warned = fit(RetryOutputs(), logger=[down, up], callbacks=LearningRateMonitor("step"))
    assert up.steps == [0, 1, 2, 3] and len(warned) == 1
    assert outline(trainer) == [("logger_error", "dropped")]
    assert trainer.incidents[0]["dropped_calls"] == down.calls / 2 == up.calls


def test_without_healing_a_loggers_error_ends_the_run():
    with pytest.raises(ConnectionError):
        fit(logger=Remote(bool))


def test_a_row_whose_flush_failed_is_written_once(monkeypatch):
    flush, failures = Table.flush, [OSError("stale handle")]

    def failing(table):
        if failures and any("seen" in row for row in table.waiting):
            raise failures.pop()
        flush(table)

    monkeypatch.setattr(Table, "flush", failing)
    trainer, _ = fit(RetryOutputs(), logger=CSVLogger("logs", flush_logs_every_n_steps=1), enable_checkpointing=False)
    rows = csv.DictReader(Path(trainer.logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [float(row["seen"]) for row in rows if row["seen"]] == [0, 1, 2, 3]
    assert outline(trainer) == [("logger_error", "retried")]


def test_a_save_that_fails_once_is_written_and_prunes_as_usual(monkeypatch):
    full_disk(monkeypatch, lambda number, path: number == 4)
    saver = ModelCheckpoint("saves", "{step}", every_n_train_steps=1)
    trainer, warned = fit(RetryOutputs(save_waits=[0]), callbacks=saver)
    assert os.listdir("saves") == [Path(saver.best_model_path).name]
    assert torch.load(saver.best_model_path)["global_step"] == 4
    assert outline(trainer) == [("failed_save", "retried")]
    assert len(warned) == 1 and "No space left" in warned[0]


@pytest.mark.parametrize("save_last", [False, True])
def test_a_save_that_is_given_up_takes_no_place_among_the_best(monkeypatch, save_last):
    full_disk(monkeypatch, lambda number, path: "score=1" in path)
    saver = ModelCheckpoint("saves", "{score:.0f}", monitor="score", every_n_train_steps=1, save_last=save_last)
    trainer, _ = fit(RetryOutputs(save_waits=[0]), callbacks=saver)
    assert sorted(os.listdir("saves")) == ["last.ckpt"] * save_last + ["score=3.ckpt"]
    assert (Path(saver.best_model_path).name, float(saver.best_model_score)) == ("score=3.ckpt", 3)
    assert outline(trainer) == [("failed_save", "dropped")]


@pytest.mark.parametrize(("first", "said"), [(2, "can no longer save"), (4, "last checkpoint")])
def test_a_run_that_can_no_longer_save_fails_and_keeps_its_earlier_file(monkeypatch, first, said):
    full_disk(monkeypatch, lambda number, path: number >= first)
    with pytest.raises(BudgetSpentError, match=f"(?s){said}.*No space left"):
        fit(RetryOutputs([0], 1), callbacks=ModelCheckpoint("saves", every_n_train_steps=1), auto_save=False)
    assert [torch.load(each)["global_step"] for each in Path("saves").iterdir()] == [first - 1]
