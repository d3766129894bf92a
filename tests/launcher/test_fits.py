"""Each fit goes on from where it was. Several starts are made in this one process."""

import os
import random
import shutil
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import stepwell as sw
from stepwell.callbacks import EarlyStopping, ModelCheckpoint
from stepwell.loggers import CSVLogger
from tests.models import Boom, Regressor, boom, fail_at, loader, quiet_trainer

trained = []


@pytest.fixture(autouse=True)
def _nothing_trained():
    trained.clear()


class Meter:
    total = 0.0


class Collecting(Regressor):
    def __init__(self, lr=0.1):
        super().__init__()
        self.lr, self.losses, self.outputs, self.scores, self.meter = lr, [], [], defaultdict(list), Meter()
        self.rng, self.seen, self.dropout = np.random.default_rng(0), torch.zeros(()), nn.Dropout(0.3)
        self.register_buffer("level", torch.zeros(()), persistent=False)

    def training_step(self, batch, batch_idx):
        trained.append(self.global_step)
        loss = self.loss((self.dropout(batch[0]), batch[1])) * (1 + self.level)
        self.losses.append(loss.item())
        self.meter.total += loss.item()
        self.seen += 1
        return loss

    def on_train_epoch_end(self):
        self.level += self.rng.random() / 10

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.scores["val"].append(sum(self.outputs).item())
        self.log("val", self.scores["val"][-1])
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)

    def train_dataloader(self):
        return loader(shuffle=True)


class History(sw.Callback):
    def __init__(self, rows):
        self.rows = rows

    def on_train_start(self, trainer, module):
        self.file, self.best = open(os.devnull, "w"), None  # noqa: SIM115

    def on_train_epoch_end(self, trainer, module):
        self.rows.append(float(trainer.callback_metrics["val"]))
        self.best, self.owner = {name: each.clone() for name, each in module.state_dict().items()}, module

    def on_train_end(self, trainer, module):
        assert self.owner is module
        self.file.close()
        self.rows.append("end")


def script(prepare=lambda trainer: None, lr=0.1, seed=0, data=None, callbacks=(), **flags):
    """Returns all that a script could read after its fit."""
    sw.seed_everything(seed)
    rows, model = [], Collecting(lr)
    flags = {"enable_checkpointing": False, "max_epochs": 3, **flags}
    trainer = quiet_trainer(callbacks=[history := History(rows), *callbacks], **flags)
    prepare(trainer)
    trainer.fit(model, data)
    return {
        "weights": [each.tolist() for each in (*model.parameters(), *history.best.values(), model.level, model.seen)],
        "optimizer": [each["momentum_buffer"].tolist() for each in trainer.optimizers[0].state.values()],
        "collected": (rows, model.losses, model.scores, model.meter.total, model.outputs),
        "trainer": (trainer.global_step, trainer.current_epoch, trainer.callback_metrics, trainer.ckpt_path),
        "drawn": (torch.rand(1).item(), random.random(), np.random.rand(), model.rng.random()),
    }


def interrupted(started, *arguments, at=6, **options):
    with started(*arguments), pytest.raises(Boom):
        script(lambda trainer: fail_at(trainer, at), **options)
    trained.clear()


def suspend_in_validation(trainer):
    trainer.on("validation_batch.processed", lambda _: trainer.suspend(Boom()), when=lambda _: trainer.global_step == 8)


@pytest.mark.parametrize(
    ("prepare", "again_from"),
    [
        (lambda trainer: fail_at(trainer, 6), 6),
        (lambda trainer: fail_at(trainer, 6, "backward.started"), 6),
        (suspend_in_validation, 8),
        (lambda trainer: trainer.on("train.processed", boom), 12),
    ],
)
def test_an_interrupted_fit_ends_with_all_that_an_unbroken_one_has(started, capsys, prepare, again_from):
    expected = script()
    with started(), pytest.raises(Boom):
        script(prepare)
    trained.clear()
    with started():
        assert script() == expected
    assert trained == list(range(again_from, 12))
    assert set(os.listdir()) == {"state", "train.py"}


@pytest.mark.parametrize("flags", [dict, lambda: {"max_steps": 6}, lambda: {"callbacks": [EarlyStopping("val", 9, 1)]}])
def test_finished_fits_are_restored_and_not_trained_again(started, flags):
    with started():
        expected = [script(**flags()), script(seed=1, **flags()), script(**flags())]
    assert expected[0] == script(**flags()) != expected[1]
    trained.clear()
    with started():
        assert [script(**flags()), script(seed=1, **flags()), script(**flags())] == expected
    assert trained == []


