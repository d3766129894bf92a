"""A digest of any object's settings, which is the same in every process that builds the object the same way.

Addresses, weights, devices and running state stay out of it: with those, a run would never find its own checkpoints.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import hashlib
import inspect
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

#: These say how fast data arrives. People lower them after a crash, and mean to go on with the same experiment.
LOADER_SETTINGS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")

_SCALARS = (type(None), bool, int, float, complex, bytes, range, slice, torch.dtype)
#: Modules whose objects are values, and print as such.
_PRINTED = ("decimal", "fractions", "datetime", "re", "operator")
#: Packages whose objects serve a run, as loggers, locks and trials do, and don't decide what it computes.
_TOOLS = {*sys.stdlib_module_names, "stepwell", "stepwell_runtime", "lightning", "pytorch_lightning", "optuna", "wandb"}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MOST_LEVELS = 30


def digest_of(value: Any, owner: Any) -> str:
    """`owner` is who has `value` as a hyperparameter. A method or a closure may lead back to it."""
    return _Walk(owner).digest(value, 0)


def short_hash(data: str | bytes) -> str:
    return hashlib.sha256(data.encode(errors="backslashreplace") if isinstance(data, str) else data).hexdigest()[:16]


def bytes_of(tensor: Tensor) -> bytes:
    dense = tensor.detach().cpu().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes) if dense.numel() else b""


def is_dense(value: Any) -> bool:
    """Whether `value` is an ordinary tensor with values, and no parameter."""
    return type(value) is Tensor and value.layout is torch.strided and not (value.is_meta or value.is_nested)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def class_of(value: Any) -> type:
    """fully_shard gives a module a class of its own making."""
    bases = type(value).__mro__
    return next(each for each in bases if all(base.__name__ != "FSDPModule" for base in each.__mro__))


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots. No property is run."""
    found = {name: each for name, each in getattr(value, "__dict__", {}).items() if isinstance(name, str)}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


class _Walk:
    def __init__(self, owner: Any) -> None:
        #: By id. Each entry holds its object, so that the id isn't given to another.
        self._seen: dict[int, tuple[Any, str]] = {id(owner): (owner, "owner")}

    def digest(self, value: Any, level: int) -> str:
        if isinstance(value, Enum):
            return f"{type(value).__qualname__}.{value.name}"
        if is_array(value) and not value.ndim:
            value = value.item()
        if isinstance(value, str | os.PathLike):
            return repr(_ADDRESS.sub("", str(os.fspath(value))))
        if isinstance(value, _SCALARS):
            return repr(value)
        if level > _MOST_LEVELS:
            return "..."
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "..."
            try:
                described = self._describe(value, level + 1)
            except Exception:  # A container of the user's may refuse to be gone through, and training doesn't need it.
                described = _name_of(type(value))
            self._seen[id(value)] = value, short_hash(repr(described))
        return self._seen[id(value)][1]

    def _describe(self, value: Any, level: int) -> Any:
        def each_of(values: Iterable[Any]) -> list[str]:
            return [self.digest(each, level) for each in values]

        if isinstance(value, Tensor):
            return (value.shape, value.dtype, short_hash(bytes_of(value))) if is_dense(value) else "weights"
        if is_array(value):
            return value.shape, each_of(value.flat) if value.dtype.hasobject else short_hash(value.tobytes())
        if type(value).__module__.startswith("omegaconf."):
            library = sys.modules["omegaconf"]
            for resolve in (True, False):
                with suppress(library.errors.OmegaConfBaseException):
                    return each_of([library.OmegaConf.to_container(value, resolve=resolve)])
        if isinstance(value, Mapping) and not dataclasses.is_dataclass(value):
            kept = (pair for pair in value.items() if not (isinstance(pair[0], str) and pair[0] in LOADER_SETTINGS))
            return sorted(map(each_of, kept))
        if isinstance(value, Set):
            return sorted(each_of(value))
        if isinstance(value, Sequence) and not isinstance(value, Dataset):
            return each_of(value)
        return each_of(_parts_of(value))


