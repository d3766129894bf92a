"""What tells one experiment's checkpoints from another's, and one fit of an experiment from another."""

from __future__ import annotations

import dataclasses
import logging
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from stepwell.checkpoints import lease, objects, training_data
from stepwell.checkpoints.contents import shape_of
from stepwell.checkpoints.format import files
from stepwell.checkpoints.format.codec import Encoder, storable
from stepwell.checkpoints.names import uncompiled
from stepwell.checkpoints.objects import LOADER_SETTINGS
from stepwell_runtime.api import Runtime, flatten, limits

log = logging.getLogger("stepwell")

Header = dict[str, Any]

_WAY_OUT = (
    "if this is another fit, such as another fold, give it a default_root_dir of its own, or a hyperparameter that "
    "sets it apart"
)
#: torch draws a seed of 64 bits for a process that was given none.
_LARGEST_CHOSEN_SEED = 2**32
#: The limits of the runs that this process has finished, by id. A run that keeps only its best has no file to say so.
_FINISHED: dict[str, tuple[Any, Any]] = {}


class Experiment:
    """The experiment that a run belongs to. `given` is the training data that was passed to `fit`, if any."""

    def __init__(self, runtime: Runtime, traits: Mapping[str, str], given: Any = None) -> None:
        self._runtime = runtime
        self._digests = {**_digests_of(runtime), **traits}
        self._objects = {
            prefix + name: digest
            for prefix, owner in (("", runtime.module), ("datamodule.", runtime.datamodule))
            for name, digest in _objects_of(owner).items()
        }
        self._seed = seed if (seed := torch.initial_seed()) < _LARGEST_CHOSEN_SEED else None
        self._lora_scaling = _lora_scaling_of(runtime.module)
        self._array_task = os.environ.get("SLURM_ARRAY_TASK_ID")
        self._samples = None if given is None else training_data.samples_of(flatten(given))
        self._options: str | None = None

    def note_data(self) -> None:
        """For when `fit` has its loaders. Until then, only those that it was given are known."""
        samples, self._options = self._present_data()
        self._samples = self._samples or samples

    def header(self) -> Header:
        """The entries of a checkpoint's header. Data may change in training, and a resume may have either state."""
        samples, options = self._present_data()
        return {
            "experiment": self._digests,
            "objects": self._objects,
            "data": {"samples": [self._samples, samples], "options": [self._options, options]},
            "seed": self._seed,
            "array_task": self._array_task,
            **({"lora_scaling": self._lora_scaling} if self._lora_scaling else {}),
        }

    def continue_from(self, header: Header) -> None:
        self._digests = header["experiment"]  # With the shapes that it began with.

    def differences(self, header: Header) -> list[str]:
        """In what the checkpoint with this header is another experiment's. Empty if it is this one's."""
        theirs = header.get("experiment") or {}
        own = self._digests
        # Lazy layers get their shapes in training, and this module may be one that has them already.
        if own not in (theirs, {**theirs, "shapes": header.get("shapes")}):
            return [key for key in {**own, **theirs} if theirs.get(key) != own.get(key)]
        # Neither is enough alone: a seed may come from the clock, and tasks may take turns at one long run.
        pairs = (self._array_task, header.get("array_task")), (self._seed, header.get("seed"))
        if all(None not in pair and pair[0] != pair[1] for pair in pairs):
            return ["array task", "seed"]
        if header.get("lora_scaling", self._lora_scaling) != self._lora_scaling:
            return ["LoRA scaling (lora_alpha)"]
        theirs, own = header.get("objects", self._objects), self._objects  # Older files have none.
        return [f"hyperparameter {name}" for name in {**own, **theirs} if theirs.get(name) != own.get(name)]

    def has_same_data(self, header: Header) -> bool | None:
        """`None` if there is no telling."""
        theirs = header.get("data", {}).get("samples", [])
        return self._samples in theirs if self._samples and any(theirs) else None

    def leaves_nothing_to_train(self, checkpoint: dict[str, Any]) -> bool:
        """Whether the run of `checkpoint` has gone as far as this one may, which could begin from nothing instead."""
        runtime = self._runtime
        run = (checkpoint[files.HEADER].get(lease.KEY) or {}).get("run", "")
        return runtime.global_step == 0 and (
            _FINISHED.get(run) == (runtime.max_epochs, runtime.max_steps) or is_finished(runtime, checkpoint)
        )

    def note_end(self, run: str) -> None:
        """For when `fit` returns. A stop for another reason, such as the time, leaves the run to be continued."""
        runtime = self._runtime
        callbacks = map(objects.attributes_of, getattr(runtime, "callbacks", ()))
        if _is_over(runtime, runtime.global_step, runtime.machine("train_epoch").current.completed, callbacks):
            _FINISHED[run] = runtime.max_epochs, runtime.max_steps

    def check_data(self, header: Header) -> None:
        if self.has_same_data(header) is False:
            self._runtime.bus.send("inexact", reason=f"it was trained on other data ({_WAY_OUT})")

    def report_finished(self, path: str, header: Header) -> None:
        """Says that `fit` has only returned the run at `path`, and warns if that may not be the one that was meant."""
        finished = f"{path} is of a finished run, so nothing was trained"
        doubt = None
        if "objects" not in header and self._objects:
            doubt = f"doesn't record the hyperparameters {list(self._objects)}, which may have been others"
        elif self.has_same_data(header) is not False and "data" in header:
            doubt = None if self._options in header["data"]["options"] else "set up its data with other options"
        if doubt:
            warnings.warn(f"{finished}. That run {doubt}: {_WAY_OUT}.", stacklevel=1)
        elif None not in (self._seed, header.get("seed")) and self._seed != header["seed"]:
            log.warning("%s. That run had the seed %d, not %d: %s.", finished, header["seed"], self._seed, _WAY_OUT)
        elif self._is_at_limit():
            log.info("%s. To train on, raise max_epochs or max_steps.", finished)
        else:
            log.info("%s. To train on, change what stopped it, such as max_tokens or early stopping.", finished)

    def _is_at_limit(self) -> bool:
        runtime = self._runtime
        return _is_over(runtime, runtime.global_step, runtime.machine("train_epoch").current.completed, ())

    def _present_data(self) -> tuple[str | None, str]:
        runtime = self._runtime
        loaders = [loader for feed in runtime.data.feeds.get("train", []) for loader in feed.loaders]
        return training_data.samples_of(loaders), training_data.options_of([*loaders, runtime.datamodule])


