"""Running a batch in smaller parts once it hasn't fitted into memory."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from stepwell.events import ClosureEvent, Event, ForwardEvent, LoaderEvent, RestoreEvent
from stepwell.healing import batches
from stepwell.healing.incidents import BudgetSpentError, Incidents
from stepwell.plugin import MisconfigurationException, Order, Runtime, free_failed_step, is_out_of_memory
from stepwell.recovery import Recovery

_KIND = "out_of_memory"
#: Inside all other wrappers, so that autocast, FSDP and `validation_step_end` see one step.
_INNERMOST = 1_000_000
#: A buffer that an evaluation counts in is small. A larger one is a mask or a table, and isn't copied for each batch.
_SMALL_BUFFER = 4096
_Undo = Callable[[], None]


class CannotSplitError(BudgetSpentError, torch.OutOfMemoryError):
    """It is still what a caller who catches torch's error expects."""


class SplitOnOutOfMemory:
    """Undoes a batch that ran out of memory, and from then on runs that stage's batches in parts of half the size.

    Args:
        min_size: the fewest samples that a part is cut down to. If that doesn't fit either, the run fails.
        split: `split(batch, count)` returns `count` parts, for a batch that isn't made of tensors and containers.
        size: `size(batch)` returns the number of samples in a batch or a part.
        weight: `weight(part)` returns what the loss is a mean over, such as its tokens. By default, its samples.
        reduction: "mean", or "sum" if the loss is a sum over the samples.
        join: `join(outputs)` makes one output of the parts' outputs in validation, test and prediction.
    """

    keep_on_rewind = True

    def __init__(
        self,
        min_size: int = 1,
        *,
        split: Callable[[Any, int], list[Any]] | None = None,
        size: Callable[[Any], int] | None = None,
        weight: Callable[[Any], float] | None = None,
        reduction: str = "mean",
        join: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if type(min_size) is not int or min_size < 1:
            raise MisconfigurationException(f"{min_size=} isn't a number of samples. Give a whole number from 1.")
        if reduction not in ("mean", "sum"):
            raise MisconfigurationException(f"{reduction=} is unknown. Give 'mean' or 'sum', as your loss is.")
        for name, function in {"split": split, "size": size, "weight": weight, "join": join}.items():
            if not (function is None or callable(function)):
                raise MisconfigurationException(f"{name}={function!r} can't be called. Give a function, or None.")
        self.min_size, self.reduction = min_size, reduction
        self._split, self._size, self._weight, self._join = (
            split or batches.split,
            size or batches.size_of,
            weight,
            join,
        )
        #: For each stage that has run out of memory, the most samples in a part.
        self.sizes: dict[str, int] = {}
        self._counters: list[tuple[Any, str]] = []
        self._wrapper: Any = None
        self._savepoints: list[Callable[[], _Undo]] = []
        self._looked_for_batch_norm: set[str] = set()

    def attach(self, runtime: Runtime) -> None:
        runtime.require_plugin(Recovery, self)
        self._runtime, self._incidents = runtime, runtime.require_plugin(Incidents, add=True)
        runtime.bus.around("closure", self._train, order=_INNERMOST)
        runtime.bus.around("manual_optimization", self._train_manually, order=_INNERMOST)
        on = partial(runtime.on, order=Order.REPORT, durable=True)
        on("restore.completed", self._share_size)
        for stage in ("validation", "test", "predict"):
            on(f"{stage}_loader.started", self._begin_loader)
            for state in ("processed", "failed", "suspended"):
                on(f"{stage}_loader.{state}", self._end_loader)

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": dict(self.sizes)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sizes = dict(state["sizes"])

    # Training.

    def _train(self, event: ClosureEvent, work: Callable[[], Any]) -> Any:
        count = 1
        try:
            # An update that closes a window has no batch.
            if "train" not in self.sizes or event.batch is None or not event.module.automatic_optimization:
                return work()
            count = self._count("train", event.batch)
            if self._runtime.world_size > 1:  # Under FSDP each part is a collective, and batches may differ in size.
                said = self._runtime.ranks.exchange((count, self._size(event.batch)), "the parts of a batch")
                count = min(max(wanted for wanted, _ in said), *(size for _, size in said))
            return self._run("train", event.batch, count, work)
        except (RuntimeError, MemoryError, OSError) as error:
            if not (is_out_of_memory(error) and event.module.automatic_optimization) or event.batch is None:
                raise
            self._undo("train", event, count, error, [self._runtime.rewind])
            raise

    def _share_size(self, event: RestoreEvent) -> None:
        if event.point is not None and self._runtime.world_size > 1:
            sizes = self._runtime.ranks.exchange(self.sizes.get("train"), "the size of a part")
            if any(sizes):
                self.sizes["train"] = min(filter(None, sizes))

    def _train_manually(self, event: Event, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            reason = "A manual step makes its own updates. Split the batch in training_step, or use a smaller one."
            raise self._cannot(error, reason) from error

    # Evaluation, which has no rewind outside a fit, and so is undone here.

    def _evaluate(self, event: ForwardEvent, work: Callable[[], Any]) -> Any:
        runtime, stage = self._runtime, event.stage
        generators = runtime.generators.read()
        buffers = [(layer, name, getattr(layer, name).clone()) for layer, name in self._counters]
        while True:
            savepoints = [each() for each in self._savepoints]
            count = self._count(stage, event.batch) if stage in self.sizes else 1
            try:
                return self._run(stage, event.batch, count, work)
            except (RuntimeError, MemoryError, OSError) as error:
                if not is_out_of_memory(error):
                    raise
                self._undo(stage, event, count, error, savepoints)
            runtime.generators.write(generators)
            for layer, name, before in buffers:
                if (now := getattr(layer, name)).shape == before.shape:
                    now.copy_(before)

    def _begin_loader(self, event: LoaderEvent) -> None:
        """The wrapper is there only meanwhile, so that a training step doesn't pay for it."""
        self._end_loader(event)
        self._wrapper = self._runtime.bus.around("forward", self._evaluate, order=_INNERMOST, this_run=True)
        self._savepoints = [each.savepoint for each in self._runtime.plugins if hasattr(each, "savepoint")]
        # torch's own layers leave their buffers alone in an evaluation.
        self._counters = [
            (layer, name)
            for layer in event.module.modules()
            if not type(layer).__module__.startswith("torch.")
            for name, buffer in layer.named_buffers(recurse=False)
            if type(buffer) is Tensor and buffer.numel() <= _SMALL_BUFFER
        ]

    def _end_loader(self, event: Event) -> None:
        if self._wrapper is not None:
            self._wrapper.remove()
        self._wrapper, self._counters, self._savepoints = None, [], []

    # Splitting.

    def _count(self, stage: str, batch: Any) -> int:
        return max(1, math.ceil(self._size(batch) / self.sizes[stage]))

    def _run(self, stage: str, batch: Any, count: int, work: Callable[[], Any]) -> Any:
        if count <= 1:
            return work()
        if stage not in self._looked_for_batch_norm:
            self._warn_of_batch_norm(stage)
        parts = list(self._split(batch, count))
        if len(parts) != count:
            raise MisconfigurationException(f"split(batch, {count}) gave {len(parts)} parts. Return exactly {count}.")
        sizes = [self._size(each) for each in parts]
        weights = [float(each) for each in (sizes if self._weight is None else map(self._weight, parts))]
        total = sum(weights) or 1.0
        shares = [1.0] * count if self.reduction == "sum" and stage == "train" else [each / total for each in weights]
        own = self._join if stage != "train" else None
        with self._runtime.in_parts(parts, shares, own or partial(batches.join, sizes=sizes)):
            return work()

    def _halved(self, stage: str, batch: Any, count: int, error: BaseException) -> int:
        try:
            failed = math.ceil(self._size(batch) / count)
            if failed > self.min_size:
                self._split(batch, 2)
        except batches.UnsplittableError as problem:
            reason = (
                f"Its samples can't be told apart: {problem}. Give SplitOnOutOfMemory the functions split and size."
            )
            raise self._cannot(error, reason) from error
        if min(failed, self.sizes.get(stage, failed)) <= self.min_size:
            reason = f"A part of {failed} doesn't fit, and min_size is {self.min_size}. Use a lower precision, "
            raise self._cannot(error, f"{reason}activation checkpointing, FSDP or a smaller model.") from error
        return max(self.min_size, math.ceil(min(failed, self.sizes.get(stage, failed)) / 2))

    def _undo(
        self, stage: str, event: ClosureEvent | ForwardEvent, count: int, error: BaseException, undos: list[_Undo]
    ) -> None:
        free_failed_step(self._runtime, error)
        getattr(getattr(torch, self._runtime.module.device.type, None), "empty_cache", bool)()
        size = self._halved(stage, event.batch, count, error)
        try:
            for undo in undos:
                undo()
        except MisconfigurationException as refusal:
            raise self._cannot(error, str(refusal)) from error
        self._keep(stage, size, event)

    def _keep(self, stage: str, size: int, event: ClosureEvent | ForwardEvent) -> None:
        runtime, self.sizes[stage] = self._runtime, size
        place: dict[str, Any] = {"stage": stage, "batch_idx": event.batch_idx, "global_step": runtime.global_step}
        place.update(epoch=runtime.current_epoch, rank=runtime.global_rank)
        detail = f"Memory ran out in a {stage} step, so these now run on at most {size} samples at a time."
        if earlier := [each for each in self._incidents.of(_KIND) if place.items() <= each.items()]:
            self._incidents.amend(earlier[0], detail=detail, size=size)
        else:
            self._incidents.record(_KIND, "split", detail, sample_indices=event.sample_indices, size=size, **place)

    def _cannot(self, error: BaseException, reason: str) -> CannotSplitError:
        message = f"A step ran out of memory ({error}), and splitting the batch can't help. {reason}"
        return CannotSplitError(*self._incidents.budget_spent(message, _KIND).args)

    def _warn_of_batch_norm(self, stage: str) -> None:
        self._looked_for_batch_norm.add(stage)
        for name, layer in self._runtime.module.named_modules():
            if isinstance(layer, _BatchNorm) and (layer.training or not layer.track_running_stats):
                self._looked_for_batch_norm.update(("train", "validation", "test", "predict"))
                if self._runtime.is_global_zero:
                    warnings.warn(
                        f"The {type(layer).__name__} {name!r} now takes its statistics from a part of each batch, so "
                        "results differ from those of whole batches. GroupNorm and LayerNorm don't depend on that.",
                        stacklevel=1,
                    )
                return
