"""Healing under Lightning's trainer. The answer is that of a run under Lightning itself, or of one told to skip."""

import csv
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn
from torch.utils.data import DataLoader

from stepwell.healing import BudgetSpentError, RetryOutputs, add_healing
from stepwell.lightning.unified import Trainer
from tests.healing.faulty import fit, story
from tests.healing.test_out_of_memory import FailsBackward
from tests.lightning.project import IGNORE_ADVICE, QUIET, SETTINGS, Noisy, Rows, build, outcome
from tests.models import loader

pytestmark = pytest.mark.filterwarnings(IGNORE_ADVICE)


def healing(*args, **flags):
    trainer = Trainer(*args, **flags)
    trainer.runtime.add_plugin(RetryOutputs(save_waits=[0]))
    add_healing(trainer.runtime)
    return trainer


class Tight(pl.LightningModule):
    """From its second batch on, it has room for only `room` samples. It has logged by the time that it finds out."""

    def __init__(self, room=99, where="forward"):
        super().__init__()
        torch.manual_seed(0)
        self.room, self.where, self.layer, self.head = room, where, nn.Linear(4, 2), nn.Linear(2, 2)
        self.errors = nn.ModuleList(torchmetrics.MeanAbsoluteError() for _ in range(2))
        self.outputs = {}

    def step(self, batch, batch_idx, stage):
        hidden, full = self.layer(batch[0]), len(batch[0]) > self.room and batch_idx > 0
        late = self.where == "backward" and self.training
        predictions = self.head(FailsBackward.apply(hidden) if full and late else hidden)
        loss = nn.functional.mse_loss(predictions, batch[1])
        if stage != "predict":
            error = self.errors[self.training]
            error(predictions.detach(), batch[1])
            self.log_dict({f"{stage}_loss": loss, f"{stage}_error": error}, on_step=True, on_epoch=True)
            self.log(f"{stage}_count", float(len(hidden)), reduce_fx=torch.sum, on_step=True, on_epoch=True)
            self.log(f"{stage}_top", batch[1].max(), reduce_fx="max", batch_size=len(hidden))
        if full and not late:
            raise torch.OutOfMemoryError("out of memory")
        return {"loss": loss, "predictions": predictions.detach()}

    def training_step(self, batch, batch_idx):
        return self.step(batch, batch_idx, "train")

    def validation_step(self, batch, batch_idx):
        return self.step(batch, batch_idx, "val")

    def predict_step(self, batch, batch_idx):
        return self.step(batch, batch_idx, "predict")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.outputs[self.current_epoch, batch_idx] = outputs

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


@pytest.mark.parametrize(
    ("where", "flags"),
    [
        ("backward", {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
        pytest.param("forward", {}, marks=pytest.mark.slow),
        pytest.param("forward", {"accumulate_grad_batches": 3, "profiler": "simple"}, marks=pytest.mark.slow),
        pytest.param("backward", {}, marks=pytest.mark.slow),
    ],
)
def test_uneven_parts_give_the_weights_outputs_and_logs_of_lightnings_whole_batches(where, flags):
    def run(kind, module):
        trainer = kind(**{**QUIET, "max_epochs": 2, "logger": Rows(), "log_every_n_steps": 1, **flags})
        trainer.fit(module, loader(4, 7), loader(3, 5))
        logged, rows = dict(trainer.callback_metrics), trainer.logger.rows
        last_rows = {(step, *row): row for step, row in rows if "incidents" not in row}
        scores = trainer.validate(module, loader(3, 5), verbose=False)
        found = [module.state_dict(), module.outputs, logged, last_rows, scores, trainer.predict(module, loader(3, 5))]
        return trainer, found

    trainer, split = run(healing, Tight(2, where))
    # Loggers get float32's values as Python's numbers, so its usual tolerance has to be spelt out.
    torch.testing.assert_close(split, run(pl.Trainer, Tight())[1], rtol=1.3e-6, atol=1e-5)
    assert [(each["stage"], each["size"]) for each in trainer.incidents] == [
        (stage, 2) for stage in ("validation", "train", "predict")
    ]


class Poisoned(pl.Callback):
    def __init__(self, always=(), once=()):
        self.always, self.once = set(always), set(once)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (place := (trainer.current_epoch, batch_idx)) in self.always | self.once:
            self.once.discard(place)
            (batch["long"] if isinstance(batch, dict) else batch).fill_(math.nan)


def told_to_skip(setting, places, **flags):
    trainer, module = build(Trainer, setting, **flags)
    for place in places:
        trainer.skip_batch(*place)
    return trainer, module


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(each, marks=[pytest.mark.slow] * (each != "accumulating"))
        for each in SETTINGS
        if each != "dataloader_iter"  # It has no batch to poison.
    ],
)
def test_a_nan_is_rolled_back_and_told_of(setting):
    saver = pl.callbacks.ModelCheckpoint("saves", every_n_train_steps=1, save_top_k=-1)
    callbacks, logger = [Poisoned({(1, 1)}, once={(0, 2)}), saver], pl.loggers.CSVLogger("logs")
    trainer, module = build(healing, setting, callbacks=callbacks, enable_checkpointing=True, logger=logger)
    warnings = fit(trainer, module, None)
    healed = outcome(trainer, module)
    assert story(trainer) == [("non_finite", 0, 2, "repeated"), ("non_finite", 1, 1, "skipped")]
    assert sum("(non_finite: " in each for each in warnings) == 2
    with open(f"{logger.log_dir}/metrics.csv") as file:
        assert [row["incidents"] for row in csv.DictReader(file) if row["incidents"]][-1] == "2.0"
    for path in Path("saves").iterdir():
        assert torch.load(path)["state_dict"]["layers.0.weight"].isfinite().all()
    trainer, module = told_to_skip(setting, [(1, 1)])
    trainer.fit(module)
    assert healed == outcome(trainer, module)


