"""Scenarios for the tests of metrics, callbacks and loggers. Each runs on every rank, or in one process to compare."""

import io
import logging
import os
import warnings
from contextlib import redirect_stdout
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import (
    BasePredictionWriter,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    WeightAveraging,
)
from stepwell.loggers import CSVLogger, Logger, TensorBoardLogger
from stepwell.profilers import SimpleProfiler


def world():
    return int(os.environ.get("WORLD_SIZE", 1))


def make_trainer(root, **flags):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet.update(enable_model_summary=False, inspector=False, watchdog=False, max_epochs=1)
    quiet.update(accelerator="cpu", devices=world(), strategy="ddp" if world() > 1 else "auto")
    return sw.Trainer(default_root_dir=root, **{**quiet, **flags})


def loader(samples):
    """Six samples a step, however many ranks share them."""
    return DataLoader(torch.arange(samples, dtype=torch.float64).square(), batch_size=6 // world())


def floats(values):
    return {key: float(value) for key, value in values.items()}


class Base(sw.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.on_training(batch, batch_idx)
        return (self.weight * batch.mean() / 500 - 1).square()

    def on_training(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Lines(Logger):
    def __init__(self):
        self.lines = []

    def log_metrics(self, metrics, step=None):
        self.lines.append((step, dict(metrics)))


class Synced(Base):
    def __init__(self):
        super().__init__()
        self.seen = []

    def log_all(self, prefix, batch, **options):
        names = ["mean", "sum", "max", "min"]
        for name in names[:: -1 if self.global_rank else 1]:
            self.log(f"{prefix}_{name}", getattr(batch, name)(), reduce_fx=name, sync_dist=True, **options)

    def on_train_start(self):
        self.log("start", 6 / world(), reduce_fx="sum", sync_dist=True)

    def on_training(self, batch, batch_idx):
        self.log_all("train", batch, on_epoch=True)

    def on_train_batch_end(self, outputs, batch):
        self.seen.append(float(self.trainer.callback_metrics["train_mean_step"]))
        self.log("late", batch.mean(), sync_dist=True)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log_all("val", batch)


def synced(root):
    module, logger = Synced(), Lines()
    trainer = make_trainer(root, max_epochs=2, logger=logger, log_every_n_steps=1, callbacks=LearningRateMonitor())
    trainer.fit(module, loader(18), loader(13))
    fitted = floats(trainer.callback_metrics)
    results = make_trainer(root).validate(Synced(), [loader(7), loader(1)], verbose=False)
    alone = make_trainer(root).validate(Synced(), loader(1), verbose=False)
    return {"seen": module.seen, "fitted": fitted, "results": [*results, *alone], "lines": logger.lines}


def uneven(root):
    class Uneven(Base):
        def on_training(self, batch, batch_idx):
            rank = self.global_rank
            self.log("own", rank, on_epoch=True)
            if rank:
                self.log("others", rank + 10 * batch_idx, on_epoch=True, sync_dist=True)
            else:
                self.log("first", 7, on_epoch=True, sync_dist=True, rank_zero_only=True)
            self.log(f"rank {rank}", rank, on_step=False, sync_dist=True)

    logger = Lines()
    trainer = make_trainer(root, logger=logger, log_every_n_steps=1)
    trainer.fit(Uneven(), loader(18))
    return floats(trainer.callback_metrics), [line["others_step"] for _, line in logger.lines[:3]]


def exchanges(root):
    """How many exchanges an epoch of 2 steps takes, and one of 6."""

    class PerEpoch(Base):
        def on_training(self, batch, batch_idx):
            self.log("own", 1.0)
            self.log("all", 1.0, on_step=False, sync_dist=True)

    counts = []
    for steps in (2, 6):
        trainer, calls = make_trainer(root, max_time={"days": 1}, enable_checkpointing=True), []
        exchange = trainer.strategy.exchange
        trainer.strategy.exchange = lambda *a, exchange=exchange, calls=calls, **k: calls.append(1) or exchange(*a, **k)
        trainer.fit(PerEpoch(), loader(6 * steps))
        counts.append(len(calls))
    return counts


def metric_objects(root):
    from torchmetrics import MeanMetric, SumMetric
    from torchmetrics.classification import MulticlassAUROC
    from torchmetrics.regression import PearsonCorrCoef

    class Measured(Base):
        def __init__(self):
            super().__init__()
            self.mean, self.auroc, self.pearson = MeanMetric(), MulticlassAUROC(2), PearsonCorrCoef()
            self.twice = SumMetric() * 2

        def validation_step(self, batch):
            values = batch.float()
            self.mean.update(values)
            self.twice.update(values)
            self.auroc.update(torch.stack([values.sin(), values.cos()], 1).softmax(1), batch.long() % 2)
            self.pearson.update(values, values.sin())
            for name in ["auroc", "pearson", "twice"][:: -1 if self.global_rank else 1]:
                self.log(name, getattr(self, name))
            if self.global_rank == 0:
                self.log("mean", self.mean)
                assert "twice" in self.trainer.callback_metrics

    module, trainer = Measured(), make_trainer(root)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of too few samples.
        return [trainer.validate(module, loader(samples), verbose=False)[0] for samples in (13, 1, 13)]


class Scored(Base):
    """Rank 0's score is best in epoch 1. The other ranks' keep improving."""

    def validation_step(self, batch):
        epoch = self.current_epoch
        self.log("score", -epoch if self.global_rank else abs(epoch - 1.25))
        if self.global_rank == world() - 1:
            self.log("last", epoch)

    def on_train_end(self):
        self.found = [os.path.exists(path) for path in self.trainer.checkpoint_callback.best_k_models]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}


def decisions(root):
    saver = ModelCheckpoint(root, "{epoch}-{score}-{last}", "score", save_top_k=2, save_last=True)
    callbacks = [saver, EarlyStopping("score", patience=2), EarlyStopping("last", mode="max")]
    module, trainer = Scored(), make_trainer(root, max_epochs=9, callbacks=callbacks, enable_checkpointing=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        trainer.fit(module, loader(12), loader(6))
    outcome = {
        "epoch": trainer.current_epoch,
        "best": Path(saver.best_model_path).name,
        "files": sorted(each.name for each in Path(root).glob("*.ckpt")),
        "found": module.found,
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
    }
    return outcome, [str(each.message) for each in caught if "sync_dist" in str(each.message)]


def step_plateau(root):
    """A scheduler that steps before the batch's end sees the value of all ranks."""

    class Stepped(Base):
        def on_training(self, batch, batch_idx):
            self.log("mean", batch.mean(), sync_dist=True)

        def configure_optimizers(self):
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := super().configure_optimizers())
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": plateau, "monitor": "mean", "interval": "step"},
            }

    trainer, seen = make_trainer(root), []
    trainer.on("scheduler_step.started", lambda event: seen.append(float(event.metric)))
    trainer.fit(Stepped(), loader(18))
    return seen


def tensorboard(root):
    class Drawing(Base):
        def on_train_start(self):
            self.logger.experiment.add_histogram("weight", self.weight)

    logger = TensorBoardLogger(root)
    logger.log_hyperparams({"early": 1})
    make_trainer(root, logger=logger).fit(Drawing(), loader(6))
    return logger.log_dir


def clocks(root):
    """Only the last rank's clock says that a save is due, and only the first's that time is up."""
    last = int(os.environ["RANK"]) == world() - 1

    class Timed(ModelCheckpoint):
        state_key = "timed"

    saver = Timed(root, train_time_interval=timedelta(hours=0 if last else 1), save_top_k=-1)
    make_trainer(root, callbacks=saver, enable_checkpointing=True).fit(Base(), loader(60))
    trainer = make_trainer(root, max_time={"seconds": 3600 if int(os.environ["RANK"]) else 0})
    trainer.fit(Base(), loader(60))
    return saver.best_model_path, os.path.exists(saver.best_model_path), trainer.global_step


def resumed(root, failures=()):
    """An unbroken run, and runs that a new trainer continues: after a suspension, or the last rank's `failures`."""

    class Resumable(Synced):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(1, affine=False, dtype=torch.float64)

        def on_training(self, batch, batch_idx):
            self.log_all("train", self.norm(batch[:, None]) * batch[:, None] * self.weight.detach(), on_epoch=True)

        def on_train_batch_end(self, outputs, batch):
            self.log("late", batch.mean(), on_step=False, sync_dist=True)

        def validation_step(self, batch):
            self.log_all("val", self.norm(batch[:, None]) * self.weight)

    def run(folder, signal=None, step=5):
        saver = ModelCheckpoint(monitor="val_mean", mode="max", save_top_k=2)
        flags = {"logger": CSVLogger(folder), "log_every_n_steps": 1, "enable_checkpointing": True}
        trainer = make_trainer(folder, max_epochs=3, callbacks=[saver, WeightAveraging()], **flags)
        if signal and not failures:
            trainer.on(signal, lambda _: trainer.suspend(), when=lambda _: trainer.global_step == step)
        elif signal and trainer.global_rank == world() - 1:
            trainer.on(signal, lambda _: 1 / 0, when=lambda _: trainer.global_step == step, durable=True)
        trainer.fit(Resumable(), loader(24), loader(7), ckpt_path="auto")
        trainer.strategy.barrier()
        return {
            "step": trainer.global_step,
            "metrics": floats(trainer.callback_metrics),
            "best": {os.path.relpath(path, folder): float(score) for path, score in saver.best_k_models.items()},
            "log_dir": os.path.relpath(trainer.log_dir, folder),
            "rows": Path(trainer.log_dir, "metrics.csv").read_text(),
        }

    if not failures:
        return run(f"{root}/whole"), run(f"{root}/cut", "train_batch.ready")["step"], run(f"{root}/cut")
    outcomes = [run(f"{root}/whole")]
    for signal, step in failures:
        with pytest.raises(sw.DeadlockDetectedException, match="ZeroDivisionError"):
            run(f"{root}/{signal}", signal, step)
        outcomes.append(run(f"{root}/{signal}"))
    return outcomes


def writing(root):
    class Prepared(sw.DataModule):
        def prepare_data(self):
            torch.rand(1)
            with open(f"{root}/prepared", "a") as file:
                file.write(os.environ["RANK"])

        def setup(self, stage):
            self.found, self.drawn = Path(root, "prepared").read_text(), float(torch.rand(1))

        def train_dataloader(self):
            return loader(12)

    class Talking(Base):
        def setup(self, stage):
            self.folder = self.trainer.log_dir

        def on_train_start(self):
            self.logger.log_metrics({"direct": self.global_rank}, 0)
            self.logger.experiment.log_metrics({"table": self.global_rank}, 0)
            self.print("Hello")

    logger = CSVLogger(root)
    logger.log_hyperparams({"early": 1})
    logger.save()
    flags = {"enable_progress_bar": True, "enable_model_summary": True, "enable_checkpointing": True}
    trainer = make_trainer(root, logger=logger, profiler=SimpleProfiler(filename="times"), **flags)
    module, data, printed, records = Talking(), Prepared(), io.StringIO(), io.StringIO()
    log, handler = logging.getLogger("stepwell"), logging.StreamHandler(records)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    torch.manual_seed(0)
    with redirect_stdout(printed):
        trainer.fit(module, datamodule=data, ckpt_path="auto")
    log.removeHandler(handler)
    log.setLevel(logging.NOTSET)
    return {
        "root": root,
        "folders": {module.folder, trainer.log_dir, os.path.dirname(trainer.checkpoint_callback.dirpath)},
        "prepared": (data.found, data.drawn),
        "printed": printed.getvalue(),
        "records": records.getvalue(),
    }


def two_nodes(root):
    """Which of a data module and a module each rank prepares, as the only rank of its machine."""
    prepared = []

    class Everywhere(sw.DataModule):
        def prepare_data(self):
            prepared.append("each node")

        def train_dataloader(self):
            return loader(6)

    class Once(Base):
        prepare_data_per_node = False

        def prepare_data(self):
            prepared.append("once")

    with mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=os.environ["RANK"]):
        make_trainer(root, devices=1, num_nodes=2).fit(Once(), datamodule=Everywhere())
    return prepared


def predicted(root):
    class Echo(Base):
        def forward(self, batch):
            return batch

    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.pairs = [
                [pair for values, at in zip(*each, strict=True) for pair in zip(at, values.tolist(), strict=True)]
                for each in zip(predictions, batch_indices, strict=True)
            ]

    writer, shuffled = Writer("epoch"), DataLoader(loader(7).dataset, batch_size=2, shuffle=True)
    make_trainer(root, callbacks=writer).predict(Echo(), [loader(13), loader(1), shuffled])
    return writer.pairs


def refusals(root):
    class Clashing(Base):
        def validation_step(self, batch):
            self.log("x", 1.0, reduce_fx="sum" if self.global_rank else "max", sync_dist=True)

    messages = []
    for call in (lambda t: t.tuner.lr_find(Base(), loader(6)), lambda t: t.validate(Clashing(), loader(6))):
        with pytest.raises(sw.MisconfigurationException) as caught:
            call(make_trainer(root))
        messages.append(str(caught.value))
    return messages


def run_all(root, scenarios):
    outcomes = {}
    for scenario in scenarios:
        folder = os.path.join(root, scenario.__name__)
        os.makedirs(folder, exist_ok=True)
        outcomes[scenario.__name__] = scenario(folder)
    return outcomes
