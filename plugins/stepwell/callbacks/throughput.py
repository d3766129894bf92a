"""Counting samples and tokens, and ending training when its budget of tokens is spent."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from stepwell.events import Event, ForwardEvent
from stepwell.hooks import Callback
from stepwell.loggers.plugin import Logging, steps_done
from stepwell.metrics import moments
from stepwell.metrics.sizes import batch_size
from stepwell_runtime.api import (
    STEP_ENDS,
    MisconfigurationException,
    Order,
    Runtime,
    fixed_name,
    limits,
    loss_weight_of,
)

log = logging.getLogger("stepwell")


class Throughput(Callback):
    """Logs "samples" and "tokens" so far, and "samples_per_second" and "tokens_per_second", over all ranks.

    Args:
        max_tokens: training stops after the update that reaches this many.
        tokens: `tokens(batch)` counts a batch's tokens. By default they are the step's "loss_weight".
        samples: `samples(batch)` counts its samples. By default, the length of its first tensor.
    """

    def __init__(
        self,
        max_tokens: int | float | None = None,
        *,
        tokens: Callable[[Any], int | Tensor] | None = None,
        samples: Callable[[Any], int | Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.max_tokens = None if max_tokens is None else limits.whole_number("max_tokens", max_tokens, 1, ", or None")
        for name, function in {"tokens": tokens, "samples": samples}.items():
            if not (function is None or callable(function)):
                raise MisconfigurationException(f"{name}={function!r} can't be called. Give a function of the batch.")
        self._tokens_in, self._samples_in = tokens, samples or batch_size
        #: Samples and tokens: of the batches that are done, and of each part of the one in hand, which may be repeated.
        self._done = torch.zeros(2, dtype=torch.long, device="cpu")
        self._in_hand: list[Tensor] = []
        #: The time and the counts that the next rates are measured from.
        self._since = 0.0, 0, 0

    @property
    def samples(self) -> int:
        """The samples that all ranks have trained on, those before a resume included."""
        return int(self._done[0])

    @property
    def tokens(self) -> int:
        """The same for tokens."""
        return int(self._done[1])

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1, "done": self._done, "in_hand": list(self._in_hand)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._done, self._in_hand = state_dict["done"], list(state_dict["in_hand"])

    def subscribe(self, trainer: Runtime) -> None:
        if moments.fitting(trainer):
            starts = dict.fromkeys(("train.started", "resumed", "validation.completed"), self._restart_clock)
            moments.listen(trainer, Order.PLACE, {"forward.processed": self._count, "train_batch.processed": self._add})
            moments.listen(trainer, Order.REPORT, {**starts, **dict.fromkeys(STEP_ENDS, self._report)})
            if self.max_tokens is not None:
                moments.listen(trainer, Order.DECIDE, dict.fromkeys(("train.started", *STEP_ENDS), self._check))

    @fixed_name("{cls}._count")
    def _count(self, event: ForwardEvent) -> None:
        """The ranks add up here, inside the step, since a resume repeats that on all of them or on none."""
        if event.stage != "train":
            return
        trainer, device = event.trainer, event.module.device
        tokens = loss_weight_of(event.outputs, device) if self._tokens_in is None else self._tokens_in(event.batch)
        if tokens is None and event.outputs is not None and self.max_tokens is not None:
            raise MisconfigurationException(
                f"Throughput(max_tokens={self.max_tokens}) has no tokens to count. Have training_step return "
                "{'loss': loss, 'loss_weight': count}, or give tokens=, a function of the batch."
            )
        counts = torch.zeros(2, dtype=torch.long, device=device)
        counts[0], counts[1] = self._samples_in(event.batch), 0 if tokens is None else tokens
        earlier_parts = 0 if trainer.parts is None else trainer.parts.index
        self._in_hand = [*self._in_hand[:earlier_parts], trainer.ranks.sum(counts)]

    @fixed_name("{cls}._add")
    def _add(self, event: Event) -> None:
        device = event.module.device
        self._done, self._in_hand = sum((each.to(device) for each in self._in_hand), self._done.to(device)), []

    @fixed_name("{cls}._check")
    def _check(self, event: Event) -> None:
        trainer = event.trainer
        assert self.max_tokens is not None
        if not (trainer.should_stop or trainer.optimization.accumulating) and self.tokens >= self.max_tokens:
            trainer.should_stop = True
            if trainer.is_global_zero:
                log.info("The budget of %s tokens is spent. Stopping.", f"{self.max_tokens:,}")

    @fixed_name("{cls}._restart_clock")
    def _restart_clock(self, event: Event) -> None:
        samples, tokens = self.samples, self.tokens  # Reading them waits for the device, so the clock comes after.
        self._since = perf_counter(), samples, tokens

    @fixed_name("{cls}._report")
    def _report(self, event: Event) -> None:
        trainer = event.trainer
        loggers = trainer.find_plugin(Logging)
        if loggers is None or not loggers.log_every_n_steps or trainer.optimization.accumulating:
            return
        step = steps_done(trainer)
        if step % loggers.log_every_n_steps or not loggers.first_at(step, self.state_key):
            return
        began, *before = self._since
        self._restart_clock(event)
        now, *counts = self._since
        line: dict[str, float] = {}
        for name, count, earlier in zip(("samples", "tokens"), counts, before, strict=True):
            if count:
                line[name] = float(count)
            if count > earlier:
                line[f"{name}_per_second"] = (count - earlier) / (now - began)
        loggers.write_now(line)
