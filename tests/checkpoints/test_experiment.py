"""How `ckpt_path="auto"` tells experiments, and fits of one experiment, apart."""

import enum
import logging
import os
import subprocess
import sys
import threading
from argparse import Namespace
from collections import UserDict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset, default_collate

import stepwell as sw
from stepwell.callbacks import EarlyStopping, ModelCheckpoint
from stepwell.checkpoints import experiment
from stepwell.checkpoints.objects import digest_of
from stepwell.data import SeededLoader
from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*aren't plain data")


@dataclass
class Config:
    lr: float
    num_workers: int = 0


class Kind(enum.Enum):
    A, B = 1, 2


class Plain:
    def __init__(self, scale):
        self._scale, self.lock, self.noise, self.itself = scale, threading.Lock(), torch.randn(3), self
        self._made = id(self)

    def method(self):
        pass


class Slotted:
    __slots__ = ("unset", "width")

    def __init__(self, width):
        self.width = width


def closure(rate):
    options = Namespace(lr=rate, made=os.urandom(8))
    return lambda parameters: torch.optim.SGD(parameters, options.lr)


#: Each makes one of two values, anew.
CHOICES = {
    "dataclass": lambda n: Config(0.1 + n),
    "partial": lambda n: partial(torch.optim.SGD, lr=0.1 + n),
    "class": lambda n: [nn.ReLU, nn.GELU][n],
    "class of settings": lambda n: type("Settings", (), {"lr": n}),
    "function": lambda n: [nn.functional.relu, torch.tanh][n],
    "lambda": lambda n: [lambda x: x + 2, lambda x: x * 2][n],
    "closure": closure,
    "method": lambda n: Plain(n).method,
    "enum": lambda n: list(Kind)[n],
    "module": lambda n: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(n / 2)),
    "weighted loss": lambda n: nn.CrossEntropyLoss(torch.tensor([1.0, n])),
    "object": Plain,
    "slots": Slotted,
    "nested": lambda n: {"heads": [Config(np.float32(n))], "names": {"a", "b", "c", Kind.A}},
}


class Configured(Regressor):
    def __init__(self, choice=None):
        super().__init__()
        self.save_hyperparameters()
        self.batches = 0

    def training_step(self, batch, batch_idx):
        self.batches += 1
        return self.loss(batch)


def batches_trained(choice=None, data=None, **flags):
    module = Configured(choice)
    quiet_trainer(**{"max_epochs": 1, "limit_val_batches": 0, **flags}).fit(module, data, ckpt_path="auto")
    return module.batches


def digests():
    return [digest_of(make(0), None) for make in CHOICES.values()]


@pytest.mark.parametrize("make", CHOICES.values(), ids=CHOICES)
def test_an_object_among_the_hyperparameters_tells_experiments_apart(make):
    assert [batches_trained(make(n)) for n in (0, 1, 0)] == [4, 4, 0]


@pytest.mark.slow
def test_objects_have_the_same_digests_in_another_process():
    script = "from tests.checkpoints.test_experiment import *; print(digests())"
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "PYTHONHASHSEED": "7"}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert printed.stdout.strip() == str(digests())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_layers_count_by_their_shapes_and_not_their_weights():
    first, wider, again = (digest_of(torch.jit.script(nn.Linear(2, width)), None) for width in (2, 3, 2))
    assert first == again != wider


def test_data_that_refuses_to_be_looked_at_is_trained_on_and_saved():
    class Closed(UserDict):
        def __iter__(self):
            raise RuntimeError("closed")

    data = Files()
    data.table = Closed()
    assert [batches_trained(Closed(), DataLoader(data, 2), logger=False) for _ in range(2)] == [4, 0]


def test_a_loader_setting_inside_a_config_is_no_other_experiment():
    assert [batches_trained(Config(0.1, workers)) for workers in (8, 2)] == [4, 0]


