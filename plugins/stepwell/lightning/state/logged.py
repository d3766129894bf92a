"""What `self.log` has gathered so far in the epoch, and the values that the trainer shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

_SHOWN = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
#: Where in its loop Lightning takes itself to be. The last two are those of 2.0.
_PLACE = ("_current_fx", "_first_loop_iter", "_epoch_end_reached", "_batch_idx")
_MOVING = ("value", "cumulated_batch_size", "_forward_cache", "_computed", "has_reset", "_update_count")


class Logged:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._place = [name for name in _PLACE if hasattr(self._connector, name)]
        epochs = trainer.fit_loop.epoch_loop
        self._collections = epochs._results, epochs.val_loop._results

    def freeze(self) -> Any:
        """Lightning replaces the tensors that it sums in, so shallow copies are enough."""
        connector = self._connector
        return (
            [{key: vars(each).copy() for key, each in collection.items()} for collection in self._collections],
            (
                connector._callback_metrics.copy(),
                connector._logged_metrics.copy(),
                connector._progress_bar_metrics.copy(),
            ),
            {name: getattr(connector, name) for name in self._place},
        )

    def savepoint(self) -> Callable[[], None]:
        """A function that takes back what the running loop logs from now on."""
        results = self._trainer._results
        kept = {key: (each, vars(each).copy()) for key, each in (results or {}).items()}
        hook = self._connector._current_fx

        def take_back() -> None:
            self._connector._current_fx = hook
            for key in (results or {}).keys() - kept.keys():
                del results[key]
            for metric, own in kept.values():
                vars(metric).update(own)

        return take_back

    def as_data(self, frozen: Any) -> dict[str, Any]:
        collections, shown, place = frozen
        return {
            "results": [{key: _described(own) for key, own in each.items()} for each in collections],
            "shown": [{name: _plain(value) for name, value in each.items()} for each in shown],
            "place": place,
        }

    def load(self, state: dict[str, Any]) -> None:
        connector, device = self._connector, self._trainer.strategy.root_device
        for name, shown in zip(_SHOWN, state["shown"], strict=True):
            setattr(connector, name, {key: _plain(value, device) for key, value in shown.items()})
        vars(connector).update(state["place"])
        for collection, saved in zip(self._collections, state["results"], strict=True):
            known = dict(collection)
            collection.clear()
            collection.dataloader_idx = None
            for key, described in saved.items():
                if (metric := known[key] if key in known else self._made(described)) is not None:
                    vars(metric).update({name: _plain(value, device) for name, value in described["moving"].items()})
                    collection[key] = metric

    def _made(self, described: dict[str, Any]) -> Any:
        trainer, results = self._trainer, self._trainer._package.results
        meta = results._Metadata(**described["meta"])
        meta.sync = results._Sync(fn=trainer.strategy.reduce, **described["sync"])
        metric = results._ResultMetric(meta, described["is_tensor"])
        if not metric.is_tensor:
            metric.value = dict(trainer.lightning_module.named_modules()).get(meta.metric_attribute)
            if metric.value is None:  # The next `self.log` brings the object along.
                return None
        return metric.to(trainer.strategy.root_device) if metric.is_tensor else metric


def _described(own: dict[str, Any]) -> dict[str, Any]:
    meta = own["meta"]
    fields = {each.name: getattr(meta, each.name) for each in dataclasses.fields(meta) if each.name != "_sync"}
    moving = [name for name in _MOVING if name in own and (name != "value" or own["is_tensor"])]
    return {
        "meta": {**fields, "reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": own["is_tensor"],
        "moving": {name: _plain(own[name]) for name in moving},
    }


def _plain(value: Any, device: Any = None) -> Any:
    return value.detach().to(device or value.device, copy=True) if isinstance(value, Tensor) else value
