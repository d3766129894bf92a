"""What the module, the data module, callbacks and loggers have collected in plain attributes during a fit.

Only what has changed since the fit began is saved, so that data, paths and open files stay those of the new process.
It is put back in place where it was changed in place, since the script may hold the same list or object.
"""

from __future__ import annotations

import copy
import io
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from stepwell.checkpoints import live, objects
from stepwell.interop.kinds import lightning_bases
from stepwell_runtime.api import Runtime

#: What torch and the trainers keep on a module. Buffers that are in no checkpoint are looked at apart from these.
_FRAMEWORKS = frozenset(vars(nn.Module())) | {
    *("trainer", "_trainer", "_device", "_dtype", "log", "log_dict", "_hparams_digests", "_hparams_initial"),
    *("_current_fx_name", "_metric_attributes", "_param_requires_grad_state", "_compiler_ctx", "_last_time_checked"),
}
#: Packages whose objects belong to the process, or have their state saved by others.
_PACKAGES = {
    *("stepwell", "stepwell_runtime", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "optuna"),
    *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "tensorboard", "tensorboardX", "fsspec", "tqdm", "rich"),
    *("matplotlib", "logging", "threading", "_thread", "queue", "multiprocessing", "concurrent", "asyncio", "socket"),
    *("subprocess", "tempfile", "io", "_io", "_csv", "weakref"),
}
_TRAINERS = ("stepwell", "lightning", "pytorch_lightning")
_TRAINERS_TOOLS = {"callbacks", "loggers", "model_checkpoint"}
_TORCH_TOOLS = ("torch.utils.", "torch.profiler", "torch.distributed", "torch._")
_SEQUENCES = (list, deque, set, bytearray)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_MOST_LEVELS, _MOST_ITEMS, _MOST_BYTES, _SMALL = 6, 10_000, 1 << 26, 256


class _Outline(NamedTuple):
    """A value as it was: the object itself, something that changes with its contents, and its parts by key."""

    value: Any
    token: Any = None
    parts: dict[Any, _Outline] | None = None


@dataclass
class _Change:
    """`how` is "set", "fill" (the same object with other contents), "remove", or "parts" (a change for each key)."""

    how: str
    value: Any = None