@pytest.mark.parametrize(
    "options",
    [
        {"save_top_k": 3, "monitor": "step", "mode": "max", "save_last": True},
        pytest.param({"save_top_k": -1}, marks=pytest.mark.slow),
        pytest.param({"monitor": "step", "mode": "min"}, marks=pytest.mark.slow),
    ],
)
def test_the_files_are_those_of_a_run_that_was_told_to_skip(options):
    found = []
    for folder, poisoned in (("healed", [(0, 3)]), ("told", [])):
        saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=1, **options)
        flags = {"callbacks": [Poisoned(poisoned), saver], "enable_checkpointing": True, "max_steps": 4}
        trainer, module = build(healing, "plain", **flags) if poisoned else told_to_skip("plain", [(0, 3)], **flags)
        trainer.fit(module)
        files = {each.name: torch.load(each)["state_dict"] for each in Path(folder).iterdir()}
        found.append((files, Path(saver.best_model_path).name, [Path(each).name for each in saver.best_k_models]))
    assert found[0][1:] == found[1][1:]
    torch.testing.assert_close(found[0][0], found[1][0], rtol=0, atol=0)


@pytest.mark.slow
def test_a_bad_state_that_no_loss_shows_is_never_saved():
    class Spoiling(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 1:
                module.layers[1].running_mean.fill_(math.nan)

        def on_save_checkpoint(self, trainer, module, checkpoint):
            assert checkpoint["state_dict"]["layers.1.running_mean"].isfinite().all()

    callbacks = [Spoiling(), pl.callbacks.ModelCheckpoint("saves", every_n_train_steps=1)]
    trainer, module = build(healing, "plain", callbacks=callbacks, enable_checkpointing=True, max_epochs=1)
    trainer.fit(module)
    assert story(trainer) == [("non_finite", 0, 1, "skipped")] and os.listdir("saves") == ["epoch=0-step=3.ckpt"]


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_healthy_run_keeps_lightnings_bits(setting):
    found = []
    for kind in (pl.Trainer, healing):
        trainer, module = build(kind, setting)
        trainer.fit(module)
        found.append(outcome(trainer, module))
    assert found[0] == found[1] and trainer.incidents == []


class Copying(pl.Callback):
    def on_sanity_check_start(self, trainer, module):
        self.steps = pickle.loads(pickle.dumps(trainer)).max_steps


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Trainer, healing])
def test_a_trainer_pickles_when_its_loaders_are_about_to_start(kind):
    """A loader's spawned workers get it along with a data module."""
    flags = {"logger": Rows(), "enable_checkpointing": True, "max_steps": 2}
    trainer, module = build(kind, "plain", callbacks=(copying := Copying()), **flags)
    trainer.fit(module)
    assert copying.steps == 2


def test_without_healing_a_nan_warns_once_and_names_the_flag():
    warnings = fit(*build(Trainer, "plain", callbacks=Poisoned({(0, 1)}), max_epochs=2), None)
    assert sum("stepwell run --heal" in each for each in warnings) == 1


class Corrupt(Noisy):
    """Sample 5 can't be read, or with `once` only the first time."""

    def __init__(self, bad=True, once=False):
        super().__init__(16)
        self.bad, self.once = bad, once

    def __getitem__(self, index):
        if index == 5 and self.bad:
            self.bad = not self.once
            raise OSError("the file is truncated")
        return self.rows[index]


class Flaky(Rows):
    def log_metrics(self, metrics, step=None):
        self.failed = not getattr(self, "failed", False)
        if self.failed:
            raise ConnectionError("the server is busy")
        super().log_metrics(metrics, step)


