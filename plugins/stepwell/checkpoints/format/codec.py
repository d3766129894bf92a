"""Turning a checkpoint into what `torch.load(weights_only=True)` accepts, and back.

A value of another kind becomes `{"__stepwell__": kind, "value": plain data}`. One of no known kind is pickled into
such a dict, and is unpickled only if the user has allowed its classes, or passes `weights_only=False`.
"""

from __future__ import annotations

import argparse
import datetime
import io
import pathlib
import pickle
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from stepwell.checkpoints.format.host_memory import HostMemory, address_of, for_reading, is_copy_on_write
from stepwell.checkpoints.format.pickled import ABSENT, Held, Pickled, is_function, is_scheduler, kind_of

TAG = "__stepwell__"

_PRIMITIVE = frozenset({type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size})
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
#: torch's restricted reader takes integers of up to 255 bytes.
_LARGEST_INT = 1 << 2000
#: The parts whose owners have a `state_dict`, in which a resume finds the live function for a saved one.
_STATES = tuple(
    f"checkpoint[{key!r}]" for key in ("optimizer_states", "lr_schedulers", "callbacks", "plugins", "datamodule")
)
#: A resume has these from the script, and `load_from_checkpoint` asks for the missing ones by name.
_HYPERPARAMETERS = tuple(f"checkpoint['{owner}hyper_parameters_objects']" for owner in ("", "datamodule_"))


class _Unknown(Exception):
    pass


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def _as_bytes(tensor: torch.Tensor) -> bytes:
    data = bytearray(tensor.numel())
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)


def _describe(value: Any) -> tuple[str, Any]:
    """The kind of a value that torch doesn't take, and its contents."""
    kind = type(value)
    if isinstance(value, pathlib.PurePath):
        return "path", str(value)
    if kind in (argparse.Namespace, types.SimpleNamespace):
        return kind.__name__, vars(value)
    if kind in (bytes, bytearray):
        return kind.__name__, _as_tensor(value)
    if kind is frozenset:
        return "frozenset", list(value)
    if kind is deque:
        return "deque", (list(value), value.maxlen)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", (value.default_factory.__name__, dict(value))
    if kind is range:
        return "range", (value.start, value.stop, value.step)
    if kind is datetime.timedelta:
        return "timedelta", (value.days, value.seconds, value.microseconds)
    if kind in (datetime.datetime, datetime.date):
        return kind.__name__, value.isoformat()
    if kind is torch.Generator:
        return "generator", (str(value.device), value.get_state())
    numpy, omegaconf = sys.modules.get("numpy"), sys.modules.get("omegaconf")
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind not in "OV":
        name = "ndarray" if kind is numpy.ndarray else "numpy_scalar"
        return name, (value.dtype.str, tuple(value.shape), _as_tensor(value.tobytes()))
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        try:
            return "omegaconf", omegaconf.OmegaConf.to_container(value, resolve=True, enum_to_str=True)
        except omegaconf.errors.OmegaConfBaseException:
            return "omegaconf", omegaconf.OmegaConf.to_container(value, enum_to_str=True)
    raise _Unknown


def _array(contents: Any) -> Any:
    import numpy

    dtype, shape, data = contents
    if not data.numel():
        return numpy.zeros(shape, dtype)
    return numpy.frombuffer(_as_bytes(data), dtype=dtype).reshape(shape).copy()


def _omegaconf(contents: Any) -> Any:
    try:
        from omegaconf import OmegaConf
    except ImportError:
        return contents
    return OmegaConf.create(contents)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "path": pathlib.Path,
    "Namespace": lambda contents: argparse.Namespace(**contents),
    "SimpleNamespace": lambda contents: types.SimpleNamespace(**contents),
    "bytes": _as_bytes,
    "bytearray": lambda contents: bytearray(_as_bytes(contents)),
    "int": lambda contents: int(contents, 16),
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "deque": lambda contents: deque(*contents),
    "defaultdict": lambda contents: defaultdict(_FACTORIES[contents[0]], contents[1]),
    "range": lambda contents: range(*contents),
    "timedelta": lambda contents: datetime.timedelta(*contents),
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "generator": lambda contents: torch.Generator(contents[0]).set_state(contents[1].cpu()),
    "ndarray": _array,
    "numpy_scalar": lambda contents: _array(contents)[()],
    "omegaconf": _omegaconf,
}