def test_a_second_fit_of_the_same_trainer_goes_on(started):
    def twice(step):
        sw.seed_everything(0)
        model, trainer = Collecting(), fail_at(quiet_trainer(enable_checkpointing=False), step)
        trainer.fit(model)
        trainer.test(model, verbose=False)
        trainer.fit_loop.max_epochs = 4
        trainer.fit(model)
        return model.losses, model.scores

    expected = twice(None)
    with started(), pytest.raises(Boom):
        twice(13)
    trained.clear()
    with started():
        assert twice(None) == expected
    assert trained == [13, 14, 15]


def test_the_launchers_state_comes_before_the_scripts_own_ckpt_path(started):
    def fit(step):
        model, trainer = Collecting(), fail_at(quiet_trainer(max_epochs=4, enable_checkpointing=False), step)
        trainer.fit(model, ckpt_path="first.ckpt")
        return model.losses, trainer.ckpt_path

    first = quiet_trainer(enable_checkpointing=False)
    first.fit(Collecting())
    first.save_checkpoint("first.ckpt")
    expected = fit(None)
    with started(), pytest.raises(Boom):
        fit(13)
    trained.clear()
    with started():
        assert fit(None) == expected
    assert trained == [13, 14, 15]


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4), torch.randn(2)


def test_an_object_that_only_claims_to_be_a_module_is_passed_over(started, monkeypatch):
    class Library:  # As cffi puts into sys.modules.
        __slots__ = ()
        __class__ = type(os)

    monkeypatch.setitem(sys.modules, "library.lib", Library())
    with started():
        quiet_trainer(max_epochs=1).fit(Collecting())
    assert trained == [0, 1, 2, 3]


def test_an_endless_stream_goes_on(started):
    def fit(step):
        sw.seed_everything(0)
        model, trainer = Collecting(), fail_at(quiet_trainer(max_steps=9, enable_checkpointing=False), step)
        trainer.fit(model, DataLoader(Endless(), batch_size=2))
        return model.losses, torch.rand(1).item()

    expected = fit(None)
    with started(), pytest.raises(Boom):
        fit(5)
    for steps in ([5, 6, 7, 8], []):
        trained.clear()
        with started():
            assert fit(None) == expected
        assert trained == steps


def with_files(folder, prepare=lambda trainer: None):
    saver = ModelCheckpoint(f"{folder}/best", monitor="val", save_top_k=2, save_last=True)
    logger = CSVLogger(folder)
    script(prepare, callbacks=[saver], enable_checkpointing=True, logger=logger, max_epochs=4)
    assert Path(saver.best_model_path).parent == Path(folder, "best").absolute()
    saved = {each.name: sw.load_checkpoint(each) for each in Path(folder, "best").iterdir()}
    assert not any("Launcher" in {*each, *each["plugins"]} for each in saved.values())
    weights = {name: each["state_dict"]["layer.bias"].tolist() for name, each in saved.items()}
    return Path(saver.best_model_path).name, weights, Path(logger.log_dir, "metrics.csv").read_text(), logger.version


def test_best_files_and_logs_follow_into_a_new_folder_even_if_the_old_is_gone(started):
    expected = with_files("unbroken")
    with started(), pytest.raises(Boom):
        with_files("monday", lambda trainer: fail_at(trainer, 13))
    for old, new in (("monday", "tuesday"), ("tuesday", "wednesday")):
        shutil.rmtree(old)
        with started():
            assert with_files(new) == expected


def test_checkpoints_written_after_the_last_save_leave_no_trace(started, state, monkeypatch):
    expected = with_files("unbroken")

    def killed(trainer):
        # What a kill leaves: the periodic save of step 5, and the script's own files up to step 13.
        trainer.on("train_batch.ready", lambda _: setattr(start, "save_every", 1e9 if trainer.global_step > 3 else 0))
        trainer.on("train_batch.ready", copy_state, when=lambda _: trainer.global_step == 13)
        fail_at(trainer, 13)

    def copy_state(event):
        while any(each.name == "stepwell-checkpoints" for each in threading.enumerate()):
            time.sleep(0.001)
        shutil.copytree(state, "at the kill")

    monkeypatch.setenv("STEPWELL_SAVE_EVERY", "0")
    with started() as start, pytest.raises(Boom):
        with_files("run", killed)
    shutil.rmtree(state)
    os.rename("at the kill", state)
    trained.clear()
    with started():
        assert with_files("run") == expected
    assert trained == list(range(5, 16))


