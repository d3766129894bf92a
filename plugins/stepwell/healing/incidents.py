"""The record of what was healed, and every place where it is told."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from stepwell.events import Event
from stepwell.plugin import STEP_ENDS, Order, Runtime, TrainerFn, fixed_name
from stepwell_runtime.api import Sender

log = logging.getLogger("stepwell")

Incident = dict[str, Any]


class BudgetSpentError(RuntimeError):
    """A healing plugin has reached its limit. The message lists what was tried."""


class IncidentEvent(Event[Sender]):
    """An `incident` is new to this rank, or its action has changed. `text` is its warning."""

    __slots__ = ()
    incident: dict[str, Any]
    text: str


class Incidents:
    """Keeps `trainer.incidents`. A healing plugin gets it with `runtime.require_plugin(Incidents, add=True)`."""

    keep_on_rewind = True

    def __init__(self) -> None:
        #: Replaced, never changed, since restore points and other threads hold it.
        self.records: list[Incident] = []
        self._summed_up = 0
        self._unlogged = False

    def attach(self, runtime: Runtime) -> None:
        self._runtime = runtime
        runtime.bus.declare("incident", IncidentEvent)
        on = partial(runtime.on, order=Order.REPORT, durable=True)
        for signal in ("rewound", "train_epoch.completed", "train.completed"):
            on(signal, self._share)
        for stage in ("validation", "test", "predict"):
            on(f"{stage}.completed", self._share, when=_outside_a_fit)
        on("teardown.ready", self._log)
        on("teardown.completed", self._sum_up)

    def record(self, kind: str, action: str, detail: str, *, warn: bool = True, **place: Any) -> Incident:
        """Adds an incident, and warns of it. One rank may call it alone: the others learn of it by the epoch's end.

        `detail` says what happened, as a sentence. `place` gives `batch_idx` and `sample_indices`, may add other
        plain values, and may replace `epoch`, `global_step` and `rank`, which are otherwise the present ones.
        """
        runtime = self._runtime
        incident = {
            "kind": kind,
            "epoch": runtime.current_epoch,
            "batch_idx": None,
            "global_step": runtime.global_step,
            "sample_indices": None,
            "rank": runtime.global_rank,
            **place,
            "action": action,
            "detail": detail,
        }
        self.records = [*self.records, incident]
        self._log_soon()
        self._announce(incident)
        if warn:
            self._warn(incident)
        return incident

    def amend(self, incident: Incident, *, warn: bool = False, **changes: Any) -> Incident:
        """Changes an incident, such as its `action` when the first didn't help. It warns only if asked to."""
        changed = {**incident, **changes}
        self.records = [changed if each == incident else each for each in self.records]
        if changed["action"] != incident["action"]:
            self._announce(changed)
        if warn:
            self._warn(changed)
        elif self._runtime.is_global_zero and self._describe(changed) != self._describe(incident):
            log.info("%s", self._describe(changed))
        return changed

    def _announce(self, incident: Incident) -> None:
        self._runtime.bus.send("incident", incident=dict(incident), text=self._describe(incident))

    def of(self, *kinds: str) -> list[Incident]:
        """The incidents of these kinds, which is what a budget counts."""
        return [each for each in self.records if each["kind"] in kinds]

    def budget_spent(self, reason: str, *kinds: str) -> BudgetSpentError:
        """The error to raise: `reason`, which names the limit and the way out, and the incidents of these kinds."""
        tried = "".join(f"\n  {self._describe(each)}" for each in self.of(*kinds))
        return BudgetSpentError(f"{reason}{' What was tried:' if tried else ''}{tried}")

    def lines(self) -> list[str]:
        """A line of text for each incident. Safe in any thread."""
        return [self._describe(each) for each in self.records]

    def _warn(self, incident: Incident) -> None:
        # `warnings.warn` shows a text only once, and a script's next fit may meet the same fault at the same place.
        warnings.warn_explicit(self._describe(incident), UserWarning, "stepwell.healing", 0, module=__name__)

    def _describe(self, incident: Incident) -> str:
        place = f"Epoch {incident['epoch']}"
        if incident["batch_idx"] is not None:
            place += f", batch {incident['batch_idx']}"
        place += f", step {incident['global_step']}"
        if self._runtime.world_size > 1 and incident["rank"] is not None:
            place += f", rank {incident['rank']}"
        return f"{place}: {incident['detail']} ({incident['kind']}: {incident['action']})"

    @fixed_name("Incidents._share")
    def _share(self, event: Event) -> None:
        if self._runtime.world_size > 1:
            for rank, theirs in enumerate(self._runtime.ranks.exchange(self.records, "the incidents")):
                self._merge(theirs, rank)
        if self.records and event.name == "rewound":
            self._log_soon()  # The logs have gone back too.

    def _merge(self, others: Iterable[Incident], rank: int | None = None) -> None:
        """Adds what is new. Of two accounts of one incident, that of the rank which had it counts."""
        known = {_identity(each): at for at, each in enumerate(self.records)}
        records = list(self.records)
        for each in others:
            if (at := known.get(_identity(each))) is None:
                records.append(dict(each))
                if rank is not None:
                    self._announce(each)
            elif each["rank"] == rank != self._runtime.global_rank:
                records[at] = each
        if len(records) > len(self.records) and rank is not None:
            self._log_soon()
        self.records = records if rank is None else sorted(records, key=lambda each: each["global_step"])

    def _log_soon(self) -> None:
        """Not at once, since a rewind would take the row back, and the incident may be a logger's own."""
        if not self._unlogged:
            self._unlogged = True
            for signal in STEP_ENDS:
                self._runtime.on(signal, self._log, order=Order.REPORT, durable=True, this_run=True, once=True)

    @fixed_name("Incidents._log")
    def _log(self, event: Event) -> None:
        for plugin in self._runtime.plugins if self._unlogged else ():
            if hasattr(plugin, "write_now"):  # `Logging`, or what stands for it under Lightning's trainer.
                plugin.write_now({"incidents": float(len(self.records))})
        self._unlogged = False

    def _sum_up(self, event: Event) -> None:
        if len(self.records) > self._summed_up and self._runtime.is_global_zero:
            counts = Counter(f"{each['kind']} ({each['action']})" for each in self.records)
            log.warning(
                "Incidents: %s. Batches skipped: %d. trainer.incidents and trainer.skipped_batches list them.",
                ", ".join(f"{count} {what}" for what, count in counts.items()),
                len(self._runtime.skipped_batches),
            )
        self._summed_up = len(self.records)

    def state_dict(self) -> dict[str, Any]:
        return {"records": self.records}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._merge(state["records"])


def _outside_a_fit(event: Event) -> bool:
    return event.trainer.state.fn is not TrainerFn.FITTING


def _identity(incident: Incident) -> tuple[Any, ...]:
    return tuple(map(incident.get, ("kind", "epoch", "batch_idx", "global_step", "rank", "stage", "source")))