def _is_simple_key(key: Any) -> bool:
    return type(key) in _PRIMITIVE or (type(key) is tuple and all(map(_is_simple_key, key)))


class Encoder:
    """Encodes one checkpoint. With `copy`, the result shares no tensor with the original, and is on the CPU.

    `objects` gives the run's objects by name, so that a state that holds one can be tied to it again.
    """

    def __init__(
        self,
        copy: bool = False,
        strict: bool = False,
        objects: Callable[[], dict[str, Any]] = dict,
        memory: HostMemory | None = None,
    ) -> None:
        self._memory = memory or HostMemory()
        self._copy = copy
        self._strict = strict
        self._objects = objects
        self._names: dict[int, str] | None = None
        self._pickles: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._copies: dict[Any, torch.Tensor] = {}
        self._inside: set[int] = set()
        #: Where the values are that had to be pickled, and those that couldn't even be that.
        self.pickled: list[str] = []
        self.left_out: list[str] = []

    def encode(self, value: Any, where: str = "checkpoint") -> Any:
        kind = type(value)
        if kind is int and abs(value) >= _LARGEST_INT:
            return {TAG: "int", "value": hex(value)}
        if kind in _PRIMITIVE or (kind is bytes and value):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if kind is Pickled and value.stored is not None:
            return value.stored
        if kind is Held:
            return {**self._pickle(value.scheduler, where), "state": self.encode(value.state, where)}
        if id(value) in self._inside:
            return self._pickle(value, where)
        self._inside.add(id(value))
        try:
            return self._container(value, where)
        finally:
            self._inside.discard(id(value))

    def _container(self, value: Any, where: str) -> Any:
        kind = type(value)
        if kind is dict:
            return self._dict(value, where)
        if kind in (list, tuple):
            if _PRIMITIVE.issuperset(map(type, value)) and len(value) > 64:
                return kind(value)
            return kind(self.encode(each, f"{where}[{index}]") for index, each in enumerate(value))
        if kind is set:
            return set(value) if all(map(_is_simple_key, value)) else self._tagged("set", list(value), where)
        try:
            return self._tagged(*_describe(value), where)
        except _Unknown:
            pass
        if isinstance(value, dict):
            return self._dict(value, where)
        if isinstance(value, str) and not hasattr(value, "_value_"):  # such as torch.__version__, but no Enum
            return str(value)
        return self._pickle(value, where)

    def _dict(self, value: dict[Any, Any], where: str) -> Any:
        if TAG in value or not (_PRIMITIVE.issuperset(map(type, value)) or all(map(_is_simple_key, value))):
            return self._tagged("dict", list(value.items()), where)
        encoded: dict[Any, Any] = type(value)() if type(value) in (OrderedDict, Counter) else {}
        for key, each in value.items():
            # Most values are counters and flags, and training waits while they are gone through.
            kind = type(each)
            as_it_is = abs(each) < _LARGEST_INT if kind is int else kind in _PRIMITIVE
            encoded[key] = each if as_it_is else self.encode(each, f"{where}[{key!r}]")
        return _with_metadata(encoded, value)

    def _tagged(self, kind: str, contents: Any, where: str) -> dict[str, Any]:
        return {TAG: kind, "value": self.encode(contents, where)}

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            return torch.empty(0)
        as_it_is = not self._copy and tensor.device.type == "cpu"
        if as_it_is and not is_copy_on_write(tensor):
            return tensor.detach()
        if tensor.layout is not torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return tensor.detach().to("cpu", copy=True)
        # Tied weights stay one tensor, in memory and in the file.
        key = (tensor.device, address := address_of(tensor), tensor.dtype, tensor.shape, tensor.stride())
        if key not in self._copies or not address:
            self._copies[key] = (for_reading if as_it_is else self._memory.copy)(tensor.detach())
            self._copies[id(tensor)] = tensor  # Keeps its address from being used again.
        return self._copies[key]

    def _pickle(self, value: Any, where: str) -> Any:
        if self._strict:
            raise _Unknown
        if id(value) in self._pickles:
            return dict(self._pickles[id(value)][1])
        if self._names is None:
            self._names = {id(each): name for name, each in self._objects().items()}
        entry: dict[str, Any] = {TAG: "pickle", "kind": kind_of(value)}
        self._pickles[id(value)] = value, entry
        try:
            entry["value"] = _as_tensor(data := _saved(value))
        except Exception:
            entry.update(value=_as_tensor(data := _saved(None)), unsaved=True)
        if id(value) in self._names:
            entry["name"] = self._names[id(value)]
        elif is_function(value):
            entry["function"] = True
        elif is_scheduler(value):
            entry["state"] = self.encode(value.state_dict(), where)
        if entry.keys() & {"name", "function", "state"} and where.startswith(_STATES):
            return entry
        if "unsaved" in entry:
            self.left_out.append(f"{where} ({type(value).__name__})")
        elif not _needs_no_code(data):
            self.pickled.append(f"{where} ({type(value).__name__})")
        return entry


