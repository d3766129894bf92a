"""Carrying out a `fit`, `validate`, `test` or `predict` that the command line has asked for."""

from __future__ import annotations

import os
import sys
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from stepwell import storage
from stepwell.callbacks import BasePredictionWriter
from stepwell.checkpoints import contents
from stepwell.checkpoints.experiment import shapes_of
from stepwell.checkpoints.format import files
from stepwell.cli.train import config_text, paths, record
from stepwell.cli.train.config import FLAGS, Config
from stepwell.cli.train.help import help_for
from stepwell.cli.train.layers import Request
from stepwell.cli.train.run_plugins import KeepConfig, KeepPredictions, KeepRecord
from stepwell.remote.text import printable
from stepwell.strategies import rank_zero_only
from stepwell.trainer import Trainer
from stepwell_runtime.api import MisconfigurationException

_BEGIN_AGAIN = "To begin again, give another default_root_dir, and change any save_dir or dirpath in the config too."


def carry_out(command: str, request: Request) -> None:
    config = Config(request.settings)
    if request.help is not None:
        print(help_for(request.help, request.help_class, config))
        return
    resolved = config.resolved()
    if request.print_config:
        print(config_text.dump(_without_nulls(resolved) if request.skip_null else resolved), end="")
        return
    trainer = config.trainer()
    folders = [trainer.default_root_dir, *(getattr(each, "save_dir", None) for each in trainer.loggers)]
    if command == "fit":
        folders += [each.dirpath for each in trainer.checkpoint_callbacks]
    for folder in folders:
        if isinstance(folder, str | os.PathLike):
            paths.check_folder(os.fspath(folder), writing=command == "fit" and not trainer.fast_dev_run)
    if not trainer.fast_dev_run:
        trainer.add_plugin(KeepConfig(config_text.dump(_without_nulls(resolved))))
    if command == "fit":
        _fit(trainer, config, resolved)
    else:
        _evaluate(command, trainer, config, resolved)


def _fit(trainer: Trainer, config: Config, resolved: dict[str, Any]) -> None:
    settings = record.settings_of(resolved)
    limits = record.limits_of(resolved)
    root = trainer.default_root_dir
    path = config.options["ckpt_path"] or trainer.resume_from_checkpoint
    if path in (None, "auto") and not trainer.fast_dev_run:
        path = "auto"
    elif path == "none":
        raise MisconfigurationException(f"ckpt_path: none is for evaluations. {_BEGIN_AGAIN}")
    elif path == "best":
        path = _best(trainer, settings)
    elif path not in (None, "auto", "last"):
        _check_file(str(path), config.options["weights_only"], resuming=True)
    model, data = config.model_and_data()
    shapes = shapes_of(model.state_dict()) if isinstance(model, nn.Module) else None
    known = None if trainer.fast_dev_run else record.read(root, settings)
    finished = path == "auto" and known is not None and (known.limits, known.shapes) == (limits, shapes)
    if known is not None and finished and (best := known.best_checkpoint(root)):
        _say(
            f"This run has finished, at step {known.step}. Its best checkpoint is {best}.",
            f"To train on, raise its limits. {_BEGIN_AGAIN}",
        )
        return
    trainer.checkpoint_connector.traits = record.traits_of(settings)
    if not trainer.fast_dev_run:
        trainer.add_plugin(KeepRecord(settings, limits, shapes))
    continues = path in ("auto", "last") and not trainer.fast_dev_run
    # With a checkpoint named, the same command would go back to that one.
    again = "Run the same command again" if continues else "Run it again with --ckpt_path last"
    advice = f" {again} to continue." if trainer.auto_save and not trainer.fast_dev_run else ""
    lock = rank_zero_only(record.alone)(root, settings) if continues else None
    try:
        with lock or nullcontext():
            trainer.fit(model, ckpt_path=path, **_given(config, "weights_only"), **_data(data, "train_dataloaders"))
    except (KeyboardInterrupt, SystemExit):
        if trainer.is_global_zero:
            _say(f"Interrupted.{advice}")
        raise
    known = record.read(root, settings) if trainer.is_global_zero and trainer.checkpoint_callbacks else None
    if known is not None and not trainer.fast_dev_run:
        if known.limits is None:
            _say(f"Stopped at step {known.step}, before its end.{advice}")
        elif known.best:
            _say(f"Finished at step {known.step}. The best checkpoint is {known.best}.")


def _best(trainer: Trainer, settings: dict[str, str]) -> str:
    try:
        path, differences, finished = record.best_for(trainer.default_root_dir, settings)
    except MisconfigurationException as error:
        off = "" if trainer.checkpoint_callbacks else "\nThis config turns checkpoints off, so its `fit` saves none."
        raise MisconfigurationException(f"{error}{off}") from None
    trained = f", which was trained with {'; '.join(differences)}" if differences else ""
    _say(f"Using {path}{trained}.{'' if finished else ' That run has not finished.'}")
    return path


def _evaluate(command: str, trainer: Trainer, config: Config, resolved: dict[str, Any]) -> None:
    settings = record.settings_of(resolved)
    path = config.options["ckpt_path"]
    if path in (None, "best"):
        path = _best(trainer, settings)
    elif path == "none":
        path = None
    elif path in ("auto", "last"):
        trainer.checkpoint_connector.traits = record.traits_of(settings)
        trainer.on("setup.completed", _require_checkpoint)
    else:
        _check_file(path, config.options["weights_only"], resuming=False)
    options = _given(config, "weights_only", "return_predictions" if command == "predict" else "verbose")
    if command == "predict" and options.get("return_predictions") is not False:
        target = config.options["predictions"]
        if target:
            paths.check_predictions(target, path)
        if target or not any(isinstance(each, BasePredictionWriter) for each in trainer.callbacks):
            trainer.add_plugin(KeepPredictions(target))
        options["return_predictions"] = False  # There is no caller to take them.
    model, data = config.model_and_data()
    getattr(trainer, command)(model, ckpt_path=path, **options, **_data(data, "dataloaders"))


def _require_checkpoint(event: Any) -> None:
    if event.trainer.ckpt_path is None:
        raise MisconfigurationException(
            "This config's run has no checkpoint. Run `stepwell fit` first, or give a path."
        )


def _check_file(path: str, weights_only: bool | None, resuming: bool) -> None:
    """Refuses in one line what the trainer would refuse with a traceback."""
    paths.check_store(path)
    if not storage.is_local(path) or storage.shared_files_in(storage.normalize(path)):
        return
    try:
        stored = files.peek(path, weights_only is not False)
        if resuming:
            contents.check_resumable(stored, path)
    except (OSError, KeyError) as error:
        raise MisconfigurationException(f"ckpt_path: {getattr(error, 'strerror', None) or error.args[0]}") from None


def _given(config: Config, *names: str) -> dict[str, Any]:
    return {name: config.options[name] for name in names if config.options[name] is not None}


def _data(data: Any, as_loaders: str) -> dict[str, Any]:
    return {as_loaders if isinstance(data, DataLoader) else "datamodule": data}


@rank_zero_only
def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", file=sys.stderr)


def _without_nulls(config: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what isn't set. A null among a class's arguments stays, since its default may be another."""
    flags = {
        key: value for key, value in config["trainer"].items() if value != getattr(FLAGS.get(key), "default", None)
    }
    return {key: value for key, value in {**config, "trainer": flags}.items() if value is not None}
