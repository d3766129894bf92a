"""Reading and restoring every random generator that a run draws from, cheaply enough to do it on each batch."""

from __future__ import annotations

import random
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stepwell_runtime.resume import generator_memory
from stepwell_runtime.visibility import internal

GeneratorStates = dict[str, Any]

#: A Mersenne Twister's 624 words and its position. As bytes they load far quicker than as a list.
_WORDS = struct.Struct("<625I")


class _Python:
    """A `random.Random`. Its state is copied only if its memory has changed."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._memory = generator_memory.of_python(generator)
        self._seen: Any = None
        self._state: Any = None

    def get_state(self) -> Any:
        now = None if self._memory is None else (self._memory.raw, self._generator.gauss_next)
        if now is None or now != self._seen:
            version, words, gaussian = self._generator.getstate()
            self._seen, self._state = now, (version, _WORDS.pack(*words), gaussian)
        return self._state

    def set_state(self, state: Any) -> None:
        self._generator.setstate((state[0], _WORDS.unpack(state[1]), state[2]))


class _NumPy:
    """A `RandomState` of NumPy, by default the global one, watched in the same way."""

    def __init__(self, generator: Any = None) -> None:
        import numpy.random

        self._twister = numpy.random.MT19937
        self._random: Any = numpy.random.mtrand._rand if generator is None else generator
        self._bits: Any = None
        self._memory: Any = None
        self._seen: bytes | None = None
        self._state: Any = None

    def get_state(self) -> Any:
        bits = self._random._bit_generator
        if bits is not self._bits:
            self._bits, self._memory = bits, None
            if isinstance(bits, self._twister):
                self._memory = generator_memory.of_numpy(bits)
        now = None if self._memory is None else self._memory.raw
        # A spare Gaussian is kept outside that memory, and is used up without changing it.
        if now is None or now != self._seen or self._state["has_gauss"]:
            state = self._random.get_state(legacy=False)
            if isinstance(bits, self._twister):
                state["state"]["key"] = state["state"]["key"].astype("<u4").tobytes()
            self._seen, self._state = now, state
        return self._state

    def set_state(self, state: Any) -> None:
        inner = dict(state["state"])
        if isinstance(inner.get("key"), bytes):
            inner["key"] = sys.modules["numpy"].frombuffer(inner["key"], "<u4")
        self._random.set_state({**state, "state": inner})
        self._seen = None


class _NumPyBits:
    """A `Generator` of NumPy, whose whole state is that of its bits."""

    def __init__(self, generator: Any) -> None:
        self._bits = generator.bit_generator

    def get_state(self) -> Any:
        return self._bits.state

    def set_state(self, state: Any) -> None:
        self._bits.state = state


def _adapter_for(value: Any) -> Any:
    """What gives `value` the `get_state` and `set_state` of a `torch.Generator`. `None` if it is no generator."""
    if isinstance(value, torch.Generator):
        return lambda generator: generator
    if isinstance(value, random.Random):
        return _Python if type(value).getstate is random.Random.getstate else None
    if (numpy := sys.modules.get("numpy.random")) is None:
        return None
    return (
        _NumPy if isinstance(value, numpy.RandomState) else _NumPyBits if isinstance(value, numpy.Generator) else None
    )


def is_generator(value: Any) -> bool:
    return _adapter_for(value) is not None


class Attribute:
    """The generator that is at `holder[key]` at the moment, since a sampler may make a new one for each epoch."""

    def __init__(self, holder: Any, key: Any) -> None:
        self._holder, self._key = holder, key
        self.generator: Any = holder[key]
        self._adapter = _adapter_for(self.generator)(self.generator)

    def get_state(self) -> Any:
        return self._current().get_state()

    def set_state(self, state: Any) -> None:
        self._current().set_state(state)

    def _current(self) -> Any:
        try:
            now = self._holder[self._key]
        except LookupError:
            return self._adapter
        if now is not self.generator and type(now) is type(self.generator):
            self.generator, self._adapter = now, _adapter_for(now)(now)
        return self._adapter


class _Device:
    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self._device = backend, device

    def get_state(self) -> Any:
        return self._backend.get_rng_state(self._device)

    def set_state(self, state: Any) -> None:
        self._backend.set_rng_state(state, self._device)


class _Parked:
    """Keeps a generator's state for a held run, while others draw from the generator itself."""

    def __init__(self, generator: Any) -> None:
        self.generator, self._state = generator, generator.get_state()

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        self._state = state


class Generators:
    """`trainer.generators`: those of Python, NumPy, torch and the module's device, and the loaders' own."""

    def __init__(self) -> None:
        self._all: dict[str, Any] = {}

    def add(self, name: str, generator: Any) -> None:
        """Includes, for this run, an object with the `get_state` and `set_state` of a `torch.Generator`."""
        self._shared()[name] = generator

    def use_device(self, device: torch.device) -> None:
        backend = getattr(torch, device.type, None)
        if device.type != "cpu" and hasattr(backend, "get_rng_state"):
            self.add("device", _Device(backend, device))

    def clear(self) -> None:
        """Forgets what was added."""
        self._all = {}

    def read(self) -> GeneratorStates:
        return {name: generator.get_state() for name, generator in (self._all or self._shared()).items()}

    def write(self, states: GeneratorStates) -> None:
        for name, generator in self._shared().items():
            if name in states:
                generator.set_state(states[name])

    @internal
    def found(self) -> set[str]:
        """The names of those found inside the data. They are saved, but a validation doesn't put them back."""
        return {name for name, generator in self._all.items() if isinstance(generator, Attribute)}

    @internal
    def read_except(self, names: Collection[str]) -> GeneratorStates:
        return {name: generator.get_state() for name, generator in self._shared().items() if name not in names}

    @internal
    def park(self) -> None:
        """Until `unpark`, `read` and `write` use copies of the states, so a save is right whoever draws meanwhile."""
        self._all = {name: _Parked(generator) for name, generator in self._shared().items()}

    @internal
    def unpark(self) -> None:
        self.write_live({name: each.get_state() for name, each in self._all.items() if type(each) is _Parked})
        self._all = self._live()

    @internal
    def read_live(self, names: Collection[str]) -> GeneratorStates:
        """The states of the generators themselves, parked or not."""
        return {name: generator.get_state() for name, generator in self._live().items() if name in names}

    @internal
    def write_live(self, states: GeneratorStates) -> None:
        for name, generator in self._live().items():
            if name in states:
                generator.set_state(states[name])

    def _live(self) -> dict[str, Any]:
        return {name: each.generator if type(each) is _Parked else each for name, each in self._shared().items()}

    @contextmanager
    def untouched(self, but: Collection[str] = ()) -> Iterator[None]:
        """Undoes whatever is drawn inside, except from the generators named in `but`."""
        before = self.read_except(but)
        try:
            yield
        finally:
            self.write(before)

    def _shared(self) -> dict[str, Any]:
        if not self._all:
            self._all = {"torch": torch.default_generator, "python": _Python(random.getstate.__self__)}  # type: ignore[attr-defined]
            if "numpy" in sys.modules:
                self._all["numpy"] = _NumPy()
        return self._all

    def __reduce__(self) -> tuple[Any, ...]:
        return Generators, ()


def same_state(first: Any, second: Any) -> bool:
    """Whether two states of one generator are equal."""
    if isinstance(first, dict):
        return all(same_state(first[key], second[key]) for key in first)
    if type(first) is torch.Tensor:
        return torch.equal(first, second)
    equal = first == second
    return bool(equal.all() if hasattr(equal, "all") else equal)
