import csv
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch

from stepwell.loggers import CSVLogger
from tests.metrics.scripted import quiet_trainer
from tests.models import Boom, Regressor, boom


class Logs(Regressor):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        self.logger.log_metrics({"direct": batch_idx}, step=self.global_step)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), on_step=True)


def rows(folder="lightning_logs/version_0"):
    with fsspec.open(f"{folder}/metrics.csv", "r", encoding="utf-8", newline="") as file:
        header, *lines = csv.reader(file, strict=True)
    return [{key: cell for key, cell in zip(header, line, strict=True) if cell} for line in lines]


def trainer(**options):
    return quiet_trainer(logger=CSVLogger(".", **options), log_every_n_steps=1, max_epochs=3, auto_save=True)


def save_early(run):
    run.on("train_batch.completed", lambda event: run.save_checkpoint("early.ckpt"), every=6, once=True)
    return run


@pytest.fixture
def unbroken():
    trainer(name="unbroken").fit(Logs())
    torch.manual_seed(0)
    return rows("unbroken/version_0")


@pytest.mark.parametrize("root", ["logs", "memory://csv-logs"])
def test_a_late_metric_adds_a_column(root):
    logger = CSVLogger(root, flush_logs_every_n_steps=1)
    for step, line in enumerate([{"a": 1}, {"a": torch.tensor(2.5)}, {"b": 3}, {"a": 4}]):
        logger.log_metrics(line, step)
    expected = [("a", "1"), ("a", "2.5"), ("b", "3"), ("a", "4")]
    assert rows(logger.log_dir) == [{"step": str(step), key: cell} for step, (key, cell) in enumerate(expected)]


def test_known_columns_are_appended_without_reading_the_file(monkeypatch):
    logger = CSVLogger(".", flush_logs_every_n_steps=1)
    logger.log_metrics({"a": 0}, 0)
    modes = []
    monkeypatch.setattr("builtins.open", lambda path, mode="r", **more: modes.append(mode) or io.FileIO(path, mode))
    for step in range(1, 4):
        logger.log_metrics({"a": step}, step)
    monkeypatch.setattr("builtins.open", io.open)
    assert modes == ["ab"] * 3 and len(rows()) == 4


def test_formulas_stay_text_and_negative_numbers_stay_numbers():
    logger = CSVLogger(".")
    logger.log_metrics({"=name": "=1+1", "x": -2.0, "y": "@a,\nb"}, 0)
    logger.save()
    assert rows() == [{"step": "0", "'=name": "'=1+1", "x": "-2.0", "y": "'@a,\nb"}]


def test_a_torn_last_row_is_dropped_and_two_loggers_can_take_turns():
    os.makedirs("lightning_logs/version_0")
    Path("lightning_logs/version_0/metrics.csv").write_bytes(b"step,a\r\n0,1\r\n1,0.")
    loggers = [CSVLogger(".", version=0, flush_logs_every_n_steps=1) for _ in range(2)]
    for step, key in enumerate("abab", 1):
        loggers[step % 2].log_metrics({key: 1}, step)
    assert rows() == [{"step": str(step), key: "1"} for step, key in enumerate("aabab")]


@pytest.mark.parametrize("version", [0, None])
@pytest.mark.parametrize(
    ("place", "passes"),
    [("backward.ready", 6), ("train_batch.completed", 6), ("validation_batch.ready", 4), ("train_epoch.completed", 2)],
)
def test_a_resumed_run_has_the_rows_of_an_unbroken_one(unbroken, version, place, passes):
    first = trainer(version=version)
    first.on(place, boom, every=passes)
    with pytest.raises(Boom):
        first.fit(Logs())
    before = rows()
    second = trainer(version=version)
    second.fit(Logs(), ckpt_path=".pl_auto_save.ckpt")
    assert rows(second.logger.log_dir) == unbroken
    assert version == 0 or rows() == before


def test_a_resume_from_earlier_into_the_same_folder_sets_later_rows_aside(unbroken):
    save_early(trainer()).fit(Logs())
    before = Path("lightning_logs/version_0/metrics.csv").read_bytes()
    trainer(version=0).fit(Logs(), ckpt_path="early.ckpt")
    assert rows() == unbroken
    assert Path("lightning_logs/version_0/metrics.csv.1.bak").read_bytes() == before


def test_another_runs_rows_are_not_taken_back():
    save_early(trainer(name="elsewhere")).fit(Logs())
    trainer().fit(Logs())
    theirs = rows()
    trainer(version=0).fit(Logs(), ckpt_path="early.ckpt")
    assert rows()[: len(theirs)] == theirs != rows()


def test_no_row_is_lost_to_a_hard_kill(unbroken):
    script = (
        "import os, torch; from tests.loggers.test_csv import *; torch.manual_seed(0); run = save_early(trainer())\n"
        "run.on('train_batch.ready', lambda event: os.kill(os.getpid(), 9), every=9); run.fit(Logs())"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -signal.SIGKILL
    trainer(version=0).fit(Logs(), ckpt_path="early.ckpt")
    assert rows() == unbroken
