"""What a handler calls to take a run back, past a batch, or through one in parts. Plugins keep the state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stepwell_runtime import limits
from stepwell_runtime.errors import MisconfigurationException, Rewind, Suspension
from stepwell_runtime.parts import Parts
from stepwell_runtime.properties import RuntimeProperties
from stepwell_runtime.state import TrainerFn


class GoingBack(RuntimeProperties):
    """The part of `Runtime` that captures, rewinds, skips and splits."""

    #: `skipped_batches`, as the training loop looks them up.
    skips: frozenset[tuple[int, int]] = frozenset()
    #: What `in_parts` was given, while it lasts.
    parts: Parts | None = None

    def capture(self) -> Any:
        """The whole state of training, in host memory, as a point for `rewind`. Any handler can call it."""
        return self._ask_plugins("capture", None)

    def rewind(self, point: Any = None, *, now: bool = False) -> None:
        """Goes back to `point`, which `capture` returned or which is a checkpoint's path, at the next batch boundary.

        From a handler of a `*.failed` signal the run then goes on instead of failing. There, without a point, it undoes
        what the present batch had left unfinished and tries that again. Between runs, the next `fit` goes on from it.

        With `now`, the call doesn't return, and no later handler hears the present signal. All ranks must make it.
        """
        resume, bus = self.bus.resume_state, self.bus
        failure = resume.interruption and resume.interruption.exception
        if isinstance(failure, Suspension):
            failure = None
        if self.running and self.state.fn is not TrainerFn.FITTING:
            raise MisconfigurationException(f"rewind takes training back, and was called during {self.state.fn}.")
        if self.running and (
            bus.machines["run"].state not in ("ready", "started") or bus.machines["teardown"] in bus.open_machines
        ):
            raise MisconfigurationException(
                "rewind was called when the run was already ending. Call it from a signal of the loops, such as "
                "train_batch.failed, or after fit has returned."
            )
        if point is None and failure is None:
            raise MisconfigurationException(
                "rewind() undoes a batch that is failing, and none is. Give it a point from capture(), or call it from "
                "a handler such as that of train_batch.failed."
            )
        point = self._ask_plugins("rewind", point)
        if self.running:
            resume.rewind = Rewind(point, instead_of=failure)
            if now and failure is None:
                raise resume.rewind

    def skip_batch(self, epoch: int, index: int) -> None:
        """Has training fetch that batch as usual and then pass over it, whenever it gets there."""
        self.skips |= {(limits.whole_number("epoch", epoch, 0), limits.whole_number("index", index, 0))}

    def unskip_batch(self, epoch: int, index: int) -> None:
        """Takes a `skip_batch` back. All ranks must make the call."""
        self.skips -= {(epoch, index)}

    @property
    def skipped_batches(self) -> list[tuple[int, int]]:
        """Each `(epoch, index)` that `skip_batch` was given, in order. It outlives rewinds, and is in checkpoints."""
        return sorted(self.skips)

    @contextmanager
    def in_parts(
        self, batches: Sequence[Any], weights: Sequence[float], join: Callable[[list[Any]], Any]
    ) -> Iterator[None]:
        """Has the `work()` inside run the step on each of `batches`, in the place of the batch in hand.

        It's for a wrapper of "closure" in training, and of "forward" in an evaluation. Each part's loss is multiplied
        by its weight, and so is what it logs as a mean. `join` makes one output of the list of the parts' outputs.
        """
        if not 0 < len(batches) == len(weights):
            raise MisconfigurationException(
                f"in_parts was given {len(batches)} batches and {len(weights)} weights. Give a weight for each batch."
            )
        self.parts = Parts(batches, weights, join)
        try:
            yield
        finally:
            self.parts = None

    def _ask_plugins(self, signal: str, point: Any) -> Any:
        if not self.bus.subscribers(signal):
            raise MisconfigurationException(
                f"{signal} needs a plugin that keeps the state. Use a Trainer, or add Checkpoints() and Recovery()."
            )
        return self.bus.send(signal, point=point).point
