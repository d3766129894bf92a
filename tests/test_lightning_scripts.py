"""Things that scripts written for Lightning do, each of which once failed here."""

import copy
import os
import time
from unittest import mock

import pytest
import torch

import stepwell as sw
from stepwell import storage
from stepwell.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint
from stepwell.loggers import Logger, load_hparams_from_yaml
from tests.models import Boom, Regressor, boom, loader, quiet_trainer


class Lines(Logger):
    def __init__(self):
        self.lines, self.hparams = [], {}

    def log_metrics(self, metrics, step=None):
        self.lines.append((step, metrics))

    def log_hyperparams(self, params):
        self.hparams.update(params)


class Scoring(Regressor):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        self.log("score", -self.current_epoch, on_epoch=True)
        return self.loss(batch)


@pytest.fixture
def slow_disk(monkeypatch):
    write = storage.write
    monkeypatch.setattr(storage, "write", lambda *args: (time.sleep(0.1), write(*args)))


@pytest.mark.parametrize("attribute", ["best_model_path", "last_model_path"])
def test_a_path_that_a_hook_reads_can_be_loaded(slow_disk, attribute):
    saver, module, steps = ModelCheckpoint(save_last=True), Regressor(), []
    module.on_train_epoch_start = lambda: steps.extend(
        torch.load(path)["global_step"] for path in filter(None, [getattr(saver, attribute)])
    )
    quiet_trainer(callbacks=saver).fit(module)
    assert steps == [4]


@pytest.mark.parametrize("hook", ["on_train_end", "on_fit_end"])
def test_the_folder_is_whole_when_training_ends(slow_disk, hook):
    module, seen = Regressor(), []
    setattr(module, hook, lambda: seen.extend(os.listdir("checkpoints")))
    quiet_trainer(callbacks=ModelCheckpoint(filename="")).fit(module)
    assert seen == ["epoch=1-step=7.ckpt"]


def test_a_logger_is_told_of_each_checkpoint_once_it_is_written(slow_disk):
    logger, seen = Lines(), []
    logger.after_save_checkpoint = lambda saver: seen.append(os.listdir(saver.dirpath))
    quiet_trainer(logger=logger).fit(Regressor())
    assert seen == [["epoch=0-step=3.ckpt"], ["epoch=1-step=7.ckpt"]]


def test_the_best_files_can_be_listed_in_yaml():
    saver = ModelCheckpoint("saved", "{epoch}", monitor="score", save_top_k=2)
    quiet_trainer(callbacks=saver, max_epochs=3).fit(Scoring())
    saver.to_yaml()
    expected = {os.path.abspath(f"saved/epoch={epoch}.ckpt"): -epoch for epoch in (1, 2)}
    assert load_hparams_from_yaml("saved/best_k_models.yaml") == expected


def test_a_connected_module_can_be_saved_without_a_run():
    trainer, module = quiet_trainer(), Scoring(width=5)
    trainer.strategy.connect(module)
    trainer.save_checkpoint("fresh.ckpt")
    loaded = Scoring.load_from_checkpoint("fresh.ckpt")
    assert loaded.hparams.width == 5 and torch.equal(loaded.layer.weight, module.layer.weight)


def test_a_compiled_module_trains_through_its_compiler():
    plain, graphs, copies = Scoring(), [], []
    inner = copy.deepcopy(plain)
    quiet_trainer(enable_checkpointing=False).fit(plain)
    trainer = quiet_trainer(limit_val_batches=0)
    trainer.on("train_epoch.completed", lambda event: copies.append(copy.deepcopy(event.module)))
    trainer.fit(torch.compile(inner, backend=lambda graph, _: graphs.append(graph) or graph))
    # The epoch is a variable to the compiler, so what is computed from it before `self.log` has a graph of its own.
    assert sum("linear" in graph.code for graph in graphs) == 1
    assert trainer.module is inner and "training_step" not in vars(inner)
    loaded = Scoring.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert torch.equal(loaded.layer.weight, plain.layer.weight)
    batch = next(iter(loader()))
    with pytest.warns(UserWarning, match="outside a run"):
        assert copies[0].training_step(batch, 0) == copies[0].loss(batch) != inner.loss(batch)


