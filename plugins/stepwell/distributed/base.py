"""What the strategies for several processes have in common: joining a job, its collectives, and leaving it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch

from stepwell.checkpoints import Checkpoints
from stepwell.distributed.data import Sharding
from stepwell.distributed.launching.environment import Placement, find_placement, unplaced
from stepwell.distributed.launching.group import Group, join
from stepwell.distributed.rank_checkpoints import RankWriters
from stepwell.distributed.sync import collectives
from stepwell.distributed.sync.consensus import Consensus
from stepwell.distributed.sync.exchange import exchange
from stepwell.distributed.sync.failure_detector import FailureDetector
from stepwell.distributed.sync.prepare_data import prepare_once
from stepwell.distributed.sync.receipts import Receipts
from stepwell.distributed.sync.rewinds import CapturedPoints, Rewinds
from stepwell.orders import Slot
from stepwell.strategies.choice import Choice
from stepwell.strategies.single import OnDevice
from stepwell_runtime.api import (
    DeadlockDetectedException,
    Event,
    MisconfigurationException,
    Order,
    RunEvent,
    Runtime,
    Suspension,
    TrainerFn,
    internal,
)

_Value = TypeVar("_Value")
_Self = TypeVar("_Self", bound="Distributed")


class Distributed(OnDevice):
    """One rank of a job. A subclass spreads the model over the ranks."""

    state_key = "Distributed"
    _NAME = "ddp"
    #: Whether this process has workers make its runs, and takes no part in them.
    only_waits = False

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        link_timeout: float = 12.0,
    ) -> None:
        super().__init__(Choice(self._NAME, (torch.device("cpu"),)))
        if not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise MisconfigurationException(f"{timeout=} is not allowed. Give one such as timedelta(minutes=30).")
        if (
            isinstance(link_timeout, bool)
            or not isinstance(link_timeout, int | float)
            or not 1 <= link_timeout < math.inf
        ):
            raise MisconfigurationException(f"{link_timeout=} is not allowed. Give seconds, from 1.")
        self.process_group_backend, self.timeout, self.link_timeout = process_group_backend, timeout, link_timeout
        self.placement: Placement | None = None
        self.group: Group | None = None
        self._consensus: Consensus | None = None
        self._detector: FailureDetector | None = None
        #: Decides the order of shuffled data. It is rank 0's, and is kept in checkpoints.
        self._seed: int | None = None

    @internal
    def on(self: _Self, choice: Choice) -> _Self:
        """Sets the devices and the number of machines, as a `Trainer` does from its flags."""
        self.choice = choice
        self.use_placement(find_placement(choice))
        return self

    @internal
    def use_placement(self, placement: Placement | None) -> None:
        self.placement = placement
        ranks = (0, 0, 0) if placement is None else (placement.rank, placement.local_rank, placement.node_rank)
        self.global_rank, self.local_rank, self.node_rank = ranks

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        if self.world_size > 1:
            self._captured, self._receipts = CapturedPoints(runtime), Receipts(runtime, self)
            runtime.bus.around("run", self._as_a_rank, order=Slot.AFTER_PLACE)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed = self._seed if state["seed"] is None else state["seed"]

    @property
    @internal
    def run_id(self) -> str:
        """The same on all ranks of a run. Later runs sort after earlier ones."""
        return f"{self.job_id}-{0 if self.group is None else self.group.runs:04d}"

    @property
    @internal
    def lost_a_rank(self) -> bool:
        """Whether a rank of this run has vanished, as opposed to raising an exception."""
        return self._detector is not None and self._detector.note is not None and self._detector.note["gone"]

    @internal
    def first_failed_with(self, kind: str) -> bool:
        """Whether this run is ending because some rank raised an exception whose class has that name."""
        note = None if self._detector is None else self._detector.note
        return note is not None and re.match(rf"Rank \d+ failed with {kind}\b", note["text"]) is not None

    @internal
    def own_buffers(self) -> Collection[str]:
        """The keys of the module's state whose values on the other ranks matter too."""
        return ()

    # Collectives.

    def exchange(self, value: _Value, label: str) -> list[_Value]:
        if self._consensus is not None:
            return self._consensus.exchange(value, label)
        if self.group is not None and self.group.broken:
            raise DeadlockDetectedException(f"{label!r} needs all ranks, and the last run has lost touch with them.")
        # Before the first run there is nobody to wait for yet.
        return [value] if self.group is None else exchange(self.group, value, label)

    def call_meeting(self, standing: bool = False) -> None:
        if (consensus := self._consensus) is not None:
            consensus.each_batch_wanted |= standing
            consensus.wanted |= not standing

    def meet(self, label: str) -> None:
        if self._consensus is not None:
            self._consensus.meet(label)

    def broadcast(self, value: _Value, src: int = 0) -> _Value:
        found = self.exchange(collectives.on_cpu(value) if src == self.global_rank else None, "broadcast")
        return value if src == self.global_rank or len(found) == 1 else found[src]  # type: ignore[return-value]

    def barrier(self, name: str | None = None) -> None:
        self.exchange(None, name or "barrier")

    def reduce(self, value: _Value, group: Any = None, reduce_op: Any = "mean") -> _Value:
        return value if self.group is None else collectives.reduce(self, value, group, reduce_op)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._consensus is not None:
            self._count_reduction()
            torch.distributed.all_reduce(tensor)
        return tensor

    def all_gather(self, value: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Every rank's tensors, stacked along a new first dimension."""
        if self.group is None:
            return super().all_gather(value, group, sync_grads)
        return collectives.all_gather(self, value, group, sync_grads)

    # A run.

    def _subscribe(self, runtime: Runtime) -> None:
        """Subscribes, for this run, what spreads the model. The ranks have joined."""

    def _writers(self, runtime: Runtime) -> RankWriters:
        return RankWriters(runtime, self)

    def _count_reduction(self) -> None:
        """Says that a collective on gradients begins, so that a rank which waits elsewhere can be found out."""
        assert self._consensus is not None
        self._consensus.reductions += 1

    def _send_receipt(self) -> None:
        self._count_reduction()
        self._receipts.send()

    def _as_a_rank(self, event: RunEvent, work: Callable[[], Any]) -> Any:
        runtime = event.trainer
        self.group = group = self._join()
        self.job_id, group.runs = group.job_id, group.runs + 1
        self._detector = FailureDetector(runtime, group)
        self._consensus = consensus = Consensus(runtime, group, self._detector)
        try:
            self._begin(runtime)
            try:
                result = work()
            except Suspension:
                if not self.group.broken:
                    self._part(consensus, consensus.detector)
                raise
            self._part(consensus, consensus.detector)
            return result
        except BaseException as exception:
            group, detector = self.group, consensus.detector  # New ones, if the ranks have rejoined.
            if isinstance(exception, Suspension) and not group.broken:
                raise
            cause = exception.exception or exception if isinstance(exception, Suspension) else exception
            detector.report(cause)
            detector.close(orderly=False)
            consensus.close(orderly=False)
            detector.sign_off()
            group.close()
            if (error := detector.exception_for(cause)) is cause:
                raise
            raise error from cause
        finally:
            self._consensus = self._detector = None

    def _join(self) -> Group:
        if self.placement is None:
            raise unplaced(self.choice)
        backend = self.process_group_backend or ("nccl" if self.root_device.type == "cuda" else "gloo")
        return join(self.placement, backend, self.timeout, self.link_timeout)

    @internal
    def rejoin(self) -> None:
        """Replaces the connections that a rank has broken off. All ranks call it, and the run goes on."""
        assert self._runtime is not None and self._consensus is not None and self.group is not None
        consensus, runs = self._consensus, self.group.runs
        consensus.detector.wait_for_all()
        consensus.detector.close(orderly=False)
        consensus.close(orderly=False)
        self.group = self._join()
        self.group.runs, self._detector = runs, FailureDetector(self._runtime, self.group)
        consensus.begin(self.group, self._detector)
        self._receipts.start_over()

    def _begin(self, runtime: Runtime) -> None:
        runtime.on("teardown.ready", self._report, order=Slot.SYNC, durable=True, this_run=True)
        self._seed = self.broadcast(torch.initial_seed() if self._seed is None else self._seed)
        runtime.bus.around("prepare_data", prepare_once, order=Order.PLACE, this_run=True)
        Sharding(runtime, self, partial(getattr, self, "_seed"))
        for plugin in runtime.plugins:
            if isinstance(plugin, Checkpoints):
                plugin.writers = self._writers(runtime)
        if runtime.state.fn is TrainerFn.FITTING:
            assert self._consensus is not None
            Rewinds(runtime, self, self._consensus, self._captured)
        self._subscribe(runtime)

    def _report(self, event: Event) -> None:
        """Before anything is torn down or saved, so that the other ranks get to save too."""
        assert self._consensus is not None and self._detector is not None
        suspension = event.trainer.suspension
        agreed = self._consensus.suspended and event.exception is suspension.exception
        if event.exception is not None and not agreed:
            self._detector.report(event.exception)

    def _part(self, consensus: Consensus, detector: FailureDetector) -> None:
        assert self.group is not None
        consensus.exchange(None, "the end of the run")
        consensus.close(orderly=True)
        exchange(self.group, None, "leaving the store")  # which rank 0 takes with it when it exits
        detector.close(orderly=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "group": None, "_consensus": None, "_detector": None}