class Attributes:
    """Lives for one fit, from the moment at which the checkpoint has been loaded."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._owners = runtime, _owners_of(runtime)
        self._shared = {id(each) for each in self._shared_objects().values()}
        self._began = {name: self._outline_of(owner) for name, owner in self._owners.items()}
        self._changing = [vars(each) for each in self._owners.values() if not _is_stock(each)]
        self._all = [vars(each) for each in self._owners.values() if not type(each).__module__.startswith("torch.")]

    def _shared_objects(self) -> dict[str, Any]:
        """Those that the new process has too, by name. A copy of one would be cut off from the run."""
        runtime = self._runtime
        tensors = {f"tensor {name}": each for name, each in runtime.module.state_dict(keep_vars=True).items()}
        loggers = {f"logger {index}": each for index, each in enumerate(getattr(runtime, "loggers", ()))}
        return {**live.objects_of(runtime), **self._owners, **loggers, **tensors}

    # Finding what has changed.

    def _outline_of(self, owner: Any) -> _Outline:
        seen: set[int] = set()
        return _Outline(
            owner, None, {key: self._outline(each, _MOST_LEVELS, seen) for key, each in _own(owner).items()}
        )

    def _outline(self, value: Any, levels: int, seen: set[int]) -> _Outline:
        if type(value) in _SCALARS or id(value) in self._shared or id(value) in seen or _is_a_tool(value):
            return _Outline(value)
        holder = _holder_of(value)
        if holder is None or not levels or len(holder) > _MOST_ITEMS:
            return _Outline(value, _token_of(value))
        seen.add(id(value))
        parts = {key: self._outline(each, levels - 1, seen) for key, each in holder.items()}
        return _Outline(value, len(value) if isinstance(value, list) else None, parts)

    def _change(self, was: _Outline | None, now: Any) -> _Change | None:
        if was is None or was.value is not now:
            same = was is not None and type(now) in _SCALARS and type(now) is type(was.value) and now == was.value
            return None if same or (id(now) not in self._shared and _is_a_tool(now)) else _Change("set", now)
        if was.parts is None:
            return None if was.token is None or was.token == _token_of(now) else _Change("fill", now)
        if isinstance(now, list) and len(now) != was.token:
            return _Change("fill", now)
        return self._changed_parts(was.parts, _holder_of(now) or {})

    def _changed_parts(self, were: dict[Any, _Outline], now: dict[Any, Any]) -> _Change | None:
        changes = {key: change for key, each in now.items() if (change := self._change(were.get(key), each))}
        changes.update(dict.fromkeys(were.keys() - now.keys(), _Change("remove")))
        return _Change("parts", changes) if changes else None

    def pack(self) -> tuple[bytearray, list[str]]:
        """The changes, and the names of the attributes that can't be pickled."""
        found = {name: self._changed_parts(was.parts or {}, _own(was.value)) for name, was in self._began.items()}
        changes = {name: change.value for name, change in found.items() if change is not None}
        names = {id(each): name for name, each in self._shared_objects().items()}
        try:
            return _pickled(changes, names), []
        except Exception:
            lost = [(name, key) for name, own in changes.items() for key in own if not _can_pickle(own[key], names)]
        for name, key in lost:
            del changes[name][key]
        return _pickled(changes, names), [f"{name}.{key}" for name, key in lost]

    # Going back to the start of a step or a validation that was cut short, and will be repeated.

    def mark(self, thorough: bool) -> list[tuple[Any, Any]]:
        """Containers, each with its present contents. It's taken on every batch, so of a long list only the length."""
        marks: list[tuple[Any, Any]] = []
        for each in self._all if thorough else self._changing:
            self._mark(each, 3, thorough, marks)
        return marks

    def _mark(self, holder: dict[Any, Any], levels: int, thorough: bool, marks: list[tuple[Any, Any]]) -> None:
        marks.append((holder, dict(holder)))
        for key in holder.keys() - _FRAMEWORKS:
            if type(value := holder[key]) in _SCALARS or id(value) in self._shared:
                continue
            if isinstance(value, _SEQUENCES):
                if thorough or len(value) <= _SMALL:
                    marks.append((value, list(value)))
                elif isinstance(value, list):
                    marks.append((value, len(value)))
            elif type(value) is Tensor:
                small = value.numel() <= (_MOST_ITEMS if thorough else _SMALL)
                if small and not value.requires_grad and not value.is_inference():
                    marks.append((value, (value._version, value.clone())))
            elif thorough and (value.size <= _MOST_ITEMS if objects.is_array(value) else _is_a_generator(value)):
                marks.append((value, copy.deepcopy(value)))
            elif levels and not (isinstance(value, tuple) or _is_a_tool(value)):
                inner = _holder_of(value)
                if inner is not None and len(inner) <= (_MOST_ITEMS if thorough else 16):
                    self._mark(inner, levels - 1, thorough, marks)

    @staticmethod
    @contextmanager
    def as_at(marks: list[tuple[Any, Any]]) -> Iterator[None]:
        undo = [(container, _swap(container, contents)) for container, contents in marks]
        try:
            yield
        finally:
            for container, contents in reversed(undo):
                _swap(container, contents)

    def remember(self) -> Callable[[], None]:
        """What puts the present values back in this process, as often as it is called."""
        marks: list[tuple[Any, Any]] = []
        for owner in filter(_goes_back, self._owners.values()):
            self._mark(vars(owner), 3, True, marks)
            self._mark({name: each for name, each in _own(owner).items() if name not in vars(owner)}, 0, True, marks)

        def put_back() -> None:
            for container, contents in marks:
                if isinstance(container, dict):  # A start hook has been heard again, and may have opened a new file.
                    contents = {**contents, **{key: each for key, each in container.items() if _is_a_tool(each)}}
                _swap(container, contents)

        return put_back

    # Putting it back.

    def unpack(self, packed: bytearray, rename: Callable[[Any], Any]) -> None:
        """`rename` gives the present paths for those in a value."""
        shared = self._shared_objects()
        tensors = torch.load(io.BytesIO(packed), weights_only=False, map_location=self._place)
        unpickler = pickle.Unpickler(io.BytesIO(tensors.pop()))
        unpickler.persistent_load = lambda key: tensors[key] if isinstance(key, int) else shared.get(key)  # type: ignore
        for name, changes in unpickler.load().items():
            owner: Any = self._owners.get(name)
            for key, change in changes.items() if owner is not None else ():
                _apply(owner._buffers if key in getattr(owner, "_buffers", ()) else vars(owner), key, change, rename)

    def _place(self, data: Any, location: str) -> Any:
        return data if location == "cpu" else data.to(device=self._runtime.module.device)