def _parts_of(value: Any) -> list[Any]:
    """The name of what `value` is, and what sets it apart from others of that name."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        return [_name_of(value), value.__defaults__, value.__kwdefaults__, *_surroundings_of(value)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return [_name_of(value), _class_settings_of(value)]
    if inspect.isroutine(value):
        return [_name_of(value)]
    if isinstance(value, nn.Module):
        return _layer_parts_of(dict(value._modules.items()).get("_orig_mod", value))
    if isinstance(value, torch.optim.Optimizer):
        return [_name_of(type(value)), value.defaults]
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return [vars(value)]
    if type(value).__module__ in _PRINTED or type(value).__name__ == "ufunc":
        return [repr(value)]
    # A checkpoint has a digest of the data itself, which may change without making the run another.
    if isinstance(value, Dataset | DataLoader | torch.device) or _is_a_tool(type(value)):
        return [_name_of(type(value))]
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value) if each.init and each.compare)
        derived = {each.name for each in dataclasses.fields(value) if not (each.init and each.compare)}
        later = {name: each for name, each in _settings_of(value).items() if name not in derived}
        return [_name_of(type(value)), {**later, **{name: getattr(value, name, None) for name in fields}}]
    return [type(value), _settings_of(value)]


def _name_of(named: Any) -> str:
    # A spawned process has the script under another name.
    module = str(getattr(named, "__module__", "")).replace("__mp_main__", "__main__")
    return f"{module}.{getattr(named, '__qualname__', type(named).__qualname__)}"


def _is_a_tool(kind: type) -> bool:
    is_script = kind.__module__ in ("__main__", "__mp_main__")
    package = kind.__module__.partition(".")[0]
    # make_dataclass puts its classes into `types`, and Python's own `test` is a usual name for a user's file.
    return package in _TOOLS and not (is_script or package == "test" or dataclasses.is_dataclass(kind))


def _surroundings_of(function: types.FunctionType) -> list[Any]:
    """A function is known by its name, so that mending it doesn't end the experiment. A lambda has only its code."""
    code = function.__code__
    reached = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            reached.append(cell.cell_contents)
    if function.__name__ == "<lambda>":
        reached += [code, *map(function.__globals__.get, code.co_names)]
    return [_used_by(code, each) for each in reached]


def _used_by(code: types.CodeType, value: Any) -> Any:
    """Of a script's options only those that `code` names: `args.lr` doesn't make `args.max_epochs` count."""
    is_config = isinstance(value, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(type(value))
    options = attributes_of(value) if is_config else value if isinstance(value, Mapping) else {}
    names = [each for each in (*code.co_names, *code.co_consts) if isinstance(each, str) and each in options]
    with suppress(Exception):  # OmegaConf raises for a value that is missing.
        return {name: options[name] for name in names} or value
    return value


def _class_settings_of(kind: type) -> dict[str, Any]:
    """The attributes of a class that is only a list of settings, as in `class Config: lr = 0.1`."""
    if _is_a_tool(kind) or any("__init__" in vars(base) for base in kind.__mro__[:-1]):
        return {}
    found = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return {name: each for name, each in found.items() if not (name.startswith("_") or hasattr(each, "__get__"))}


def _settings_of(value: Any) -> dict[str, Any]:
    """The attributes named after an argument of `__init__`, and other public ones unless they look learned or drawn."""
    arguments = {
        name
        for base in type(value).__mro__
        if isinstance(init := vars(base).get("__init__"), types.FunctionType)
        for name in inspect.signature(init).parameters
    }

    def counts(name: str, each: Any) -> bool:
        is_state = name.startswith("_") or name.endswith("_") or isinstance(each, Tensor)
        return name.lstrip("_") in arguments or not (is_state or (is_array(each) and each.ndim))

    return {name: each for name, each in attributes_of(value).items() if counts(name, each)}


def _layer_parts_of(layer: Any) -> list[Any]:
    settings = {
        name: each
        for name, each in _settings_of(layer).items()
        if name not in ("training", "_modules", "_parameters", "_buffers") and not isinstance(each, Tensor)
    }
    shapes = {
        name: tuple(each.shape)
        for name, each in layer._parameters.items()
        if each is not None and not nn.parameter.is_lazy(each)
    }
    # The buffers of torch's losses are the classes' weights, which are given and never drawn.
    given = layer._buffers if isinstance(layer, nn.modules.loss._Loss) else {}
    return [_name_of(class_of(layer)), settings, shapes, given, list(layer._modules.items())]
