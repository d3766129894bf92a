"""Logging the optimizers' learning rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from stepwell.hooks import Callback
from stepwell.hooks.adapter import callbacks_of
from stepwell.loggers.plugin import Logging, steps_done
from stepwell.metrics import moments
from stepwell.metrics.scores import check_choice
from stepwell_runtime.api import Event, MisconfigurationException, Order, Runtime, fixed_name


class LearningRateMonitor(Callback):
    """Sends each parameter group's rate to the loggers, as "lr-Adam", "lr-Adam/pg2", or by its scheduler's `name`.

    `logging_interval` is "step" (every `log_every_n_steps`), "epoch", or `None` for each scheduler's own.
    """

    def __init__(
        self, logging_interval: str | None = None, log_momentum: bool = False, log_weight_decay: bool = False
    ) -> None:
        super().__init__()
        check_choice("logging_interval", logging_interval, "step", "epoch", None)
        self.logging_interval = logging_interval
        self.log_momentum, self.log_weight_decay = log_momentum, log_weight_decay
        #: Each rate that the present or the last `fit` logged, by name.
        self.lrs: dict[str, list[float]] = {}
        #: The number and the names of each line in `lrs`. `Logging` keeps the count, which so goes back with the logs.
        self._lines: list[tuple[int, tuple[str, ...]]] = []

    def subscribe(self, trainer: Runtime) -> None:
        if not moments.fitting(trainer) or trainer.fast_dev_run:
            return
        logging = trainer.require_plugin(Logging, self)
        if not logging.loggers and trainer.is_global_zero:
            raise MisconfigurationException(
                "LearningRateMonitor has no logger to write to. Give the trainer one, or leave the monitor out."
            )
        monitors = [each for each in callbacks_of(trainer) if isinstance(each, LearningRateMonitor)]
        self._writer = f"LearningRateMonitor#{monitors.index(self) if self in monitors else 0}"
        self.lrs, self._lines = {}, []
        # At `started`, the start hooks have made their changes, and no scheduler has moved on yet.
        handlers: dict[str, Any] = {"train.started": self._begin}
        if self.logging_interval != "step":
            handlers["train_epoch.started"] = self._before_epoch
        if self.logging_interval != "epoch" and logging.log_every_n_steps:
            handlers["train_batch.started"] = partial(self._before_batch, logging)
        moments.listen(trainer, Order.REPORT, handlers)

    @fixed_name("{cls}._begin")
    def _begin(self, event: Event) -> None:
        trainer = event.trainer
        if not trainer.resuming:
            self.lrs, self._lines = {}, []
        last = trainer.require_plugin(Logging, self).last_at(f"{self._writer}.lines")
        while self._lines and self._lines[-1][0] > last:
            for name in self._lines.pop()[1]:
                self.lrs[name].pop()
        self.lrs = {name: rates for name, rates in self.lrs.items() if rates}

    @fixed_name("{cls}._before_epoch")
    def _before_epoch(self, event: Event) -> None:
        # On the way to a saved place, the logs have each start already. One that is repeated, they have dropped.
        if not event.trainer.resuming:
            self._log(event.trainer, "epoch")

    @fixed_name("{cls}._before_batch")
    def _before_batch(self, logging: Logging, event: Event) -> None:
        trainer = event.trainer
        step = steps_done(trainer)
        in_a_window = trainer.optimization.accumulating and event.module.automatic_optimization
        if (step + 1) % logging.log_every_n_steps or in_a_window or trainer.resuming:
            return
        # An update that was skipped is tried again under the same number.
        if logging.first_at(step, self._writer):
            self._log(trainer, "step")

    def _log(self, trainer: Runtime, interval: str) -> None:
        rates, extras = {}, {}
        for name, group in self._groups(trainer, interval):
            if group.get("lr") is not None:
                rates[name] = float(group["lr"])
            if self.log_momentum:
                extras[f"{name}-momentum"] = float(group["betas"][0] if "betas" in group else group.get("momentum", 0))
            if self.log_weight_decay:
                extras[f"{name}-weight_decay"] = float(group.get("weight_decay", 0))
        if rates or extras:
            trainer.require_plugin(Logging, self).write({**rates, **extras}, steps_done(trainer))
        self.log_dict({**rates, **extras}, logger=False, batch_size=1)
        logging, writer = trainer.require_plugin(Logging, self), f"{self._writer}.lines"
        logging.first_at(line := logging.last_at(writer) + 1, writer)
        self._lines.append((line, tuple(rates)))
        for name, rate in rates.items():
            self.lrs.setdefault(name, []).append(rate)

    def _groups(self, trainer: Runtime, interval: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The parameter groups to log now. They are named each time, because fine-tuning adds groups as it goes."""
        seen: Counter[str] = Counter()
        for index, optimizer in enumerate(trainer.optimizers):
            configs = [each for each in trainer.lr_scheduler_configs if each.optimizer_idx == index]
            name = next((each.name for each in configs if each.name), f"lr-{type(optimizer).__name__}")
            name = _numbered(name, seen)
            if self.logging_interval is None and interval not in ([each.interval for each in configs] or ["step"]):
                continue
            for number, group in enumerate(optimizer.param_groups, 1):
                if len(optimizer.param_groups) == 1 and "name" not in group:
                    yield name, group
                else:
                    yield _numbered(f"{name}/{group.get('name', f'pg{number}')}", seen), group


def _numbered(name: str, seen: Counter[str]) -> str:
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}-{seen[name] - 1}"
