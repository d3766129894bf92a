"""What tells one fit of a script from another, by name, so that the user can be told what differs.

Values that are new in every start, such as a time-stamped folder or a drawn seed, are left out.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import inspect
import numbers
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from stepwell.checkpoints import objects, training_data
from stepwell.checkpoints.experiment import shapes_of
from stepwell.checkpoints.format.pickled import is_function
from stepwell.launcher import sources
from stepwell_runtime.api import RunOptions, Runtime, flatten

LIMITS = ("max_epochs", "max_steps", "min_epochs", "min_steps")
_FLAGS = (
    *LIMITS,
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "precision",
    "global_step",
)
#: A date, a time of day, a random id, a log version or a temporary name.
_STAMP = re.compile(r"\d{6}|\d\d[-_:./h]\d\d[-_:./m]\d\d|(?=[a-f]*\d)[0-9a-f]{8}|version_\d|tmp\w{8}")
_CLOCK = re.compile(r"time|start|began|elapsed|duration|second|clock|\btic\b|\bt0\b")
#: The names of what serves a run, and doesn't decide what it computes.
_INCIDENTAL = re.compile(
    r"(out|output|log|logs|save|work|root|run|ckpt|checkpoint|results?)_?(dir|path|folder|name|id)$"
)
_PASSING = {"training", "pid", "device", *objects.LOADER_SETTINGS}
#: A larger seed was most likely drawn, or taken from the clock.
_LARGEST_CHOSEN_SEED = 1 << 20
_UNIX_TIMES = 1.5e9, 4e9
_MOST_ITEMS, _MOST_LEVELS, _MOST_CONFIG_LEVELS = 64, 4, 8


def settings_of(runtime: Runtime, options: RunOptions) -> dict[str, str]:
    """Call it after `setup`, and before anything is loaded."""
    module, data = runtime.module, _data_of(runtime, options)
    layers = [(name, type(each).__name__, sorted(_values_in(_public(each)))) for name, each in module.named_modules()]
    found = {
        "the module's class": objects.class_of(module).__qualname__,
        "the module's shapes": shapes_of(module.state_dict()),
        **{f"the module's {name}": text for name, text in _values_in(_public(module))},
        "the module's layers": objects.short_hash(repr(layers[1:])),
        **{f"the trainer's {name}": repr(getattr(runtime, name, None)) for name in _FLAGS},
        "the data": str(training_data.samples_of(data)),
        "the data's options": objects.short_hash(repr([sorted(_values_in(_arguments(each))) for each in _sets(data)])),
        **{f"the data module's {name}": text for name, text in _values_in(_arguments(runtime.datamodule))},
    }
    for owner in (runtime.datamodule, module):
        hparams = _values_in(getattr(owner, "hparams", None), with_objects=True, levels=_MOST_CONFIG_LEVELS)
        found.update({f"the hyperparameter {name}": text for name, text in hparams})
    if torch.initial_seed() < _LARGEST_CHOSEN_SEED:
        found["the seed"] = str(torch.initial_seed())
    if runtime.ranks.world_size == 1 and os.environ.get("RANK", "0") != "0":  # Each process trains by itself.
        found["the rank"] = os.environ["RANK"]
    return {name: text if len(text) < 100 else objects.short_hash(text) for name, text in found.items()}


def loaders_of(runtime: Runtime) -> str | None:
    """A digest of the training data, once the loaders have been asked for."""
    return training_data.samples_of([each for feed in runtime.data.feeds.get("train", []) for each in feed.loaders])


def files_of(runtime: Runtime, options: RunOptions) -> dict[str, str]:
    """Digests of the files that the data names. Of a long list, a few."""
    names = []
    for owner in (runtime.datamodule, *_sets(_data_of(runtime, options))):
        for value in objects.attributes_of(owner).values():
            few = value[:: len(value) // 8 + 1] if isinstance(value, list | tuple) else [value]
            names += [os.fsdecode(each) for each in few if isinstance(each, str | os.PathLike)]
    return sources.digests_of(each for each in names if "\0" not in each)


def _data_of(runtime: Runtime, options: RunOptions) -> list[Any]:
    own = (each for each in vars(runtime.module).values() if isinstance(each, Dataset | DataLoader))
    held = (each for name, each in objects.attributes_of(runtime.datamodule).items() if "hparams" not in name)
    return [*(each for given in _given(runtime, options) for each in flatten(given)), *own, *held]


def _given(runtime: Any, options: RunOptions) -> list[Any]:
    if not hasattr(runtime, "trainer"):
        return list(options.loaders.values())
    loop = runtime.trainer.fit_loop  # Lightning's trainer has taken the loaders from the call.
    sources = loop._data_source, loop.epoch_loop.val_loop._data_source
    return [each.instance for each in sources if each.instance is not None and not each.is_module()]


def _sets(values: list[Any], levels: int = _MOST_LEVELS) -> Iterator[Any]:
    """The loaders and datasets among `values`, and those inside them."""
    for each in values if levels else ():
        if isinstance(each, Dataset | DataLoader):
            yield each
            yield from _sets([getattr(each, "__dict__", {}).get("dataset")], levels - 1)


def _public(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if not name.startswith("_")}


def _arguments(owner: Any) -> dict[str, Any]:
    """The attributes that are named after an argument of `__init__`. Others may count what an earlier fit has read."""
    inits = (vars(base).get("__init__") for base in type(owner).__mro__)
    names = {name for each in inits if inspect.isfunction(each) for name in inspect.signature(each).parameters}
    return {name: value for name, value in objects.attributes_of(owner).items() if name.lstrip("_") in names}


def _values_in(holder: Any, with_objects: bool = False, levels: int = _MOST_LEVELS) -> Iterator[tuple[str, str]]:
    """Each setting in a config, by its dotted name."""
    for name, value in _items_of(holder) or ():
        if name in _PASSING or _INCIDENTAL.search(name) or _is_new_each_time(name, value):
            continue
        if isinstance(value, numbers.Number | str | os.PathLike | enum.Enum | None):
            yield name, str(value)
        elif _items_of(value) is not None and levels:
            yield from ((f"{name}.{inner}", text) for inner, text in _values_in(value, with_objects, levels - 1))
        elif with_objects or (is_function(value) and not inspect.ismethod(value)):
            yield name, objects.digest_of(value, None)


def _items_of(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = objects.attributes_of(value)
    if isinstance(value, Mapping | Sequence) and type(value).__module__.startswith("omegaconf."):
        keys = value if isinstance(value, Mapping) else range(len(value))
        return [(str(key), _resolved(value, key)) for key in keys]
    try:
        if isinstance(value, Mapping) and len(value) <= 16 * _MOST_ITEMS:
            return [(str(key), each) for key, each in value.items() if isinstance(key, str | int)]
    except Exception:  # A config may compute its values when they are read.
        return None
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        return [(str(index), each) for index, each in enumerate(value)]
    return None


def _resolved(config: Any, key: Any) -> Any:
    try:
        return config[key]
    except Exception:  # The value is missing, or refers to one that is.
        return None


def _is_new_each_time(name: str, value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return bool(_STAMP.search(str(value)))
    if not isinstance(value, int | float):
        return False
    is_drawn = ("seed" in name or "random_state" in name) and value >= _LARGEST_CHOSEN_SEED
    is_timed = isinstance(value, float) and bool(_CLOCK.search(name)) and value != round(value, 6)
    return is_drawn or is_timed or (_UNIX_TIMES[0] < value < _UNIX_TIMES[1] and value % 1e6 != 0)