def test_a_fast_dev_run_ignores_calls_to_its_logger():
    module, seen = Regressor(), []
    module.on_train_epoch_end = lambda: seen.append(module.logger.experiment["images"].append(1))
    sw.Trainer(fast_dev_run=True).fit(module)
    assert len(seen) == 1 and os.listdir() == []


def test_steps_and_hyperparameters_can_be_kept_from_the_loggers():
    quiet_trainer(logger=(logger := Lines()), log_every_n_steps=0, enable_autolog_hparams=False).fit(Scoring())
    assert logger.lines == [(3, {"score_epoch": 0, "epoch": 0}), (7, {"score_epoch": -1, "epoch": 1})]
    assert logger.hparams == {}


def test_rates_are_logged_at_the_metrics_steps_when_a_manual_step_steps_twice():
    class Manual(Regressor):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()
            self.optimizers().step()

    trainer = quiet_trainer(logger=(logger := Lines()), log_every_n_steps=2, callbacks=LearningRateMonitor("step"))
    trainer.fit(Manual())
    assert logger.lines == [(step, {"lr-SGD": 0.1}) for step in (1, 3, 5, 7)]
    assert trainer.callback_metrics == {"lr-SGD": torch.tensor(0.1)}


def test_anything_can_be_left_in_callback_metrics():
    trainer, module, note = quiet_trainer(), Regressor(), object()
    module.on_validation_end = lambda: trainer.callback_metrics.update(note=note, score=2)
    trainer.fit(module)
    assert trainer.callback_metrics == {"note": note, "score": 2}


def test_a_data_module_hears_of_an_exception():
    data, module = sw.DataModule(), Regressor()
    data.on_exception, module.training_step = mock.Mock(), boom
    with pytest.raises(Boom) as caught:
        quiet_trainer().fit(module, data)
    data.on_exception.assert_called_once_with(caught.value)


def test_an_autospecced_callback_is_heard():
    callback = mock.create_autospec(sw.Callback, instance=True)
    quiet_trainer(callbacks=[callback]).fit(Regressor())
    assert callback.on_train_batch_end.call_count == 8


def test_loaders_can_be_passed_under_their_older_names():
    trainer, module = quiet_trainer(max_epochs=1), Regressor()
    trainer.fit(module, train_dataloader=loader(3))
    trainer.validate(module, val_dataloaders=loader(5))
    trainer.test(module, test_dataloaders=loader(6))
    assert (trainer.global_step, trainer.num_val_batches, trainer.num_test_batches) == (3, [5], [6])
    with pytest.raises(sw.MisconfigurationException, match="twice"):
        trainer.test(module, loader(), test_dataloaders=loader())


def test_attributes_that_hooks_read():
    class Scheduled(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            return [optimizer], [self.scheduler]

    trainer, module, seen = quiet_trainer(max_epochs=1, val_check_interval=0.75), Scheduled(), []
    module.on_validation_start = lambda: seen.append((trainer.evaluating, trainer.val_check_batch))
    trainer.fit(module)
    assert seen == [(False, 3), (True, 3)] and trainer.enable_validation
    assert [(each["scheduler"], each["interval"]) for each in trainer.lr_schedulers] == [(module.scheduler, "epoch")]


def test_callbacks_and_hooks_that_setup_adds_are_heard_in_order():
    heard = []

    def noting(who):
        return LambdaCallback(on_train_end=lambda *_: heard.append(who))

    class Adding(Regressor):
        def setup(self, stage):
            self.trainer.callbacks += [noting("added"), ModelCheckpoint(filename="late")]
            self.on_train_end = lambda: heard.append("module")

        def training_epoch_end(self, outputs):
            heard.append(len(outputs))

    quiet_trainer(max_epochs=1, enable_checkpointing=False, callbacks=noting("given")).fit(Adding())
    assert heard == [4, "given", "added", "module"] and os.listdir("checkpoints") == ["late.ckpt"]


def test_optimizers_can_be_made_anew_between_epochs():
    class Restarting(Regressor):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    module = Restarting()
    by_hand = copy.deepcopy(module)
    quiet_trainer().fit(module)
    for _ in range(2):
        optimizer = by_hand.configure_optimizers()
        for batch in loader():
            optimizer.zero_grad()
            by_hand.loss(batch).backward()
            optimizer.step()
    assert torch.equal(module.layer.weight, by_hand.layer.weight)