def other_data():
    return DataLoader(TensorDataset(torch.ones(8, 4), torch.ones(8, 2)), batch_size=2, shuffle=True)


@pytest.mark.parametrize(
    ("before", "arguments", "change", "named"),
    [
        ({}, ["--more"], {}, "the arguments"),
        ({}, [], {"lr": 0.01}, "the module's lr"),
        ({}, [], {"seed": 1}, "the seed"),
        ({}, [], {"max_epochs": 4}, "the trainer's max_epochs"),
        ({"data": loader()}, [], {"data": other_data()}, "the data"),
    ],
)
def test_a_changed_fit_starts_afresh_says_so_and_loses_nothing(started, capsys, before, arguments, change, named):
    expected = script(**change)
    interrupted(started, **before)
    with started(*arguments):
        assert script(**change) == expected
    assert f"starts afresh, since {named} changed" in capsys.readouterr().err
    trained.clear()
    with started():
        script(**before)
    assert trained[0] == 6


def test_a_config_that_an_argument_names_counts_and_a_log_does_not(started, capsys):
    Path("config.yaml").write_text("a: 1")
    Path("out.log").write_text("")
    with started("--config=config.yaml", "out.log"), pytest.raises(Boom):
        Path("out.log").write_text("begun")
        script(lambda trainer: fail_at(trainer, 6))
    Path("config.yaml").write_text("a: 2")
    Path("out.log").write_text("begun again")
    with started("--config=config.yaml", "out.log"):
        script()
    assert "since config.yaml changed" in capsys.readouterr().err


def test_data_that_shows_only_in_the_loader_is_refused_until_accepted(started, monkeypatch):
    interrupted(started)
    monkeypatch.setattr(Collecting, "train_dataloader", lambda self: other_data())
    with started(), pytest.raises(sw.MisconfigurationException, match=r"training data changed.*--accept-changes"):
        script()
    with started(accept_changes=True):
        script()
    assert trained == list(range(6, 12))


def test_a_finished_fit_trains_on_to_a_raised_limit_if_changes_are_accepted(started):
    expected = script(max_epochs=4)
    with started():
        script()
    trained.clear()
    with started(accept_changes=True):
        assert script(max_epochs=4) == expected
    assert trained == [12, 13, 14, 15]


def test_what_came_after_a_changed_fit_is_trained_again(started):
    with started():
        script(), script(lr=0.2), script(lr=0.3)
    trained.clear()
    with started():
        script(), script(lr=0.25), script(lr=0.3)
    assert trained == 2 * list(range(12))


def test_a_script_may_pass_over_the_folds_that_it_has_done(started):
    with started(), pytest.raises(Boom):
        script(data=loader()), script(lambda trainer: fail_at(trainer, 6), data=other_data())
    trained.clear()
    with started():
        script(data=other_data())
    assert trained == list(range(6, 12))


def test_time_stamps_and_drawn_seeds_are_no_change(started):
    def fit(step, stamp, seed):
        sw.seed_everything(seed)
        model = Collecting()
        model.hparams.update(folder=f"runs/{stamp}", began=time.time(), seed=seed)
        fail_at(quiet_trainer(enable_checkpointing=False), step).fit(model)

    with started(), pytest.raises(Boom):
        fit(6, "2026-01-01_10-00-00", 1234567890)
    trained.clear()
    with started():
        fit(None, "2026-01-01_11-30-00", 987654321)
    assert trained == [6, 7]


@pytest.mark.parametrize(("patience", "expected"), [(3, [6, 7]), (4, list(range(8)))])
def test_a_hydra_config_is_compared_value_by_value(started, patience, expected):
    def fit(step, stamp, patience):
        sw.seed_everything(0)
        callbacks = [{"init_args": {"dirpath": "${output}/best", "patience": patience}}]
        config = {"output": f"outputs/{stamp}", "ckpt_path": "???", "trainer": {"callbacks": callbacks}}
        (model := Collecting()).hparams.update(cfg=OmegaConf.create(config))
        fail_at(quiet_trainer(enable_checkpointing=False), step).fit(model)

    with started(), pytest.raises(Boom):
        fit(6, "2026-01-01/10-00-00", 3)
    trained.clear()
    with started():
        fit(None, "2026-01-01/11-30-00", patience)
    assert trained == expected


