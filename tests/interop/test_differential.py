"""One project under both trainers."""

import os
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks as theirs
from lightning.pytorch.utilities import CombinedLoader

import stepwell as sw
from tests.interop.project import QUIET, Data, Manual, Model, Overriding, assert_same_weights, fitted, listening, loader
from tests.torch_versions import SWA_STATE_IS_PLAIN

BOTH = (pl.Trainer, sw.Trainer)


class Delegating(Model):
    def __init__(self):
        super().__init__()
        self.report = self.log

    def loss(self, batch):
        self.report("training size" if self.training else "validation size", float(len(batch[0])))
        return super().loss(batch)


CASES = {
    "plain": (Model, {}),
    "step scheduler": (partial(Model, interval="step"), {"accumulate_grad_batches": 3}),
    "plateau": (partial(Model, interval="plateau"), {}),
    "clip norm": (Model, {"gradient_clip_val": 0.1, "log_every_n_steps": 3}),
    "clip value": (Model, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "max_steps": (Model, {"max_steps": 6}),
    "limits": (Model, {"limit_train_batches": 0.75, "limit_val_batches": 1, "num_sanity_val_steps": 0}),
    "mid-epoch validation": (Model, {"val_check_interval": 0.5}),
    "rare validation": (Model, {"check_val_every_n_epoch": 2}),
    "validation across epochs": (Model, {"val_check_interval": 5, "check_val_every_n_epoch": None}),
    "no validation": (partial(Model, dropout=0.5), {"limit_val_batches": 0}),
    "bf16": (Model, {"precision": "bf16-mixed"}),
    "double": (Model, {"precision": "64-true"}),
    "reloading": (Model, {"reload_dataloaders_every_n_epochs": 1}),
    "fast_dev_run": (Model, {"fast_dev_run": 2}),
    "a stored self.log": (Delegating, {}),
    "manual": (Manual, {}),
    "overrides": (Overriding, {}),
}


def assert_same_hooks(lightnings, ours):
    late = "on_validation_model_zero_grad"
    for index in [index for index, name in enumerate(lightnings) if name == late]:
        lightnings[index : index + 2] = lightnings[index + 1], late
    assert lightnings == ours


def assert_same_logs(first, second):
    ones, others = (sorted(getattr(each.logger, "lines", ())) for each in (first, second))
    assert [line[:2] for line in ones] == [line[:2] for line in others]
    assert [line[2] for line in ones] == pytest.approx([line[2] for line in others], rel=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_weights_hooks_and_logs_are_the_same(case):
    make, flags = CASES[case]
    trainers, heard = [], ([], [])
    for trainer_class, hooks in zip(BOTH, heard, strict=True):
        torch.manual_seed(0)
        module = make()
        callback = listening(module, hooks)
        trainers.append(fitted(trainer_class, lambda module=module: module, callbacks=[callback], **flags))
    assert_same_weights(*trainers)
    assert_same_hooks(*heard)
    assert trainers[0].global_step == trainers[1].global_step
    if "fast_dev_run" not in flags:
        assert_same_logs(*trainers)
        assert trainers[0].logger.hparams == trainers[1].logger.hparams
    metrics = [{name: float(value) for name, value in each.callback_metrics.items()} for each in trainers]
    assert metrics[0] == pytest.approx(metrics[1], rel=1e-5)


@pytest.mark.parametrize("fn", ["validate", "test", "predict"])
def test_the_other_calls_give_the_same(fn):
    results, heard = [], ([], [])
    for trainer_class, hooks in zip(BOTH, heard, strict=True):
        torch.manual_seed(0)
        module = Model()
        trainer = trainer_class(logger=False, callbacks=[listening(module, hooks)], **QUIET)
        results.append(getattr(trainer, fn)(module, datamodule=Data()))
    torch.testing.assert_close(*results)
    assert heard[0] == heard[1]


class Halfway(theirs.WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


class Patient(theirs.EarlyStopping):
    def _evaluate_stopping_criteria(self, current):
        return super()._evaluate_stopping_criteria(torch.tensor(1.0))


class LogsLate(Model):
    def on_train_epoch_end(self):
        self.log("late", float(self.current_epoch))


CALLBACKS = {
    "early stopping": (LogsLate, lambda: theirs.EarlyStopping("late", patience=1)),
    "its subclass": (Model, lambda: Patient("val_loss", patience=2)),
    "rates": (Model, lambda: theirs.LearningRateMonitor("step", log_momentum=True)),
    "rates by epoch": (Model, theirs.LearningRateMonitor),
    "accumulation": (Model, lambda: theirs.GradientAccumulationScheduler({1: 2, 2: 4})),
    "timer": (Model, lambda: theirs.Timer({"seconds": 0}, interval="epoch")),
    "swa": (partial(Model, norm=False), lambda: theirs.StochasticWeightAveraging(0.01, 2, annealing_epochs=2)),
    "swa with BatchNorm": (Model, lambda: theirs.StochasticWeightAveraging(0.01, 2, annealing_epochs=2)),
    "ema": (partial(Model, norm=False), lambda: theirs.EMAWeightAveraging(decay=0.5, update_every_n_steps=2)),
    "finetuning": (Model, lambda: theirs.BackboneFinetuning(1)),
    "pruning": (Model, lambda: theirs.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"])),
    "lambda": (Model, lambda: theirs.LambdaCallback(on_train_epoch_end=lambda _, module: module.log("own", 1.0))),
    "spikes": (Model, lambda: theirs.SpikeDetection(atol=100)),
    "tqdm": (Model, theirs.TQDMProgressBar),
    "rich": (Model, theirs.RichProgressBar),
    "summary": (Model, theirs.ModelSummary),
    "rich summary": (Model, theirs.RichModelSummary),
}


@pytest.mark.parametrize("case", CALLBACKS)
def test_built_in_callbacks_do_the_same(case):
    module, make = CALLBACKS[case]
    flags = {"max_epochs": 4, "enable_progress_bar": case in ("tqdm", "rich")}
    if "swa" in case and not SWA_STATE_IS_PLAIN:
        flags["enable_checkpointing"] = False  # Saving would warn of the function in SWALR's state.
    trainers = [fitted(each, module, callbacks=[make()], **flags) for each in BOTH]
    assert_same_weights(*trainers)
    assert trainers[0].global_step == trainers[1].global_step
    assert_same_logs(*trainers)


def test_an_average_by_epoch_ends_the_same():
    trainers = [fitted(each, partial(Model, norm=False), callbacks=[Halfway()]) for each in BOTH]
    assert_same_weights(*trainers, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"monitor": "val_loss", "save_top_k": 2, "save_last": True}, {"monitor": "val_loss", "save_top_k": -1}],
)
def test_the_users_own_model_checkpoint_answers_the_same(options):
    savers = [theirs.ModelCheckpoint(name, "{epoch}", **options) for name in ("theirs", "ours")]
    for trainer_class, saver in zip(BOTH, savers, strict=True):
        assert fitted(trainer_class, callbacks=[saver]).checkpoint_callback is saver
    assert sorted(os.listdir("theirs")) == sorted(os.listdir("ours"))
    assert repr(savers[0].state_dict()).replace("/theirs", "/ours") == repr(savers[1].state_dict())


def test_a_prediction_writer_is_given_the_same():
    class Writer(theirs.BasePredictionWriter):
        def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
            given[-1].append((prediction, batch_indices, batch_idx))

        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            given[-1].append((predictions, batch_indices))

    given, module = [], Model()
    for trainer_class in BOTH:
        given.append([])
        trainer_class(logger=False, callbacks=[Writer("batch_and_epoch")], **QUIET).predict(module, Data())
    assert len(given[0]) == 3
    torch.testing.assert_close(*given)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
def test_combined_loaders_give_the_same_batches(mode):
    class Seeing(Model):
        def training_step(self, batch, batch_idx):
            seen[-1].append({name: each and each[0].tolist() for name, each in batch.items()})
            return self.loss(batch["long"])

        def validation_step(self, batch, batch_idx, dataloader_idx):
            seen[-1].append((batch[0].tolist(), batch_idx, dataloader_idx))

    seen = []
    for trainer_class in BOTH:
        seen.append([])
        both = {"long": loader(), "short": loader(8, 1)}
        trainer = trainer_class(max_epochs=2, logger=False, enable_checkpointing=False, **QUIET)
        trainer.fit(Seeing(), CombinedLoader(both, mode), CombinedLoader(both, "sequential"))
    assert seen[0] == seen[1]


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.randn(4), index % 2


def test_seed_everything_seeds_the_workers_alike(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    modules = []
    for trainer_class in BOTH:
        pl.seed_everything(3, workers=True)
        modules.append(Model())
        trainer = trainer_class(max_epochs=1, logger=False, limit_val_batches=0, **QUIET)
        trainer.fit(modules[-1], torch.utils.data.DataLoader(Noise(), 4, shuffle=True, num_workers=1))
    assert_same_weights(*modules)