def test_an_object_that_training_changes_still_leads_to_its_run():
    counter = Plain(1)
    counter.calls = 0
    trainer = quiet_trainer()
    trainer.on("train_batch.ready", lambda _: setattr(counter, "calls", counter.calls + 1))
    trainer.fit(module := Configured(counter))
    trainer.test(module, ckpt_path="last", verbose=False)
    assert trainer.tested_ckpt_path == trainer.checkpoint_callback.best_model_path


def test_a_file_that_records_no_objects_is_found_and_warns_only_if_it_is_finished():
    batches_trained(Config(0.1))
    (path,) = Path().rglob("*.ckpt")
    stored = torch.load(path)
    for key in ("objects", "data", "seed"):
        del stored["stepwell"][key]
    # The digest that the first release gives a module with no plain hyperparameters.
    assert stored["stepwell"]["experiment"]["hyperparameters"] == "d827049039f82a8b"
    torch.save(stored, path)
    with pytest.warns(UserWarning, match=r"finished run.*\['choice'\]"):
        assert batches_trained(Config(0.1)) == 0
    assert batches_trained(Config(0.1), max_epochs=2) == 4


class Files(Dataset):
    def __init__(self, names=(), fold=None):
        self.names, self.fold = list(names), fold

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(4), torch.ones(2)


def whole():
    return loader(8).dataset


FOLDS = {
    "tensors": lambda n: DataLoader(TensorDataset(*(each[n : n + 8] for each in whole().tensors)), 2),
    "subset": lambda n: DataLoader(Subset(whole(), np.arange(n, n + 8)), 2),
    "range": lambda n: DataLoader(Subset(whole(), range(n, n + 8)), 2),
    "sampler": lambda n: DataLoader(whole(), 2, sampler=SubsetRandomSampler(list(range(n, n + 8)))),
    "batches": lambda n: list(loader(8))[n : n + 4],
    "files": lambda n: DataLoader(Files((f"{os.urandom(4).hex()}/{n + at}.png", 0) for at in range(8)), 2),
    "seeded": lambda n: SeededLoader(DataLoader(Subset(whole(), list(range(n, n + 8))), 2), seed=0),
}


@pytest.mark.parametrize("fold", FOLDS.values(), ids=FOLDS)
def test_each_fold_is_trained_once(fold):
    assert [batches_trained(data=fold(n)) for n in (0, 1, 0, 1)] == [4, 4, 0, 0]


