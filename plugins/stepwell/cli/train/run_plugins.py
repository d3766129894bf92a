"""The plugins that write a command's files: its config, the record of its run, and its predictions."""

from __future__ import annotations

import logging
import os
from itertools import count
from typing import Any

import torch

from stepwell import storage
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints import Checkpoints
from stepwell.cli.train.record import Record
from stepwell.hooks.adapter import callbacks_of
from stepwell.interop.kinds import stands_for
from stepwell.loggers.lookup import log_dir_of
from stepwell.orders import Slot
from stepwell.strategies import move_to_device
from stepwell_runtime.api import BatchEvent, Event, Order, Runtime, fixed_name

log = logging.getLogger("stepwell")


class KeepConfig:
    """Saves the resolved config in the run's folder, beside any other that is there."""

    def __init__(self, text: str) -> None:
        self._data = text.encode()

    def attach(self, runtime: Runtime) -> None:
        # Only by now has a resumed run gone back to its own log version.
        runtime.on("restore.completed", self._save, order=Order.REPORT, durable=True)

    def _save(self, event: Event) -> None:
        if not event.trainer.is_global_zero:
            return
        for number in count():
            path = _numbered(event.trainer, "config", number, ".yaml")
            if _create(path, self._data):
                return
            with storage.reading(path) as file:
                if file.read(len(self._data) + 1) == self._data:
                    return


class KeepRecord:
    """Keeps the record of a `fit` up to date."""

    def __init__(self, settings: dict[str, str], limits: dict[str, str], shapes: str | None) -> None:
        self._settings, self._limits, self._shapes = settings, limits, shapes

    def attach(self, runtime: Runtime) -> None:
        runtime.on("restore.completed", self._begin, order=Order.REPORT, durable=True)
        runtime.on("teardown.completed", self._end, order=Slot.AFTER_REPORT, durable=True)
        self._begun = False
        self._root = runtime.require_plugin(Checkpoints, self).root_dir

    def _begin(self, event: Event) -> None:
        self._begun = True
        self._write(event.trainer, Record(self._settings))

    def _end(self, event: Event) -> None:
        trainer = event.trainer
        if not self._begun:
            return
        best = next(filter(None, (each.best_model_path for each in _savers(trainer))), None)
        finished = event.exception is None and trainer.state.status == "running"
        limits = self._limits if finished else None
        self._write(trainer, Record(self._settings, best=best, limits=limits, step=trainer.global_step))

    def _write(self, trainer: Runtime, record: Record) -> None:
        if trainer.is_global_zero and _savers(trainer):
            record.shapes = self._shapes
            record.checkpoints = [each.dirpath for each in _savers(trainer) if each.dirpath]
            try:
                record.write(self._root)
            except OSError as error:
                log.warning("The record of this run can't be written, so evaluations need --ckpt_path: %s", error)


class KeepPredictions:
    """Saves what `predict` returns, on the CPU. Of several ranks, each saves its own."""

    def __init__(self, path: str | None) -> None:
        self._path = path and storage.normalize(path)
        self._found: list[list[Any]] = []

    def attach(self, runtime: Runtime) -> None:
        # The loop's own list won't do: the workers of ddp_spawn keep none.
        runtime.on("predict.started", self._begin)
        runtime.on("predict_batch.processed", self._add, order=Order.PERSIST)
        runtime.on("predict.completed", self._save, order=Order.PERSIST)

    @fixed_name("KeepPredictions._begin")
    def _begin(self, event: Event) -> None:
        self._found = [[] for _ in event.trainer.num_predict_batches]

    @fixed_name("KeepPredictions._add")
    def _add(self, event: BatchEvent) -> None:
        self._found[event.dataloader_idx].append(move_to_device(event.outputs, torch.device("cpu")))

    @fixed_name("KeepPredictions._save")
    def _save(self, event: Event) -> None:
        trainer = event.trainer
        rank = f".rank{trainer.global_rank}" if trainer.world_size > 1 else ""
        if self._path:
            path = rank.join(os.path.splitext(self._path))
        else:
            names = (_numbered(trainer, "predictions", number, f"{rank}.pt") for number in count())
            path = next(each for each in names if not storage.exists(each))
        found = self._found
        storage.write(path, lambda file: torch.save(found[0] if len(found) == 1 else found, file))
        log.info("Saved the predictions of %d batches to %s.", sum(map(len, found)), path)


def _savers(trainer: Runtime) -> list[Any]:
    return [each for each in callbacks_of(trainer) if stands_for(each, ModelCheckpoint)]


def _numbered(trainer: Runtime, stem: str, number: int, ending: str) -> str:
    return storage.join(storage.normalize(log_dir_of(trainer)), f"{stem}{f'.{number}' if number else ''}{ending}")


def _create(path: str, data: bytes) -> bool:
    """Whether this call is the one that made the file."""
    if storage.exists(path):
        return False
    if not storage.is_local(path):
        storage.write(path, lambda file: file.write(data))
        return True
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with open(path, "xb") as file:
            file.write(data)
    except FileExistsError:
        return False
    return True