def test_a_logger_that_fails_now_and_then_loses_no_row():
    found = []
    for kind, logger in ((pl.Trainer, Rows()), (healing, Flaky())):
        trainer, module = build(kind, "plain", logger=logger, max_epochs=1)
        trainer.fit(module)
        found.append([each for each in logger.rows if "incidents" not in each[1]])
    assert found[0] == found[1] and "log_metrics" not in vars(logger)
    assert [(each["kind"], each["action"]) for each in trainer.incidents] == [("logger_error", "retried")]


class FullDisk(TorchCheckpointIO):
    def __init__(self, *steps):
        super().__init__()
        self.steps = list(steps)

    def save_checkpoint(self, checkpoint, *args, **kwargs):
        if checkpoint["global_step"] in self.steps:
            self.steps.remove(checkpoint["global_step"])
            raise OSError("No space left on device")
        super().save_checkpoint(checkpoint, *args, **kwargs)


def saving(*failing, **flags):
    saver = pl.callbacks.ModelCheckpoint("saves", "{step}", "step", mode="max", every_n_train_steps=1)
    flags.update(callbacks=saver, enable_checkpointing=True, plugins=FullDisk(*failing), max_epochs=1)
    return build(healing, "plain", **flags)


def test_a_failed_save_is_tried_again_and_then_takes_no_place_among_the_best():
    trainer, module = saving(2, 3, 3)
    trainer.fit(module)
    assert [(each["global_step"], each["action"]) for each in trainer.incidents] == [(2, "retried"), (3, "dropped")]
    assert os.listdir("saves") == ["step=4.ckpt"] and len(trainer.checkpoint_callback.best_k_models) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("first", "said"), [(2, "can no longer save"), (4, "last checkpoint could not be saved")])
def test_a_run_that_can_no_longer_save_fails_and_keeps_its_earlier_file(first, said):
    trainer, module = saving(*[*range(first, 5)] * 9)
    with pytest.raises(BudgetSpentError, match=said):
        trainer.fit(module)
    assert os.listdir("saves") == [f"step={first - 1}.ckpt"]


def on_each_rank():
    """Rank 1 alone meets each fault, but for the failed save, which rank 0 writes."""
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    second = os.environ.get("LOCAL_RANK") == "1"
    for window, once in ((1, False), (2, False), (1, True)):
        flags = {**ranks, "accumulate_grad_batches": window, "max_epochs": 2, "use_distributed_sampler": False}
        trainer, module = build(healing, "plain", callbacks=Poisoned([(1, 5)] * second), **flags)
        trainer.fit(module, DataLoader(Corrupt(second, once), 2))
        healed = outcome(trainer, module)
        assert trainer.skipped_batches == [*[(0, 2), (1, 2)] * (not once), (1, 5)], trainer.incidents
        assert [each["rank"] for each in trainer.incidents] == [1] * (2 if once else 3)
        trainer, module = told_to_skip("plain", trainer.skipped_batches, **flags)
        trainer.fit(module, DataLoader(Corrupt(False), 2))
        assert healed == outcome(trainer, module)
    trainer, module = saving(1, 1, **ranks)
    trainer.fit(module)
    assert os.listdir("saves") == ["step=2.ckpt"] and trainer.incidents[0]["action"] == "dropped"
    for method in ("validate", "fit"):
        trainer = healing(**QUIET, **ranks, max_epochs=1, use_distributed_sampler=False)
        with pytest.raises(torch.OutOfMemoryError, match="Under Lightning's strategies a rank can't undo"):
            getattr(trainer, method)(Tight(2), loader(4, 7))
        assert trainer.incidents == []
    Path(f"done{trainer.global_rank}").touch()
    trainer.strategy.barrier()


def script(name, *launcher):
    Path("train.py").write_text(f"from {__name__} import {name}\n{name}()")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    subprocess.run([sys.executable, *launcher, "train.py"], env=environment, check=True, timeout=200)


def unedited():
    class Rows(Corrupt):
        def __getitem__(self, index):
            return super().__getitem__(index)[[0, 1, 2, 0]] * (math.nan if index == 9 else 1), torch.ones(2)

    trainer = pl.Trainer(max_epochs=1, enable_progress_bar=False, plugins=FullDisk(2))
    trainer.fit(Tight(2), DataLoader(Rows(), 4))
    Path("healed").write_text(" ".join(sorted(each["kind"] for each in trainer.incidents)))


@pytest.mark.slow
def test_the_launcher_heals_a_script_that_knows_nothing_of_it():
    script("unedited", "-m", "stepwell", "run", "--heal")
    assert Path("healed").read_text() == "bad_sample failed_save non_finite out_of_memory"


@pytest.mark.slow
def test_lightnings_ranks_agree_on_what_one_has_met():
    script("on_each_rank")
    assert sorted(map(str, Path().glob("done*"))) == ["done0", "done1"]