def test_an_attribute_that_cannot_be_pickled_is_named(started):
    class Lazy(sw.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.later = (each for each in "ab")

    interrupted(started, callbacks=[Lazy()])
    with started(), pytest.warns(UserWarning, match=r"Lazy.later changed in training, and can't be pickled"):
        script(callbacks=[Lazy()])


def test_a_damaged_state_is_passed_over(started, state, capsys):
    expected = script()
    interrupted(started)
    next(state.glob("*/*/*.ckpt")).write_bytes(b"damaged")
    with started():
        assert script() == expected
    assert "can't be read" in capsys.readouterr().err


def test_a_state_that_was_opened_to_others_is_not_unpickled(started, state):
    interrupted(started)
    next(state.glob("*/*/")).chmod(0o777)
    with started(), pytest.raises(sw.MisconfigurationException, match="mode 777"):
        script()


def test_a_save_that_fails_is_told_once_and_training_goes_on(started, state, monkeypatch, capsys):
    def block(event):
        folder = next(state.glob("*/*/"))
        shutil.rmtree(folder)
        folder.touch()

    expected = script()
    monkeypatch.setenv("STEPWELL_SAVE_EVERY", "0")
    with started():
        assert script(lambda trainer: trainer.on("train.started", block)) == expected
    assert capsys.readouterr().err.count("can't be saved") == 1


def test_weights_that_are_not_finite_replace_no_sound_state(started, monkeypatch):
    def spoil(trainer):
        fill = lambda event: event.module.layer.bias.data.fill_(torch.nan)  # noqa: E731
        trainer.on("train_batch.ready", fill, when=lambda _: trainer.global_step == 5)
        fail_at(trainer, 7)

    expected = script()
    monkeypatch.setenv("STEPWELL_SAVE_EVERY", "0")
    with started(), pytest.raises(Boom):
        script(spoil)
    with started():
        assert script() == expected


def test_a_study_in_memory_prunes_as_an_unbroken_one(started):
    import optuna

    class Pruning(sw.Callback):
        def __init__(self, trial):
            self.trial = trial

        def on_train_epoch_end(self, trainer, module):
            self.trial.report(module.scores["val"][-1], trainer.current_epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned

    def search(failing):
        def objective(trial):
            step, lr = 2 if trial.number == failing else None, [1e-4, 1e-5, 0.03, 0.02][trial.number]
            return script(lambda trainer: fail_at(trainer, step), lr, callbacks=[Pruning(trial)])["collected"][0][-2]

        study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
        study.optimize(objective, n_trials=4)
        return [(each.state.name, each.intermediate_values) for each in study.trials]

    expected = search(None)
    assert expected[2][0] == "PRUNED"
    steps = len(trained)
    trained.clear()
    with started(), pytest.raises(Boom):
        search(2)
    with started():
        assert search(None) == expected
    assert len(trained) == steps


def test_a_file_that_the_script_writes_between_its_fits_is_no_change(started):
    def both(step):
        script()
        with open("results.txt", "a") as file:
            file.write("the first is done")
        script(lambda trainer: fail_at(trainer, step), lr=0.2)

    Path("results.txt").touch()
    for step in (3, 6):
        with started("results.txt"), pytest.raises(Boom):
            both(step)
    trained.clear()
    with started("results.txt"):
        both(None)
    assert trained == list(range(6, 12))


def test_a_hook_that_cannot_save_does_not_end_a_script_that_never_saves(started, monkeypatch, capsys):
    expected = script()
    monkeypatch.setattr(Collecting, "on_save_checkpoint", lambda self, checkpoint: boom(), raising=False)
    with started():
        assert script() == expected
    assert "can't be saved" in capsys.readouterr().err


def test_a_good_end_leaves_nothing_of_a_start_that_was_given_up_or_a_fit_that_was_taken_up_again(started, state):
    interrupted(started)
    interrupted(started, at=2, max_epochs=4)
    with started(accept_changes=True) as start:
        script(max_epochs=4)
        trainer, model = quiet_trainer(enable_checkpointing=False), Collecting()
        trainer.on("train_batch.completed", lambda _: trainer.suspend(), once=True)
        trainer.fit(model)
        trainer.fit(model)
    assert trained[0] == 6
    start._returned = True
    start._end()
    assert not list(state.iterdir())