def _owners_of(runtime: Runtime) -> dict[str, Any]:
    found = {f"module.{name}".rstrip("."): each for name, each in runtime.module.named_modules()}
    found["datamodule"] = runtime.datamodule
    for each in (*getattr(runtime, "callbacks", ()), *getattr(runtime, "loggers", ())):
        name, bases = type(each).__name__, {base.__name__ for base in type(each).__mro__}
        while name in found:
            name += "'"
        # Bars and timers go by the present process. Of the rest that isn't the user's, some keep what scripts read.
        if not bases & {"ProgressBar", "Timer"} and (not _is_stock(each) or "Callback" in lightning_bases(type(each))):
            found[name] = each
    own = ((name, each) for name, each in found.items() if hasattr(each, "__dict__"))
    return {name: each for name, each in own if not _is_from(each, {"torchmetrics"})}


def _own(owner: Any) -> dict[str, Any]:
    found = {name: value for name, value in vars(owner).items() if name not in _FRAMEWORKS}
    return {**found, **{name: owner._buffers[name] for name in vars(owner).get("_non_persistent_buffers_set", ())}}


def _is_from(value: Any, packages: Any) -> bool:
    return any(base.__module__.partition(".")[0] in packages for base in type(value).__mro__)


def _is_stock(owner: Any) -> bool:
    return type(owner).__module__.partition(".")[0] in ("torch", *_TRAINERS)


def _goes_back(owner: Any) -> bool:
    """Loggers, and subclasses of callbacks such as `ModelCheckpoint`, follow a rewind in their own way."""
    if _is_stock(owner) or getattr(owner, "keep_on_rewind", False) is True:
        return False
    theirs = (base for base in type(owner).__mro__ if base.__module__.partition(".")[0] in _TRAINERS)
    return not any(base.__name__ != "Callback" and _TRAINERS_TOOLS & {*base.__module__.split(".")} for base in theirs)


def _is_a_tool(value: Any) -> bool:
    if isinstance(value, dict | list | Tensor):
        return False
    if isinstance(value, Dataset | DataLoader | Sampler | types.ModuleType):
        return True
    home = type(value).__module__
    return not isinstance(value, nn.Module) and (home.partition(".")[0] in _PACKAGES or home.startswith(_TORCH_TOOLS))


