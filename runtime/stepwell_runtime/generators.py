"""Reading and restoring every random generator that a run draws from, cheaply enough to do it on each batch."""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

GeneratorStates = dict[str, Any]

#: A Mersenne Twister's 624 words and its position. As bytes they load far quicker than as a list.
_WORDS = struct.Struct("<625I")


class _Python:
    """Python's generator. Copying its state takes 11 µs; seeing that its memory hasn't changed, 0.2."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._memory: Any = None
        size = random.Random.__base__.__basicsize__ - object.__basicsize__  # type: ignore[union-attr]
        if sys.implementation.name == "cpython" and size >= _WORDS.size:
            self._memory = (ctypes.c_char * size).from_address(id(self._generator) + object.__basicsize__)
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
    """NumPy's global generator, watched in the same way."""

    def __init__(self) -> None:
        import numpy.random

        self._random: Any = numpy.random
        self._bits: Any = None
        self._memory: Any = None
        self._seen: bytes | None = None
        self._state: Any = None

    def get_state(self) -> Any:
        bits = self._random.mtrand._rand._bit_generator
        if bits is not self._bits:
            self._bits, self._memory = bits, None
            if isinstance(bits, self._random.MT19937):
                self._memory = (ctypes.c_char * _WORDS.size).from_address(bits.ctypes.state_address)
        now = None if self._memory is None else self._memory.raw
        # A spare Gaussian is kept outside that memory, and is used up without changing it.
        if now is None or now != self._seen or self._state["has_gauss"]:
            state = self._random.get_state(legacy=False)
            if self._memory is not None:
                state["state"]["key"] = state["state"]["key"].astype("<u4").tobytes()
            self._seen, self._state = now, state
        return self._state

    def set_state(self, state: Any) -> None:
        inner = dict(state["state"])
        if isinstance(inner.get("key"), bytes):
            inner["key"] = sys.modules["numpy"].frombuffer(inner["key"], "<u4")
        self._random.set_state({**state, "state": inner})
        self._seen = None


class _Device:
    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self._device = backend, device

    def get_state(self) -> Any:
        return self._backend.get_rng_state(self._device)

    def set_state(self, state: Any) -> None:
        self._backend.set_rng_state(state, self._device)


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

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Undoes whatever is drawn inside."""
        before = self.read()
        try:
            yield
        finally:
            self.write(before)

    def _shared(self) -> dict[str, Any]:
        if not self._all:
            self._all = {"torch": torch.default_generator, "python": _Python()}
            if "numpy" in sys.modules:
                self._all["numpy"] = _NumPy()
        return self._all

    def __reduce__(self) -> tuple[Any, ...]:
        return Generators, ()


def same_state(first: Any, second: Any) -> bool:
    """Whether two states of one generator are equal."""
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else bool(first == second)
