"""The number format that a run computes in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepwell.orders import Slot
from stepwell.strategies.single import BATCHES_READY
from stepwell_runtime.api import BatchEvent, Event, MisconfigurationException, Order, Runtime, fixed_name, map_tensors


class Precision:
    """Leaves module and batches as they are, which is what `precision=32` does. The base of the other precisions."""

    def attach(self, runtime: Runtime) -> None:
        pass

    def building(self) -> AbstractContextManager[Any]:
        """A context in which new layers get the type that they will run in."""
        return nullcontext()


class TruePrecision(Precision):
    """Converts the module, for good, and each batch's floating-point tensors to `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise MisconfigurationException(f"dtype={dtype!r} isn't a floating-point type. Give one like torch.double.")
        self.dtype = dtype

    def attach(self, runtime: Runtime) -> None:
        # Before any checkpoint is loaded, or its weights would be rounded to the module's old type.
        runtime.on("setup.completed", self._convert_module, order=Slot.CONVERT, durable=True)
        for signal in BATCHES_READY:
            runtime.on(signal, self._convert_batch, order=Slot.CONVERT, durable=True)
        runtime.bus.around("forward", self._as_default, order=Order.PLACE)
        runtime.on("place.completed", _guard_modes, order=Order.PLACE, durable=True)

    @contextmanager
    def building(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def _convert_module(self, event: Event) -> None:
        # `to(dtype)` would make complex parameters real.
        event.module._apply(self._convert)

    @fixed_name("{cls}._convert_batch")
    def _convert_batch(self, event: BatchEvent) -> None:
        event.batch = map_tensors(self._convert, event.batch)

    def _convert(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _as_default(self, event: Event, work: Callable[[], Any]) -> Any:
        with self.building():
            return work()


class MixedPrecision(Precision):
    """Runs the module's steps under `torch.autocast`. float16 also needs the plugin `LossScaling`."""

    def __init__(self, dtype: torch.dtype) -> None:
        if dtype not in (torch.float16, torch.bfloat16):
            raise MisconfigurationException(f"dtype={dtype!r} can't be mixed. Give torch.float16 or torch.bfloat16.")
        self.dtype = dtype
        self.needs_scaling = dtype is torch.float16

    def attach(self, runtime: Runtime) -> None:
        runtime.on("place.completed", self._wrap, order=Order.PLACE, durable=True)

    def _wrap(self, event: Event) -> None:
        kind = event.module.device.type
        automatic = event.module.automatic_optimization
        if not torch.amp.is_autocast_available(kind):
            raise MisconfigurationException(f"torch can't autocast on {kind} devices. Give precision=32.")
        _guard_modes(event)
        # A manual step holds its backward passes and updates, which are not to be cast. Autocast's cache of weights
        # would outlive such an update, and the rest of the step would compute with the old ones.
        casting = {"forward": True}
        if not automatic:
            casting.update(closure=True, backward=False, optimizer_step=False)
        for machine, enabled in casting.items():
            context = partial(torch.autocast, kind, self.dtype, enabled=enabled, cache_enabled=bool(automatic))
            event.trainer.bus.around(machine, partial(_within, context), order=Order.PLACE, this_run=True)


def _guard_modes(event: Event) -> None:
    """A second Ctrl-C can come while a context is half entered or left, and the host would then go on inside it."""
    kind, dtype = event.module.device.type, torch.get_default_dtype()
    casts = torch.amp.is_autocast_available(kind)
    autocast = (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) if casts else None
    caching, depth = torch.is_autocast_cache_enabled(), _autocast_depth()
    put_back = partial(_put_modes_back, kind, dtype, autocast, caching, depth)
    event.trainer.on("run.failed", put_back, order=Order.PLACE, durable=True, this_run=True)


def _put_modes_back(kind: str, dtype: torch.dtype, autocast: Any, caching: bool, depth: int, event: Event) -> None:
    torch.set_default_dtype(dtype)
    if autocast is not None:
        torch.set_autocast_enabled(kind, autocast[0])
        torch.set_autocast_dtype(kind, autocast[1])
    torch.set_autocast_cache_enabled(caching)
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _within(context: Callable[[], AbstractContextManager[Any]], event: Event, work: Callable[[], Any]) -> Any:
    with context():
        return work()


_PRECISIONS: dict[str, Callable[[], Precision]] = {
    "32-true": Precision,
    "64-true": partial(TruePrecision, torch.float64),
    "16-true": partial(TruePrecision, torch.float16),
    "bf16-true": partial(TruePrecision, torch.bfloat16),
    "16-mixed": partial(MixedPrecision, torch.float16),
    "bf16-mixed": partial(MixedPrecision, torch.bfloat16),
}
_SHORT = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def full_name(flag: Any) -> str:
    """Lightning 2's spelling of a value of the flag `precision`."""
    return _SHORT.get(str(flag), str(flag))


def precision_for(flag: Any, device: torch.device) -> Precision:
    """The plugin for a value of the flag `precision`."""
    name = full_name(flag)
    if name not in _PRECISIONS:
        raise MisconfigurationException(
            f"precision={flag!r} isn't supported. Give 32, 64, 16, 'bf16', or one of {list(_PRECISIONS)}."
        )
    if name == "64-true" and device.type == "mps":
        raise MisconfigurationException(f"precision={flag!r} needs float64, which MPS lacks. Give accelerator='cpu'.")
    return _PRECISIONS[name]()
