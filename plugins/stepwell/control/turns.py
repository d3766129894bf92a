"""Who has the global generators of torch, Python and NumPy: a run while it works, and the host while that is held."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell_runtime.api import GeneratorStates, Runtime, same_state

_GLOBAL = ("torch", "python", "numpy", "device")
#: The wait for another run to stop is bounded, since one of its handlers may be waiting for this run.
_STOP_SECONDS = 10.0


class _Process:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.runs: weakref.WeakSet[Turns] = weakref.WeakSet()
        #: The held run whose numbers are in the global generators for a `call`.
        self.calling: Turns | None = None


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Process.__init__(_process))


class Turns:
    """One run's turns at the generators, from its first signal to its last. It is used on the training thread."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._thread = runtime, threading.get_ident()
        self._held = self._warned = self._host_draws = False
        #: The host's states, as the present turn found them or the last one left them.
        self._host: GeneratorStates = {}

    def take(self) -> None:
        """The run begins, or goes on after a hold."""
        with _process.changed:
            if self in _process.runs and not self._held:
                return
            _process.changed.wait_for(self._may_go, _STOP_SECONDS)
            others, calling = self._others(), _process.calling
            if calling is not None and calling._thread == self._thread:
                calling = None  # This run is part of that call.
            if lender := calling or next(iter(others), None):
                self._host = {name: state for name, state in lender._host.items() if name != "device"}
            else:
                self._note_host()
            if calling is not None:
                _process.calling = None
                self._runtime.generators.write_live(self._host)
            self._runtime.generators.unpark()
            self._held = False
            _process.runs.add(self)
            warn = others and not any(each._warned for each in (self, *others))
            for each in (self, *others) if others else ():
                each._warned = True
        if warn:
            warnings.warn(
                "Two runs are working at once in this process, and share the global random generators, so neither "
                "can be repeated bit for bit. Start each paused and call its wait_for_pause(), and then step them in "
                "turn. Or give each its own process.",
                RuntimeWarning,
                stacklevel=1,
            )

    def give(self) -> None:
        """The run is about to be held."""
        with _process.changed:
            if not self._held:
                self._runtime.generators.park()
                self._held = True
                self._give_back()
                _process.changed.notify_all()

    def end(self, in_background: bool) -> None:
        """Leaves the generators as a plain `fit` does, unless the host has a stream of its own to go on with."""
        with _process.changed:
            if in_background and self._host_draws:
                self._give_back()
            _process.runs.discard(self)
            _process.changed.notify_all()

    @contextmanager
    def for_call(self) -> Iterator[None]:
        """Lets a function see a held run's numbers, unless another run is using the generators."""
        generators = self._runtime.generators
        with _process.changed:
            if lent := self._held and _process.calling is None and not self._others():
                self._note_host()
                _process.calling = self
                generators.write_live(generators.read())
        try:
            yield
        finally:
            with _process.changed:
                if lent and _process.calling is self:
                    _process.calling = None
                    self._give_back()

    def _others(self) -> list[Turns]:
        """The runs that are working. One that has begun this run, in a hook, only waits for it."""
        return [each for each in _process.runs if not each._held and each._thread != self._thread]

    def _may_go(self) -> bool:
        """`stop` doesn't wait, so a run that is stopping goes first, and saves its own numbers."""
        if not self._held:
            return True
        ahead = _process.runs if self._runtime.suspension is None else self._others()
        return all(each._runtime.suspension is None or each._thread == self._thread for each in ahead)

    def _note_host(self) -> None:
        before, self._host = self._host, self._runtime.generators.read_live(_GLOBAL)
        self._host_draws |= not all(same_state(state, self._host[name]) for name, state in before.items())

    def _give_back(self) -> None:
        if not self._others():
            self._runtime.generators.write_live(self._host)
