"""The counters and flags that Lightning keeps on its loops, read quickly enough to do it before each batch."""

from __future__ import annotations

import dataclasses
from operator import attrgetter
from typing import Any

_HOLDERS = ("fit_loop", "fit_loop.epoch_loop", "fit_loop.epoch_loop.val_loop")
_OPTIMIZATION = ("fit_loop.epoch_loop.automatic_optimization", "fit_loop.epoch_loop.manual_optimization")
_FLAGS = """
    _restarting _loaded_from_state_dict _resuming_from_checkpoint _restart_stage _batches_that_stepped
    _skip_next_val _has_run _last_train_dl_reload_epoch _last_val_dl_reload_epoch is_last_batch ready started
    processed completed
"""


class Counters:
    def __init__(self, trainer: Any) -> None:
        self._validation = trainer.fit_loop.epoch_loop.val_loop
        self._owners: dict[str, Any] = {}
        for path in (*_HOLDERS, *_OPTIMIZATION):
            self._collect(path, attrgetter(path)(trainer))
        self._dicts = list(map(vars, self._owners.values()))

    def _collect(self, path: str, owner: Any) -> None:
        if not vars(owner).keys().isdisjoint(_FLAGS.split()):
            self._owners[path] = owner
        for name, value in vars(owner).items():
            if dataclasses.is_dataclass(value):
                self._collect(f"{path}.{name}", value)

    def freeze(self) -> Any:
        return list(map(dict.copy, self._dicts)), self._validation._seen_batches_per_dataloader.copy()  # type: ignore[arg-type]

    def as_data(self, frozen: Any) -> dict[str, Any]:
        flags = [{name: own[name] for name in _FLAGS.split() if name in own} for own in frozen[0]]
        return {"flags": dict(zip(self._owners, flags, strict=True)), "validated": dict(frozen[1])}

    def load(self, state: dict[str, Any]) -> None:
        for path, flags in state["flags"].items():
            if path in self._owners:
                vars(self._owners[path]).update(flags)
        seen = self._validation._seen_batches_per_dataloader
        seen.clear()
        seen.update(state["validated"])
