"""Keeping the steps' outputs for the hooks that ask for a whole epoch's."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from stepwell.checkpoints import storable
from stepwell.orders import Slot
from stepwell_runtime.api import BatchEvent, Event, ForwardEvent, Runtime, fixed_name, map_tensors

_FORMAT = 1

#: Training outputs, each with the index of its optimizer.
_Entries = list[tuple[int, Any]]


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


class EvaluationOutputs:
    """The outputs of one pass of "validation", "test" or "predict". A resume repeats such a pass, so none are saved."""

    def __init__(self, runtime: Runtime, stage: str) -> None:
        self._stage = stage
        self._by_loader: list[list[Any]] = []
        on = partial(runtime.on, order=Slot.BEFORE_USER, durable=True, this_run=True)
        on(f"{stage}.ready", self._begin)
        on(f"{stage}_batch.processed", self._keep)
        on(f"{stage}.completed", self._drop)

    def read(self, event: Event) -> list[Any]:
        flat = len(self._by_loader) == 1 and self._stage != "predict"
        return self._by_loader[0] if flat else self._by_loader

    @fixed_name("EvaluationOutputs._begin")
    def _begin(self, event: Event) -> None:
        self._by_loader = [[] for _ in event.trainer.data.sizes(self._stage)]

    @fixed_name("EvaluationOutputs._keep")
    def _keep(self, event: BatchEvent) -> None:
        if event.outputs is not None or self._stage == "predict":
            self._by_loader[event.dataloader_idx].append(map_tensors(_detach, event.outputs))

    @fixed_name("EvaluationOutputs._drop")
    def _drop(self, event: Event) -> None:
        self._by_loader = []


class TrainingOutputs:
    """The outputs of the present training epoch. They go into checkpoints, so that a resumed epoch has them all."""

    def __init__(self) -> None:
        self._recent: _Entries = []
        #: Those from before the run began, on the CPU, and for each of their tensors whether it was on the device.
        self._earlier: _Entries = []
        self._on_device: list[bool] = []
        #: The optimizers whose last `training_step` returned `None`, and so have no place in the batch's outputs.
        self._skipped: set[int] = set()

    def subscribe(self, runtime: Runtime) -> None:
        on = partial(runtime.on, order=Slot.BEFORE_USER, durable=True, this_run=True)
        on("train_epoch.ready", self._begin)
        on("forward.processed", self._note_skip)
        on("train_batch.processed", self._keep)
        on("train_epoch.completed", self._end)
        on("teardown.ready", self._leave_device)

    def read(self, event: Event) -> list[Any]:
        """A list of outputs, or with several optimizers a list for each."""
        on_device = iter(self._on_device)
        device = event.module.device
        earlier = map_tensors(lambda tensor: tensor.to(device) if next(on_device) else tensor, self._earlier)
        entries = [*earlier, *self._recent]
        if not _takes_turns(event):
            return [output for _, output in entries]
        return [[output for at, output in entries if at == index] for index in range(len(event.trainer.optimizers))]

    def clear(self) -> None:
        self._recent, self._earlier, self._on_device = [], [], []

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        if not (self._recent or self._earlier or self._skipped):
            return dict
        # The lists are only ever appended to or replaced, so a length is as good as a copy.
        return partial(_state, self._earlier, self._on_device, self._recent, len(self._recent), tuple(self._skipped))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent, self._skipped = [], set(state.get("skipped", ()))
        self._earlier, self._on_device = list(state.get("outputs", ())), list(state.get("on_device", ()))
        if "lost" in state:
            warnings.warn(
                f"training_epoch_end will miss this epoch's first {state['lost']} outputs, since they held objects "
                "that a checkpoint can't. Return only tensors and plain data from training_step.",
                stacklevel=1,
            )

    @fixed_name("TrainingOutputs._begin")
    def _begin(self, event: Event) -> None:
        if not event.resumed:
            self.clear()

    @fixed_name("TrainingOutputs._note_skip")
    def _note_skip(self, event: ForwardEvent) -> None:
        if event.stage == "train" and _takes_turns(event):
            (self._skipped.add if event.outputs is None else self._skipped.discard)(event.optimizer_idx)

    @fixed_name("TrainingOutputs._keep")
    def _keep(self, event: BatchEvent) -> None:
        outputs = event.outputs
        if outputs is None:
            return
        if _takes_turns(event):
            turns = [index for index in event.trainer.optimization.turns(event.batch_idx) if index not in self._skipped]
            self._recent += zip(turns, outputs if isinstance(outputs, list) else [outputs], strict=False)
        else:
            self._recent.append((0, outputs))

    @fixed_name("TrainingOutputs._end")
    def _end(self, event: Event) -> None:
        # Further training takes up an epoch that a limit cut short, and its hook then wants all of it.
        if not getattr(event.trainer.training_loop.epoch_loop, "cut_short", False):
            self.clear()

    def _leave_device(self, event: Event) -> None:
        self._earlier, self._on_device = _on_cpu(self._earlier, self._on_device, self._recent)
        self._recent = []


def _state(
    earlier: _Entries, on_device: list[bool], recent: _Entries, count: int, skipped: tuple[int, ...]
) -> dict[str, Any]:
    entries, on_device = _on_cpu(earlier, on_device, recent[:count])
    state = {"version": _FORMAT, "outputs": entries, "on_device": on_device, "skipped": sorted(skipped)}
    return state if storable(entries) else {**state, "outputs": [], "on_device": [], "lost": len(entries)}


def _on_cpu(earlier: _Entries, on_device: list[bool], recent: _Entries) -> tuple[_Entries, list[bool]]:
    on_device = list(on_device)

    def move(tensor: Tensor) -> Tensor:
        on_device.append(tensor.device.type != "cpu")
        return tensor.cpu()

    return earlier + map_tensors(move, recent), on_device


def _takes_turns(event: Event) -> bool:
    return len(event.trainer.optimizers) > 1 and bool(event.module.automatic_optimization)