def _saved(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _needs_no_code(data: bytes) -> bool:
    try:
        return not torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
    except pickle.UnpicklingError:  # It has an instruction that the restricted reader lacks.
        return False


class Decoder:
    """Decodes one checkpoint, with a `Pickled` for each object.

    Unless it may `unpickle`, only classes that torch allows are loaded. `left_out` lists the other objects, except
    those that a resume does without.
    """

    def __init__(self, unpickle: bool) -> None:
        self._unpickle = unpickle
        self.left_out: list[str] = []

    def decode(self, value: Any, where: str = "checkpoint") -> Any:
        kind = type(value)
        if kind in (list, tuple):
            if _PRIMITIVE.issuperset(map(type, value)):
                return value
            return kind(self.decode(each, f"{where}[{index}]") for index, each in enumerate(value))
        if kind not in (dict, OrderedDict):
            return value
        if TAG not in value:
            pairs = ((key, self.decode(each, f"{where}[{key!r}]")) for key, each in value.items())
            return _with_metadata(kind(pairs), value)
        if value[TAG] != "pickle":
            return _BUILDERS[value[TAG]](self.decode(value["value"], where))
        found = Pickled(where, kind=value.get("kind"), name=value.get("name"), stored=value)
        found.is_function, found.unsaved = "function" in value, "unsaved" in value
        found.state = self.decode(value.get("state"), where)
        if not found.unsaved:
            found.value = self._load(_as_bytes(value["value"]))
            if found.value is ABSENT and not (found.has_counterpart or where.startswith(_HYPERPARAMETERS)):
                self.left_out.append(where)
        return found

    def _load(self, data: bytes) -> Any:
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not self._unpickle)
        except pickle.UnpicklingError:
            if self._unpickle:
                raise
            return ABSENT


def _with_metadata(new: Any, old: Any) -> Any:
    """A module's state dict carries the versions of its layers as an attribute."""
    if type(old) is OrderedDict and hasattr(old, "_metadata"):
        new._metadata = old._metadata
    return new


def is_allowed(value: Any) -> bool:
    """Whether `value` is an object that `torch.serialization.add_safe_globals` has allowed, with all that it holds."""
    listed = (each[0] if isinstance(each, tuple) else each for each in torch.serialization.get_safe_globals())
    if not any(each is type(value) or each is value for each in listed):
        return False
    encoder = Encoder()
    encoder.encode(value)
    return not (encoder.pickled or encoder.left_out)


def storable(value: Any) -> bool:
    """Whether `value` can be saved in a checkpoint and loaded again without running code from the file."""
    try:
        Encoder(strict=True).encode(value)
    except _Unknown:
        return False
    return True
