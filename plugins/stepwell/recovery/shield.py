"""Keeping a signal that is sent to a whole job from ending the run through its loaders' workers."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable, Collection, Iterator
from multiprocessing.context import BaseContext
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from stepwell_runtime.api import Runtime, workers

#: Behind the property `multiprocessing_context`, which refuses a loader whose `num_workers` has since become 0.
_CONTEXT = "_DataLoader__multiprocessing_context"
#: How far into an object that wraps loaders they are looked for, and in collections of up to what size.
_DEPTH, _WIDTH = 4, 64


class Shield:
    """Lives for one run. The loaders that it covers start workers that ignore the signals `numbers`."""

    def __init__(self, runtime: Runtime, numbers: Collection[int]) -> None:
        self._fetch = runtime.bus.machines["fetch"]
        #: Also without signals, as in a thread, since its workers can be asked for their stacks.
        self.active = os.name == "posix"
        self.numbers = tuple(numbers) if self.active else ()
        self._covered: list[tuple[DataLoader[Any], _Context]] = []
        self._torchs_handler: Any = None

    def cover(self, loader: Any) -> None:
        for each in _loaders_in(loader, _DEPTH) if self.active else ():
            own = vars(each).get(_CONTEXT)
            if isinstance(own, _Context):  # This loader has been covered, or is a copy of one that was.
                if own.shield.active:
                    continue
                own = own.own
            # Another library's context has processes of its own kind.
            if own is None or type(own).__module__ == BaseContext.__module__:
                vars(each)[_CONTEXT] = context = _Context(own, self)
                self._covered.append((each, context))

    def overlook_deaths(self) -> None:
        """From now on a worker's death fails only a fetch. torch would raise wherever the run is, even in a save.

        That is for workers which were started before the run, or by a loader that `cover` can't find.
        """
        handler = signal.getsignal(signal.SIGCHLD) if self.numbers else None
        if (getattr(handler, "__module__", None) or "").startswith("torch.utils.data"):
            self._torchs_handler = signal.signal(signal.SIGCHLD, self._hear_of_death)

    def lift(self, end_workers: bool) -> None:
        """Leaves the loaders as they were."""
        self.active, self.numbers = False, ()
        covered, self._covered = self._covered, []
        for loader, context in covered:
            if vars(loader).get(_CONTEXT) is context:
                vars(loader)[_CONTEXT] = context.own
        try:
            for loader, _ in covered if end_workers else ():
                workers.shut_down(loader)
        finally:
            if self._torchs_handler is not None and signal.getsignal(signal.SIGCHLD) == self._hear_of_death:
                signal.signal(signal.SIGCHLD, self._torchs_handler)

    def _hear_of_death(self, number: int, frame: FrameType | None) -> None:
        try:
            self._torchs_handler(number, frame)
        except RuntimeError:
            if self._fetch.is_open:
                raise


class _Context(BaseContext):
    """Stands in for a loader's `own` context. It keeps the start method, and changes only the processes."""

    def __init__(self, own: BaseContext | None, shield: Shield) -> None:
        self.own = own
        self.shield = shield

    def get_context(self, method: str | None = None) -> Any:
        """Queues and events are made through this, before any process."""
        context: Any = (self.own or multiprocessing).get_context(method)
        if self.shield.numbers and context.get_start_method() != "fork":
            from stepwell.recovery.worker import start_tracker

            start_tracker(self.shield.numbers)
        return context

    def get_start_method(self, allow_none: bool = False) -> Any:
        return (self.own or multiprocessing).get_start_method(allow_none)

    @property
    def Process(self) -> Callable[..., Any]:
        if not self.shield.active:
            return self.get_context().Process  # type: ignore[no-any-return]
        from stepwell.recovery.worker import KINDS  # Not every system has what that imports.

        return lambda *args, **kwargs: KINDS[self.get_start_method()](self.shield.numbers, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.own]),)  # A loader that is pickled or copied in depth gets its own context back.


def _loaders_in(holder: Any, depth: int) -> Iterator[DataLoader[Any]]:
    if isinstance(holder, DataLoader):
        if workers.has_workers(holder):
            yield holder
    elif isinstance(holder, Tensor | type | ModuleType | nn.Module | Runtime):
        return
    if isinstance(holder, list | tuple | dict):
        inside = holder.values() if isinstance(holder, dict) else holder
        if len(inside) > _WIDTH:
            return
    else:
        inside = getattr(holder, "__dict__", {}).values()
    for each in list(inside) if depth else ():
        yield from _loaders_in(each, depth - 1)
