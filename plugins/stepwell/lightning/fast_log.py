"""`self.log`, without the checks that the same call has already passed. Lightning's own objects keep the values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from stepwell.lightning.package import is_stock
from stepwell_runtime.api import never_compiled

#: How many of `log`'s options can be given by position before the first that changes how a value is kept.
_BEFORE_ENABLE_GRAPH = 5
#: Asked about this one, Lightning says whether any hook at all would reset its values now.
_ANOTHER_HOOK = ""


@contextmanager
def serving(runtime: Any) -> Iterator[None]:
    """Inside, the module's `log` is ours, unless it has one of its own."""
    module = runtime.module
    if not is_stock(module, "log", "LightningModule"):
        yield
        return
    # A copy or a pickle of this method is bound to the copy of the module, where it does what Lightning's does.
    vars(module)["log"] = ours = MethodType(log, module)
    try:
        yield
    finally:
        if vars(module).get("log") is ours:
            del vars(module)["log"]


@never_compiled
def log(self: Any, name: str, value: Any, *args: Any, **options: Any) -> None:
    trainer = self._trainer
    run = getattr(trainer, "_stepwell_run", None)
    if run is None:
        type(self).log(self, name, value, *args, **options)
        return
    results, hook, rest = trainer._results, self._current_fx_name, options
    if options.get("batch_size") is not None:  # Its value may change, but Lightning can insist that there is one.
        rest = {**options, "batch_size": True}
    key = (id(results), hook, name, getattr(results, "dataloader_idx", None))
    known: Any = run.logged.get(key) if trainer.runtime.parts is None else None
    # On a loop's first batch, and outside of batches, Lightning may have to reset the value first.
    repeated = known is not None and not trainer._logger_connector.should_reset_tensors(_ANOTHER_HOOK)
    if not (repeated and known[0] == args and known[1] == rest and _add(self, results, known[2], value, options)):
        type(self).log(self, name, value, *args, **options)
        if len(args) <= _BEFORE_ENABLE_GRAPH and not options.get("enable_graph"):
            suffix = f".{key[3]}" if key[3] is not None and options.get("add_dataloader_idx", True) else ""
            run.logged[key] = args, rest, f"{hook}.{name}{suffix}"
    else:
        trainer._logger_connector._current_fx = hook
    if run.log_signal.listeners:
        run.log_signal.announce((name, value, options))


def _add(module: Any, results: Any, key: str, value: Any, options: dict[str, Any]) -> bool:
    metric = results.get(key)
    if metric is None or not metric.is_tensor:
        return False
    if type(value) is float and torch.get_default_dtype() is torch.float32:
        value = torch.tensor(value, device=module.device)
    elif type(value) is Tensor and not value.dim():
        value = value.detach().clone()
    else:
        return False
    if value.device != metric.value.device:
        return False
    metric.forward(value, results._extract_batch_size(metric, options.get("batch_size"), metric.meta))
    metric.has_reset = False
    return True
