import copy
import os
import pickle
import sys
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock, call

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepwell as sw
from stepwell.loggers import CSVLogger, Logger, TensorBoardLogger, load_hparams_from_yaml
from stepwell.loggers.plugin import default_logger
from tests.metrics.scripted import Scripted, quiet_trainer
from tests.models import Boom, Regressor, boom, loader


class Lines(Logger):
    def __init__(self):
        self.lines = []

    def log_metrics(self, metrics, step=None):
        self.lines.append((step, metrics))


class Tuned(Regressor):
    def __init__(self, lr=0.1, layers=(1, 2)):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        self.log("n", self.global_step)
        return self.loss(batch)


def scalars(logger, tag):
    return [(each.step, each.value) for each in EventAccumulator(logger.log_dir).Reload().Scalars(tag)]


def test_steps_are_written_by_keyword_every_n_across_epochs_to_every_logger():
    loggers = [Mock(spec=Logger), Mock(spec=["log_metrics"])]
    quiet_trainer(logger=loggers, max_epochs=2, log_every_n_steps=3).fit(Tuned())
    for logger in loggers:
        expected = [call(metrics={"n": 2, "epoch": 0}, step=2), call(metrics={"n": 5, "epoch": 1}, step=5)]
        assert logger.log_metrics.mock_calls == expected
    loggers[0].log_hyperparams.assert_called_once_with({"lr": 0.1, "layers": (1, 2)})
    loggers[0].finalize.assert_called_once_with("success")


def test_nothing_is_written_when_nothing_was_logged():
    logger = Lines()
    quiet_trainer(logger=logger, log_every_n_steps=1).fit(Regressor())
    assert logger.lines == []


def test_accumulated_batches_share_a_step_and_epochs_follow_their_last_step():
    logger = Lines()
    module = Scripted(
        train=lambda m, b, i: m.log("t", i, on_epoch=True),
        val=lambda m, b, i: m.log("v", i, on_step=True),
        on_train_start=lambda m: m.log("size", 9),
    )
    quiet_trainer(logger=logger, log_every_n_steps=1, accumulate_grad_batches=2, num_sanity_val_steps=2).fit(module)
    assert [(step, *next(iter(line.items()))) for step, line in logger.lines] == [
        *[(0, "size", 9), (0, "t_step", 1), (1, "t_step", 3)],
        *[(0, "v_step", 0), (1, "v_step", 1), (1, "v_epoch", 0.5), (1, "t_epoch", 1.5)],
    ]


def test_a_failure_finalizes_every_logger_even_if_one_raises():
    broken, sound = Mock(spec=Logger, **{"finalize.side_effect": OSError}), Mock(spec=Logger)
    with pytest.raises(Boom):
        quiet_trainer(logger=[broken, sound]).fit(Scripted(train=boom))
    sound.finalize.assert_called_once_with("failed")


def test_flush_interval_saves_the_loggers():
    logger, saved_at = Lines(), []
    trainer = quiet_trainer(logger=logger, flush_logs_every_n_steps=3, max_epochs=2)
    logger.save = lambda: saved_at.append(trainer.global_step)
    trainer.fit(Regressor())
    assert saved_at == [0, 3, 6, 8]


def test_what_is_no_logger_is_refused():
    with pytest.raises(sw.MisconfigurationException, match="logger"):
        sw.Trainer(logger="csv")


def test_without_logger_and_checkpoints_no_file_is_left():
    quiet_trainer(enable_progress_bar=True).fit(Tuned())
    assert os.listdir() == []


def test_the_default_is_tensorboard_if_it_is_installed(monkeypatch):
    logger = sw.Trainer(default_root_dir="root").logger
    assert type(logger) is TensorBoardLogger
    assert Path(logger.log_dir).resolve() == Path("root/lightning_logs/version_0").resolve()
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert type(default_logger("root")) is CSVLogger
    assert os.listdir() == []


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_hyperparameters_add_up_and_a_used_logger_can_be_copied(kind):
    logger, threads = kind("logs", name="exp", version="first"), threading.active_count()
    logger.log_hyperparams(Namespace(data=Path("a/b"), net=torch.nn.ReLU))
    trainer = quiet_trainer(logger=logger)
    trainer.fit(Tuned())
    assert load_hparams_from_yaml(Path("logs/exp/first", logger.NAME_HPARAMS_FILE)) == {
        "data": "a/b",
        "net": "torch.nn.modules.activation.ReLU",
        "lr": 0.1,
        "layers": [1, 2],
    }
    assert threading.active_count() == threads
    assert pickle.loads(pickle.dumps(trainer)).logger.log_dir == copy.deepcopy(logger).log_dir == logger.log_dir


def test_runs_that_start_at_once_get_different_versions():
    loggers, gate = [CSVLogger(".") for _ in range(8)], threading.Barrier(8)
    assert {logger.version for logger in loggers} == {0}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda logger: (gate.wait(), logger.save()), loggers))
    assert len({logger.version for logger in loggers}) == 8


def test_a_script_may_put_files_in_log_dir_before_the_run():
    logger = CSVLogger(".")
    os.makedirs(logger.log_dir)
    quiet_trainer(logger=logger).fit(Tuned())
    assert os.listdir("lightning_logs") == ["version_0"]


def test_tensorboard_reads_back_scalars_hyperparameters_and_the_graph():
    logger, module = TensorBoardLogger("logs", log_graph=True), Tuned()
    module.example_input_array = torch.ones(1, 4)
    logger.experiment.add_scalar("mine", 5, 1)
    quiet_trainer(logger=logger, log_every_n_steps=2).fit(module, loader(6))
    assert scalars(logger, "n") == [(1, 1), (3, 3), (5, 5)] and scalars(logger, "mine") == [(1, 5)]
    events = EventAccumulator(logger.log_dir).Reload()
    assert b"layers" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert events.Graph().node


def test_tensorboard_shows_each_step_once_after_a_resume_from_earlier():
    first = quiet_trainer(logger=TensorBoardLogger(".", version=0), log_every_n_steps=1)
    first.on("train_batch.completed", lambda event: first.save_checkpoint("early.ckpt"), every=2, once=True)
    first.fit(Tuned())
    (earlier,) = Path(first.logger.log_dir).glob("events*")
    earlier.rename(earlier.with_name("events.out.tfevents.0"))  # Readers go by name, and both are of one second.
    second = quiet_trainer(logger=TensorBoardLogger(".", version=0), log_every_n_steps=1)
    second.fit(Tuned(), ckpt_path="early.ckpt")
    assert scalars(second.logger, "n") == [(step, step) for step in range(4)]