def _holder_of(value: Any) -> dict[Any, Any] | None:
    """The parts of `value` by key, unless it is compared as a whole."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= _MOST_ITEMS else None
    if isinstance(value, Tensor | type) or (callable(value) and not isinstance(value, nn.Module)):
        return None
    whole = hasattr(type(value), "iloc") or objects.is_array(value) or _generator_state(value) is not None
    return None if whole else getattr(value, "__dict__", None)


def _generator_state(value: Any) -> Any:
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
        return value.get_state()
    if numpy and isinstance(value, numpy.Generator):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) and type(value) is not random.SystemRandom else None


def _is_a_generator(value: Any) -> bool:
    return _generator_state(value) is not None


def _token_of(value: Any) -> Any:
    """`None` for what isn't taken to change."""
    if isinstance(value, Tensor):
        # A change through `.data` doesn't count as a version.
        small = objects.is_dense(plain := value.detach()) and plain.nbytes <= _MOST_BYTES
        return objects.short_hash(objects.bytes_of(plain)) if small else value.is_inference() or value._version
    if objects.is_array(value):
        return objects.short_hash(value.flat[:: value.nbytes // _MOST_BYTES + 1].tobytes())
    if hasattr(type(value), "iloc"):
        return value.shape, repr(value.iloc[:: len(value) // _SMALL + 1].to_numpy().tolist())
    if isinstance(value, (*_SEQUENCES, dict)):
        items = value.values() if isinstance(value, dict) else value
        return len(value), hash(tuple(each if type(each) in _SCALARS else id(each) for each in items))
    state = _generator_state(value)
    return None if state is None else _token_of(state) if isinstance(state, Tensor) else pickle.dumps(state)


def _swap(container: Any, contents: Any) -> Any:
    """Gives `container` what a mark has of it, and returns what undoes that."""
    if isinstance(container, Tensor):
        if container._version == contents[0]:
            return contents
        now = container.clone()
        container.detach().copy_(contents[1])
        return None, now
    if isinstance(container, dict):
        held = dict(container)
        for key in held.keys() - contents.keys() - _FRAMEWORKS:
            del container[key]
        for key in contents:
            if key not in _FRAMEWORKS and (key not in held or held[key] is not contents[key]):
                container[key] = contents[key]
        return held
    if not isinstance(container, _SEQUENCES):
        present = copy.deepcopy(container)
        _fill(container, contents)
        return present
    items = list(container)
    _fill(container, items[:contents] if isinstance(contents, int) else contents)
    return items


def _fill(own: Any, saved: Any) -> bool:
    """Whether `own` could be given the contents of `saved`."""
    if isinstance(own, (*_SEQUENCES, dict)):
        own.clear()
        (own.update if isinstance(own, set | dict) else own.extend)(saved)
    elif isinstance(own, Tensor) and own.shape == saved.shape and not own.is_inference():
        own.detach().copy_(saved)
    elif objects.is_array(own) and own.shape == saved.shape and own.flags.writeable:
        own[...] = saved
    elif (state := _generator_state(saved)) is None:
        return False
    elif hasattr(own, "bit_generator"):
        own.bit_generator.state = state
    else:
        (own.setstate if isinstance(own, random.Random) else own.set_state)(state)
    return True


def _apply(holder: Any, key: Any, change: _Change, rename: Callable[[Any], Any]) -> None:
    is_there = key in holder if isinstance(holder, dict) else key < len(holder)
    own = holder[key] if is_there else None
    if change.how == "parts":
        inner = own if isinstance(own, dict | list | tuple) else getattr(own, "__dict__", None)
        for part, each in change.value.items() if inner is not None else ():
            _apply(inner, rename(part), each, rename)
    elif change.how == "remove":
        holder.pop(key, None)
    else:
        value = rename(change.value)
        filled = change.how == "fill" and type(own) is type(value) and _fill(own, value)
        if not filled and (isinstance(holder, dict) or (isinstance(holder, list) and is_there)):
            holder[key] = value


def _pickled(changes: Any, names: dict[int, str]) -> bytearray:
    """The tensors are saved by torch, after which comes the pickle that refers to them by number."""
    tensors: list[Any] = []
    numbers: dict[int, int] = {}

    def refer(value: Any) -> str | int | None:
        if id(value) in names or not isinstance(value, Tensor):
            return names.get(id(value))
        if id(value) not in numbers:
            numbers[id(value)] = len(tensors)
            tensors.append(value)
        return numbers[id(value)]

    pickler = pickle.Pickler(inner := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.persistent_id = refer  # type: ignore[method-assign]
    pickler.dump(changes)
    torch.save([*tensors, inner.getvalue()], file := io.BytesIO(), pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return bytearray(file.getbuffer())


def _can_pickle(value: Any, names: dict[int, str]) -> bool:
    try:
        _pickled(value, names)
    except Exception:
        return False
    return True
