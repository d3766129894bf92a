"""`log` and `log_dict`, which only send the signal "log"."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from stepwell.metrics.options import checked_batch_size, log_options
from stepwell.metrics.torchmetric import is_collection
from stepwell_runtime.api import MisconfigurationException, never_compiled

#: Lightning's options that we lack. Each is accepted at its default, which asks for nothing.
_UNSUPPORTED = {
    "enable_graph": "A logged value keeps no graph. Leave it out.",
    "sync_dist_group": "A value is reduced over all processes or none. Leave it out.",
    "sync_dist_op": "Give reduce_fx instead.",
    "tbptt_reduce_fx": "Batches are never split. Leave it out.",
    "tbptt_pad_token": "Batches are never split. Leave it out.",
}


def _refuse(key: str, /, **options: Any) -> None:
    for option, value in options.items():
        if option not in _UNSUPPORTED:
            raise TypeError(f"self.log() got an unexpected keyword argument {option!r}.")
        if value is not None:
            raise MisconfigurationException(
                f"self.log({key!r}) was given {option}={value!r}, which isn't supported. {_UNSUPPORTED[option]}"
            )


class LogMethods:
    """The logging methods of `Module`."""

    @never_compiled
    def log(
        self: Any,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
        **unsupported: Any,
    ) -> None:
        """Records a number, a tensor of one element, or a torchmetrics `Metric`.

        Args:
            prog_bar: show it in the progress bar.
            logger: send it to the loggers, as is the default.
            on_step: record this step's value. The default in a training batch.
            on_epoch: reduce the values of the epoch. The default everywhere else.
            reduce_fx: "mean", which is weighted by batch size, "sum", "max" or "min".
            sync_dist: reduce over the processes too: over those that log this name.
            add_dataloader_idx: with several loaders, add "/dataloader_idx_<n>" to the name.
            batch_size: the weight in the mean. By default, the length of the batch's first tensor.
            metric_attribute: never needed, since a `Metric` is found wherever the module keeps it.
            rank_zero_only: only one process logs this value, so not even a `Metric` is reduced over processes.
        """
        if enable_graph or sync_dist_group is not None or unsupported:
            _refuse(name, enable_graph=enable_graph or None, sync_dist_group=sync_dist_group, **unsupported)
        if batch_size is not None and type(batch_size) is not int:
            batch_size = checked_batch_size(batch_size)
        options = log_options(
            prog_bar, logger, on_step, on_epoch, reduce_fx, sync_dist, add_dataloader_idx, batch_size, rank_zero_only
        )
        trainer = self._trainer
        if trainer is None or trainer.state.fn is None:
            warnings.warn(f"self.log({name!r}) was called outside a run, so nothing is recorded.", stacklevel=2)
            return
        trainer.bus.namespace["log"].announce((name, value, options))

    @never_compiled
    def log_dict(self, dictionary: Mapping[str, Any] | Any, *args: Any, **options: Any) -> None:
        """Calls `log`, with the same options, for each item of a dict or a torchmetrics `MetricCollection`."""
        if isinstance(dictionary, Mapping):
            items = dictionary.items()
        elif is_collection(dictionary):
            items = dictionary.items(copy_state=False)
        else:
            raise MisconfigurationException(
                f"log_dict was given a {type(dictionary).__name__}. Give a dict of names and values, or use self.log."
            )
        for name, value in items:
            self.log(name, value, *args, **options)
