"""What the parts of a split batch log, given to Lightning as if the whole batch had logged it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from stepwell.metrics import torchmetric
from stepwell.metrics.parts import LoggedInParts


class _Call(NamedTuple):
    """The first two are what `LoggedInParts` goes by."""

    batch_size: int | None
    reduce_fx: str
    hook: str
    dtype: torch.dtype | None
    options: dict[str, Any]


@contextmanager
def logging_in_parts(trainer: Any, parts: Any) -> Iterator[None]:
    """It stands in for the method in which `self.log` ends, so that a module's own `log` is covered too."""
    if (results := trainer._results) is None:  # A prediction can't log.
        yield
        return
    lightnings = results.log

    def hold(hook: str, name: str, value: Any, *, batch_size: int | None = None, **options: Any) -> None:
        if parts.index is None:
            lightnings(hook, name, value, batch_size=batch_size, **options)
            return
        reduction = options.get("reduce_fx", "mean")
        reduction = str(getattr(reduction, "__name__", reduction)).lower().replace("avg", "mean")
        call: Any = _Call(batch_size, reduction, hook, None if torchmetric.is_metric(value) else value.dtype, options)
        held = parts.when_done.setdefault(record, LoggedInParts(record))
        held.hold(name, value, call, parts.index, parts.weights[parts.index])

    def record(name: str, value: Any, call: Any) -> None:
        if call.dtype is not None:
            dtype = call.dtype if call.dtype.is_floating_point else torch.get_default_dtype()
            value = torch.as_tensor(value, dtype=dtype, device=trainer.lightning_module.device)
        lightnings(call.hook, name, value, batch_size=call.batch_size, **call.options)

    results.log = hold
    try:
        yield
    finally:
        del results.log
