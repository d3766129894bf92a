"""Evaluation in which the ranks have different numbers of batches, or take different ways through the module."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell.distributed.fsdp.model import ROOT, ShardedModel
from stepwell.distributed.sync.lockstep import share_buffers
from stepwell.orders import Slot
from stepwell.strategies import Strategy
from stepwell_runtime.api import DeadlockDetectedException, Event, Order, Runtime

_STAGES = ("validation", "test", "predict")
_STEP_OVER = -1
_LOADER_OVER = -2


class Evaluation:
    """Ranks say which unit they need next, and all gather it. One that has nothing to do only lends its shards."""

    def __init__(self, runtime: Runtime, strategy: Strategy, model: ShardedModel) -> None:
        self._strategy = strategy
        self._model = model
        #: The units whose `forward` is running here.
        self._inside: list[int] = []
        self._active = False
        for signal in ("train.processed", *(f"{stage}.started" for stage in _STAGES)):
            runtime.on(signal, partial(share_buffers, strategy), order=Order.PLACE, durable=True, this_run=True)
        for stage in _STAGES:
            runtime.bus.around(f"{stage}_loader", self._loader, order=Order.PLACE, this_run=True)
        runtime.bus.around("forward", self._step, order=Slot.CONVERT, this_run=True)

    def _loader(self, event: Event, work: Callable[[], Any]) -> Any:
        model = self._model
        before = model.on_enter, model.on_leave
        model.on_enter, model.on_leave, model.holding, self._active = self._enter, self._leave, True, True
        try:
            result = work()
            self._wait_for(_LOADER_OVER)
            model.settle()
            return result
        finally:
            model.on_enter, model.on_leave = before
            model.holding = self._active = False
            self._inside.clear()

    def _step(self, event: Event, work: Callable[[], Any]) -> Any:
        if not self._active:
            return work()
        if not self._model.root_is_gathered:
            self._model.gather_root()
        result = work()
        self._wait_for(_STEP_OVER)
        return result

    def _enter(self, index: int) -> None:
        if index not in self._inside:
            while index not in self._round(index)[1]:
                pass
        self._inside.append(index)

    def _leave(self, index: int) -> None:
        if index in self._inside:
            self._inside.remove(index)

    def _wait_for(self, end: int) -> None:
        while max(self._round(end)[0]) > end:
            pass

    def _round(self, request: int) -> tuple[list[int], list[int]]:
        """Returns each rank's request, and the units that were gathered."""
        said = self._strategy.exchange((request, self._inside), "gathering weights for an evaluation")
        requests = [each for each, _ in said]
        # FSDP skips the all-gather of a unit that is gathered, and one that is running can't be freed first.
        busy = {index for _, inside in said for index in inside}
        granted = sorted({each for each in requests if each >= 0} - busy)
        if max(requests) >= 0 and not granted:
            raise DeadlockDetectedException(
                f"The ranks need the units {requests} next, and each of those is running on another rank. "
                "Shard only layers that don't call each other in a circle."
            )
        for index in granted:
            unit = self._model.units[index]
            unit.reshard()
            unit.unshard()
            if index not in (request, ROOT):
                unit.reshard()
        return requests, granted
