"""The two finders, as users call them."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from stepwell.interop.adoption import Adoption
from stepwell.tuning import attributes, batch_size
from stepwell.tuning.lr_finder import LRFinder, RangeTest
from stepwell.tuning.trial import Trial
from stepwell_runtime.api import (
    STAGES,
    DataModule,
    MisconfigurationException,
    Module,
    TrainerFn,
    accumulation_at,
    length_of,
    whole_number,
)

if TYPE_CHECKING:
    from stepwell.trainer import Trainer

log = logging.getLogger("stepwell")

_Finder = TypeVar("_Finder", bound=Callable[..., Any])


def _with_adoption(finder: _Finder) -> _Finder:
    """Lets a finder take the other libraries' modules that the trainer takes."""

    @wraps(finder)
    def find(self: Tuner, *args: Any, **kwargs: Any) -> Any:
        adoption = self._trainer.find_plugin(Adoption)
        with nullcontext() if adoption is None else adoption.visit(*args, *kwargs.values()):
            return finder(self, *args, **kwargs)

    return cast(_Finder, find)


class Tuner:
    """Runs trials with the devices and the precision of `trainer`, which it leaves untouched."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @_with_adoption
    def lr_find(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        *,
        min_lr: float = 1e-8,
        max_lr: float = 1.0,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> LRFinder | None:
        """Trains `num_training` steps at rising rates, or until the loss is `early_stop_threshold` times its best.

        With `update_attr`, sets the module's `attr_name`, `lr` or `learning_rate` to the suggestion.
        """
        test = RangeTest(min_lr, max_lr, num_training, mode, early_stop_threshold)
        if self._skips(model):
            return None
        names = [attr_name] if attr_name else ["lr", "learning_rate"]
        name = attributes.find(names, [model], "attr_name") if update_attr else None
        trainer = self._trainer
        # Any epoch has a step, unless loss scaling is still settling.
        trial = Trial(
            trainer, max_epochs=2 * num_training, limit_train_batches=trainer.limit_train_batches, limit_val_batches=0
        )
        trial.add_plugin(test)
        trial.attempt("fit", model, {"train_dataloaders": train_dataloaders, "datamodule": datamodule})
        if name is not None:
            if (rate := test.finder.suggestion()) is None:
                warnings.warn(
                    f"The range test has no suggestion after {len(test.finder.results['lr'])} steps, so {name} stays "
                    "as it is. The loss must fall after the tenth step: give a lower min_lr or a larger num_training.",
                    stacklevel=1,
                )
            else:
                attributes.assign(name, [model], rate)
                log.info("The range test set %s to %.3g.", name, rate)
        return test.finder

    @_with_adoption
    def scale_batch_size(
        self,
        model: Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: DataModule | None = None,
        *,
        method: str = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        max_val: int | None = None,
    ) -> int | None:
        """Sets and returns the largest batch size with which `method` fits in memory, up to the data's size.

        "power" doubles `init_val` until memory runs out; "binsearch" then closes in on the limit.
        """
        if mode not in ("power", "binsearch"):
            raise MisconfigurationException(f"mode={mode!r} is not allowed. Give 'power' or 'binsearch'.")
        if method not in list(TrainerFn):
            raise MisconfigurationException(f"method={method!r} is unknown. Give one of {', '.join(TrainerFn)}.")
        counts = {"steps_per_trial": steps_per_trial, "init_val": init_val, "max_trials": max_trials}
        steps_per_trial, init_val, max_trials = (whole_number(name, value, 1) for name, value in counts.items())
        max_val = None if max_val is None else whole_number("max_val", max_val, 1)
        if isinstance(train_dataloaders, DataModule):
            train_dataloaders, datamodule = None, train_dataloaders
        if train_dataloaders is not None or val_dataloaders is not None:
            raise MisconfigurationException(
                "A loader that is passed in has its batch size already. Build the loaders from "
                f"self.{batch_arg_name}, in the module or in a data module."
            )
        if self._skips(model):
            return None
        owners = [model] if datamodule is None else [model, datamodule]
        name = attributes.find([batch_arg_name], owners, "batch_arg_name")
        attempt = partial(self._try_size, TrainerFn(method), owners, name, steps_per_trial)
        size = batch_size.search(attempt, init_val, max_trials, mode == "binsearch", max_val)
        attributes.assign(name, owners, size)
        log.info("The batch-size finder set %s to %d.", name, size)
        return size

    def _try_size(self, fn: TrainerFn, owners: list[Any], name: str, steps: int, size: int) -> int | None:
        trainer = self._trainer
        trial = Trial(
            trainer,
            max_epochs=1,
            limit_train_batches=steps * accumulation_at(trainer.accumulate_grad_batches, 0),
            limit_val_batches=steps if trainer.limit_val_batches else 0,
            limit_test_batches=steps,
            limit_predict_batches=steps,
        )
        data = {"datamodule": owners[1]} if len(owners) > 1 else {}
        trial.attempt(fn.value, owners[0], data, partial(attributes.assign, name, owners, size))
        loaders = [loader for feed in trial.data.feeds[STAGES[fn]] for loader in feed.loaders]
        lengths = [length_of(getattr(loader, "dataset", None)) for loader in loaders]
        return None if None in lengths else max(filter(None, lengths), default=None)

    def _skips(self, model: Any) -> bool:
        if not isinstance(model, Module):
            raise MisconfigurationException(f"A finder was given a {type(model).__name__}. Give a stepwell.Module.")
        if (ranks := self._trainer.world_size) > 1:
            raise MisconfigurationException(
                f"The finders run in one process, and this trainer has {ranks}. Tune with a Trainer(devices=1) in a "
                "script of its own, and give the result to the module."
            )
        if self._trainer.fast_dev_run:
            warnings.warn("fast_dev_run is on, so nothing is tuned.", stacklevel=1)
        return bool(self._trainer.fast_dev_run)


def tune(
    trainer: Trainer,
    module: Module,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: DataModule | None = None,
    scale_batch_size_kwargs: dict[str, Any] | None = None,
    lr_find_kwargs: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Runs the finders that the trainer's flags ask for: the batch size first, since the best rate depends on it."""
    tuner = Tuner(trainer)
    data = (train_dataloaders, val_dataloaders, datamodule)
    sizing, rating = trainer.auto_scale_batch_size, trainer.auto_lr_find
    if not (sizing or rating):
        warnings.warn("tune has nothing to do. Give the trainer auto_lr_find or auto_scale_batch_size.", stacklevel=1)
    results: dict[str, Any] = {}
    if sizing:
        options: dict[str, Any] = {"mode": sizing} if isinstance(sizing, str) else {}
        options.update(scale_batch_size_kwargs or {})
        results["scale_batch_size"] = tuner.scale_batch_size(module, *data, **options)
    if rating:
        options = {"attr_name": rating} if isinstance(rating, str) else {}
        options.update(lr_find_kwargs or {})
        results["lr_find"] = tuner.lr_find(module, *data, **options)
    return results