class Worsening(sw.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log("score", float(trainer.current_epoch))


@pytest.mark.parametrize("kind", [EarlyStopping, pl.callbacks.EarlyStopping])
def test_a_fold_that_stopped_early_in_another_process_is_not_taken_for_the_next(kind):
    def trained(n):
        experiment._FINISHED.clear()
        stopper = kind("score", patience=1, check_on_train_epoch_end=True)
        return batches_trained(data=FOLDS["subset"](n), max_epochs=9, callbacks=[Worsening(), stopper])

    assert [trained(n) for n in (0, 1, 0, 1)] == [8, 8, 0, 0]


@pytest.mark.parametrize(("patience", "batches"), [(1, 8), (9, 12)])
def test_a_fold_that_keeps_only_its_best_file_is_not_continued_by_the_next(patience, batches):
    for n in (0, 1):
        callbacks = [Worsening(), EarlyStopping("score", patience=patience), ModelCheckpoint(monitor="score")]
        assert batches_trained(data=FOLDS["subset"](n), max_epochs=3, callbacks=callbacks) == batches


def test_a_run_that_was_only_asked_to_stop_is_continued_on_other_data():
    trainer = quiet_trainer(max_epochs=3, limit_val_batches=0)
    trainer.on("train_epoch.processed", lambda _: setattr(trainer, "should_stop", True))
    trainer.fit(Configured(), FOLDS["tensors"](0))
    with pytest.warns(UserWarning, match="trained on other data"):
        assert batches_trained(data=FOLDS["tensors"](1), max_epochs=3) == 8


def test_other_data_is_named_beside_the_other_reasons():
    batches_trained(data=FOLDS["subset"](0))
    with pytest.warns(UserWarning, match="trained on other data.*checksum of the training split"):
        batches_trained(data=FOLDS["subset"](1), max_epochs=2)


def test_hugging_faces_folds_are_told_apart():
    datasets = pytest.importorskip("datasets")

    def trained(choose, **flags):
        inputs, targets = whole().tensors
        rows = choose(datasets.Dataset.from_dict({"x": inputs.tolist(), "y": targets.tolist()})).with_format("torch")
        data = DataLoader(rows, 2, collate_fn=lambda rows: list(default_collate(rows).values()))
        return batches_trained(data=data, **flags)

    assert [trained(lambda rows, n=n: rows.select(range(n, n + 8))) for n in (0, 1, 0)] == [4, 4, 0]
    assert [trained(lambda rows, n=n: rows.select(range(n + 7, n - 1, -1))) for n in (0, 1, 0)] == [4, 4, 0]

    def streamed(n):
        return trained(lambda rows: rows.to_iterable_dataset().skip(n).take(8), default_root_dir="stream")

    assert [streamed(0), streamed(0)] == [4, 0]
    with pytest.warns(UserWarning, match="set up its data with other options"):
        streamed(1)


def test_an_interrupted_fold_goes_on_from_its_own_file():
    fold = FOLDS["subset"]
    batches_trained(data=fold(0))
    with pytest.raises(Boom):
        fail_at(quiet_trainer(max_epochs=1, limit_val_batches=0), 1).fit(Configured(), fold(1), ckpt_path="auto")
    assert [batches_trained(data=fold(n)) for n in (0, 1)] == [0, 3]


def test_an_unfinished_run_on_other_data_is_continued_with_a_warning_or_refused():
    fold = FOLDS["tensors"]
    batches_trained(data=fold(0))
    with pytest.raises(sw.MisconfigurationException, match="trained on other data"):
        batches_trained(data=fold(1), max_epochs=2, resume="strict")
    with pytest.warns(UserWarning, match="trained on other data.*default_root_dir"):
        assert batches_trained(data=fold(1), max_epochs=2) == 4


@pytest.mark.parametrize("make", [FOLDS["tensors"], lambda n: DataLoader(Files(fold=n), 2)])
def test_a_data_modules_other_fold_is_not_returned_in_silence(make):
    class Data(sw.DataModule):
        def __init__(self, fold):
            super().__init__()
            self._fold = fold

        def train_dataloader(self):
            return make(self._fold)

    assert [batches_trained(data=Data(0)) for _ in range(2)] == [4, 0]
    with pytest.warns(UserWarning, match="data.*another fold") as heard:
        batches_trained(data=Data(1))
    assert len(heard) == 1


@pytest.mark.parametrize(("seed", "level"), [(1, logging.INFO), (2, logging.WARNING)])
def test_a_finished_run_says_so_and_names_another_seed(seed, level, caplog):
    torch.manual_seed(1)
    batches_trained()
    torch.manual_seed(seed)
    with caplog.at_level(logging.INFO, "stepwell"):
        batches_trained()
    assert [each.levelno for each in caplog.records if "nothing was trained" in each.message] == [level]


@pytest.mark.slow
def test_an_adapter_with_another_lora_alpha_is_another_experiment(caplog):
    from peft import LoraConfig, get_peft_model

    def steps_taken(alpha):
        model = get_peft_model(nn.Sequential(nn.Linear(4, 4)), LoraConfig(target_modules=["0"], lora_alpha=alpha))
        trainer, steps = quiet_trainer(max_epochs=1, enable_checkpointing=True), []
        trainer.on("train_batch.completed", steps.append)
        module = sw.wrap(model, lambda model, batch: model(batch).sum(), torch.optim.SGD)
        trainer.fit(module, DataLoader(torch.ones(2, 4)), ckpt_path="auto")
        return len(steps)

    caplog.set_level(logging.INFO, "stepwell")
    assert [steps_taken(alpha) for alpha in (8, 8, 32, 32, 8)] == [2, 0, 2, 0, 0]
    assert "lora_alpha" in caplog.text