def is_finished(runtime: Runtime, checkpoint: dict[str, Any]) -> bool:
    """Whether a resume from `checkpoint` has nothing left to train, within the limits of `runtime`."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_progress", {})
    epochs = progress.get("current", {}).get("completed", 0)
    return _is_over(runtime, checkpoint.get("global_step", 0), epochs, (checkpoint.get("callbacks") or {}).values())


def _is_over(runtime: Runtime, steps: int, epochs: int, callbacks: Iterable[Any]) -> bool:
    """Whether a run is at the limits, or was stopped in its latest epoch by our `EarlyStopping` or Lightning's."""
    if limits.reached(steps, runtime.max_steps) or limits.reached(epochs, runtime.max_epochs):
        return True
    stops = [each.get("stopped_epoch") for each in callbacks if isinstance(each, Mapping)]
    may_stop = steps >= (runtime.min_steps or 0) and epochs >= (runtime.min_epochs or 0)
    return may_stop and any(isinstance(at, int) and at and at + 1 >= epochs for at in stops)


def _hyperparameters_of(owner: Any) -> dict[str, Any]:
    chosen = dict(getattr(owner, "hparams", None) or {})
    return {name: value for name, value in chosen.items() if name not in LOADER_SETTINGS}


def _digests_of(runtime: Runtime) -> dict[str, str]:
    """The module's class, its shapes and the plain hyperparameters. Stored files are found by these very digests."""
    module = runtime.module
    plain = [
        {name: value for name, value in _hyperparameters_of(owner).items() if storable(value)}
        for owner in (module, runtime.datamodule)
    ]
    return {
        "class": objects.class_of(module).__qualname__,
        "shapes": shapes_of(module.state_dict()),
        "hyperparameters": _digest(Encoder().encode(plain)),
    }


def _lora_scaling_of(module: torch.nn.Module) -> str | None:
    """A digest of the factors of peft's LoRA layers, which neither their shapes nor their printed form show."""
    layers = (each for each in module.modules() if type(each).__module__.startswith("peft."))
    factors = [scaling for each in layers if isinstance(scaling := vars(each).get("scaling"), dict)]
    return _digest(factors) if factors else None


def _objects_of(owner: Any) -> dict[str, str]:
    """A digest of each hyperparameter that isn't plain data."""
    found = {str(name): value for name, value in _hyperparameters_of(owner).items() if not storable(value)}
    if not found:
        return {}
    # Training changes layers and other objects that count or cache, so each is known as its first run saw it.
    first_seen = vars(owner).setdefault("_hparams_digests", {})
    for name, value in found.items():
        is_config = dataclasses.is_dataclass(value) or isinstance(value, Mapping | type)
        if is_config or name not in first_seen or first_seen[name][0] is not value:
            first_seen[name] = value, objects.digest_of(value, owner)
    return {name: first_seen[name][1] for name in found}


def shapes_of(weights: Mapping[str, Any]) -> str:
    return _digest([(uncompiled(key), shape_of(value)) for key, value in weights.items()])


def _digest(value: Any) -> str:
    return objects.short_hash(_canonical(value))


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        if value.get("__stepwell__") in ("set", "frozenset"):
            return _canonical(set(map(_canonical, value["value"])))
        return _canonical({f"{key!r}:{_canonical(each)}" for key, each in value.items()})
    if isinstance(value, set):
        return "{" + ",".join(sorted(map(repr, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return repr(value.tolist() if isinstance(value, torch.Tensor) else value)
