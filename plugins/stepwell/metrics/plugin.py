"""The subscriber that turns calls of `self.log` into step values and epoch values."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from stepwell.metrics import ranks, torchmetric
from stepwell.metrics.ledger import CallbackMetrics, Ledger, Sum, plain_sums, reduced, sums_from
from stepwell.metrics.options import LogOptions
from stepwell.metrics.parts import LoggedInParts
from stepwell.metrics.reading import ReadingEvent, as_floats
from stepwell.metrics.routes import BAR, LOGGER, LogSite, Route, route
from stepwell.metrics.scopes import TRAINING_BATCH, site_of
from stepwell.metrics.sizes import batch_size, doubt_about_size
from stepwell.metrics.steps import SyncedSteps
from stepwell.metrics.torchmetric import MetricObjects, Snapshot
from stepwell.metrics.values import Scalar, scalar
from stepwell.orders import Slot
from stepwell_runtime.api import (
    Event,
    LogEvent,
    MisconfigurationException,
    Order,
    RunEvent,
    Runtime,
    SchedulerEvent,
    TrainerFn,
    fixed_name,
    internal,
)

_VERSION = 1
#: A name that is logged in several of these belongs to the first.
_SOURCES = ("train_batch", "validation", "train_epoch")

#: What an epoch that was cut short had gathered, kept for the fit that finishes it.
_Parked = tuple[dict[str, Sum], dict[str, Snapshot]]


class Metrics:
    """Gathers what is logged. It feeds plateau schedulers, and gives `validate` and `test` their results."""

    def __init__(self) -> None:
        self._trainer = cast(Runtime, None)  # Until `attach`.
        #: Training's ledger outlasts its run, since a later `fit` goes on from it. `_ledger` is the one in use.
        self._ledger = self._fit_ledger = Ledger()
        self._parked: _Parked | None = None
        self._objects = MetricObjects()
        self._before_sanity_check: dict[str, Snapshot] = {}
        self._routes: dict[tuple[Any, ...], tuple[LogOptions, Route]] = {}
        self._results: dict[str, tuple[Scalar, int | None]] = {}
        self._loader_count = 0
        #: Whether this run has warned of a batch's size.
        self._doubted = False
        #: What was last fetched for a logger or a progress bar, and so is known without asking a device.
        self._fetched: dict[str, float] = {}
        #: What was assigned to `callback_metrics` in this run and isn't a number. Checkpoints don't keep it.
        self._other: dict[str, Any] = {}
        #: For each name that a `fit` has logged, the machine in whose passes it gets its values.
        self._sources: dict[str, str] = {}
        #: There during a run with several ranks.
        self._synced: SyncedSteps | None = None

    def attach(self, runtime: Runtime) -> None:
        runtime.bus.declare("reading", ReadingEvent)
        self._trainer, self._train_batch = runtime, runtime.bus.machines["train_batch"]
        on = partial(runtime.on, durable=True)
        on("log", self._record, order=Order.PLACE)
        on("run.ready", self._begin_run, order=Slot.BEFORE_PLACE)
        on("place.ready", self._find_objects, order=Slot.BEFORE_PLACE)
        on("train.ready", self._begin_training, order=Slot.BEFORE_PLACE)
        on("sanity_check.ready", self._begin_sanity_check, order=Slot.BEFORE_PLACE)
        for state in ("completed", "failed", "suspended"):
            on(f"sanity_check.{state}", self._end_sanity_check, order=Slot.AFTER_REPORT)
        for scope in ("train_epoch", "validation", "test"):
            on(f"{scope}.ready", self._begin_pass, order=Slot.BEFORE_PLACE)
            # After the end hooks, which may still use the Metric objects, and again for what is logged later.
            on(f"{scope}.processed", self._end_pass, order=Slot.BEFORE_DECIDE)
            on(f"{scope}.completed", self._end_pass, order=Slot.BEFORE_DECIDE)
        on("train_epoch.started", self._unpark, order=Order.REPORT)
        on("train_epoch.processed", self._park, order=Slot.BEFORE_PLACE)
        on("scheduler_step.ready", self._feed_scheduler, order=Order.PLACE)
        on("teardown.completed", self._leave_device, order=Order.REPORT)
        on("run.processed", self._give_results, order=Order.PLACE)

    # Reading.

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """Every logged value as it is now. While a pass is open, its epoch values are those so far."""
        return CallbackMetrics({**self._other, **self._as_tensors(self._current(0))}, self._assign)

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """The latest of the values that are meant for the loggers."""
        return self._as_tensors({key: value for key, (value, shown) in self._ledger.values.items() if shown & LOGGER})

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The values that were logged with `prog_bar=True`."""
        shown = {key: float(value) for key, value in self._current(BAR).items()}
        self._fetched.update(shown)
        return shown

    def glance(self) -> dict[str, float]:
        """The latest values that are known on the host. Safe in any thread: it computes nothing and never waits."""
        ledger = self._ledger
        fetched = self._fetched.copy()
        values = {key: value for key, (value, _) in ledger.values.copy().items()}
        for way, total, weight, name in ledger.sums.copy().values():
            if way.epoch_key is not None and name is None:
                values[way.epoch_key] = reduced(way, total, weight) if type(total) is float else None
        known = {key: value if type(value) is float else fetched.get(key) for key, value in values.items()}
        return {key: value for key, value in known.items() if value is not None}

    @internal
    def take_line(self, training_step: bool = False) -> dict[str, float]:
        """What the loggers have yet to get, from training steps or from anywhere else. Each value is given once."""
        waiting = self._ledger.step_line if training_step else self._ledger.line
        if not waiting:
            return {}
        line = as_floats(self._trainer, waiting)
        waiting.clear()
        self._fetched.update(line)
        return line

    @internal
    def watch(self, values: dict[str, Any], monitor: str, watcher: object, name: str) -> tuple[dict[str, Any], bool]:
        """`values` as all ranks agree on them, and whether `monitor` was logged since the watcher `name` last asked."""
        flag = f"{monitor} is new to {name}"
        if monitor in values:
            values = {**values, flag: name not in self._ledger.counted.get(monitor, ())}
            self._ledger.count(monitor, name)
        # The flag travels with the value, so that both are those of the same rank.
        values = dict(ranks.agreed(self._trainer, values, monitor, watcher))
        return values, values.pop(flag, True)

    @internal
    def source_of(self, key: str) -> str | None:
        """Whether `key` is logged in each "train_batch", "validation" or "train_epoch". `None` until it has been."""
        return self._sources.get(key)

    def _note_source(self, *keys: str | None) -> None:
        if self._trainer is None or self._trainer.state.fn is not TrainerFn.FITTING:
            return
        machines = self._trainer.bus.machines
        if source := next((name for name in _SOURCES if machines[name].is_open), None):
            for key in filter(None, keys):
                # The dict is replaced, since restore points share it.
                known = self._sources.get(key, source)
                self._sources = {**self._sources, key: min(known, source, key=_SOURCES.index)}

    def _current(self, audience: int) -> dict[str, Scalar]:
        values = {key: value for key, (value, shown) in self._ledger.values.items() if shown & audience == audience}
        for way, total, weight, name in self._ledger.sums.values():
            # A Metric can take minutes to compute, which is too long for a redraw.
            if way.epoch_key is None or way.shown & audience != audience or (name and audience):
                continue
            if name is None:
                value = reduced(way, total, weight)
            elif name in self._objects.by_name and (value := torchmetric.peek(self._objects.by_name[name])) is not None:
                value = scalar(way.epoch_key, value)
            else:
                continue
            values[way.epoch_key] = value
            if way.alias and not audience and self._trainer.bus.machines[way.scope].state == "processed":
                values[way.alias] = value
        return values

    def _as_tensors(self, values: dict[str, Scalar]) -> dict[str, Tensor]:
        double = self._trainer is not None and getattr(self._trainer.module, "dtype", None) is torch.float64
        dtype = torch.float64 if double else None
        return {key: torch.tensor(each, dtype=dtype) if type(each) is float else each for key, each in values.items()}

    def _assign(self, key: str, value: Any) -> None:
        self._ledger.renew(key)
        self._note_source(key)
        try:
            self._ledger.values[key] = (scalar(key, value), 0)
        except ValueError:
            self._ledger.values.pop(key, None)
            self._other[key] = value

    # Recording.

    def _record(self, event: LogEvent) -> None:
        if (parts := self._trainer.parts) is None or parts.index is None:
            self._record_value(*event.values)
        else:
            held = parts.when_done.setdefault(self, LoggedInParts(self._record_value))
            held.hold(*event.values, parts.index, parts.weights[parts.index])

    def _record_value(self, key: str, value: Any, options: LogOptions) -> None:
        training = self._train_batch.state == "started"
        place = TRAINING_BATCH if training else site_of(self._trainer, key, self._loader_count > 1)
        known = self._routes.get((key, place)) if type(key) is str else None
        way = known[1] if known is not None and known[0] is options else self._new_route(key, value, options, place)
        if self._ledger.counted:
            self._ledger.renew(way.step_key, way.epoch_key, way.alias)
        if type(value) is not float:
            if type(value) is not Tensor and torchmetric.is_metric(value):
                self._record_metric(key, value, way)
                return
            value = scalar(key, value)
        if way.step_key is not None:
            self._record_step(way, value)
            if way.sync and self._synced is not None:
                weight = options.batch_size
                self._synced.add(way, value, batch_size(self._trainer.fields.batch) if weight is None else weight)
        if way.epoch_key is None:
            return
        if not way.scope:
            self._settle_outside_a_pass((way, value, 1, None), value)
        elif (weight := options.batch_size) is not None:
            self._ledger.add(way, value, weight)
        else:
            self._ledger.add(way, value, batch_size(self._trainer.fields.batch) if place[1] == "batch" else 1)

    def _record_step(self, way: Route, value: Scalar) -> None:
        ledger = self._ledger
        key = way.step_key
        assert key is not None
        ledger.values[key] = (value, way.shown)
        if way.alias is not None:
            ledger.values[way.alias] = (value, 0)
        if way.shown & LOGGER:
            (ledger.step_line if way.scope == "train_epoch" else ledger.line)[key] = value

    def _settle_outside_a_pass(self, entry: Sum, value: Scalar | None) -> None:
        """With several ranks, this rank's value stands in until the next exchange."""
        if value is not None:
            self._ledger.settle(entry[0], value)
        if self._synced is not None and ranks.is_shared(entry):
            self._ledger.sums[entry[0].slot] = entry

    def _record_metric(self, key: str, metric: Any, way: Route) -> None:
        value = torchmetric.step_value(metric)
        if not way.scope:
            if self._synced is None:
                self._ledger.settle(way, scalar(key, metric.compute()))
            else:
                own = torchmetric.peek(metric)
                entry = (way, 0.0, 0, self._objects.name(metric, way.slot))
                self._settle_outside_a_pass(entry, None if own is None else scalar(key, own))
            return
        self._ledger.sums[way.slot] = (way, 0.0, 0, self._objects.name(metric, way.slot))
        if way.step_key is not None and value is not None:
            self._record_step(way, scalar(key, value))
        elif way.epoch_key is None:
            warnings.warn(
                f"The Metric logged as {key!r} has no value for this step. Call metric(...) instead of "
                "metric.update(...), or log it with on_epoch=True.",
                stacklevel=1,
            )

    def _new_route(self, key: str, value: Any, options: LogOptions, place: tuple[Any, ...]) -> Route:
        way = route(key, options, LogSite(*place))
        guessing = way.epoch_key and way.reduction == "mean" and options.batch_size is None and place[1] == "batch"
        if guessing and not (self._doubted or (key, place) in self._routes or torchmetric.is_metric(value)):
            batch = self._trainer.fields.batch
            if (reason := doubt_about_size(batch)) is not None:
                self._doubted = True
                warnings.warn(
                    f"The size of a batch is unclear ({reason}), so means such as that of {key!r} take it to be "
                    f"{batch_size(batch)}. Say which it is with self.log(..., batch_size=n).",
                    stacklevel=1,
                )
        if (key, place) not in self._routes or self._routes[key, place][1] != way:
            self._note_source(way.step_key, way.epoch_key, way.alias)
        self._routes[key, place] = (options, way)
        return way

    # Passes.

    def _begin_run(self, event: RunEvent) -> None:
        self._routes, self._results, self._fetched, self._other = {}, {}, {}, {}
        self._doubted = False
        if event.options.fn is TrainerFn.FITTING:
            self._ledger = self._fit_ledger
            self._sources = self._sources if self._trainer.global_step else {}
        elif event.options.fn is not TrainerFn.PREDICTING:
            self._ledger = Ledger()
        trainer, self._synced = self._trainer, None
        if trainer.world_size > 1:
            self._synced = SyncedSteps(trainer, self._record_step)
            for signal in ("train.started", "train.completed"):
                trainer.on(signal, self._end_pass, order=Slot.BEFORE_DECIDE, durable=True, this_run=True)

    def _find_objects(self, event: Event) -> None:
        self._objects.find(self._trainer)

    @fixed_name("{cls}._begin_training")
    def _begin_training(self, event: Event) -> None:
        if not (event.resumed or self._trainer.training_loop.epoch_progress.total.ready):
            self._discard("train_epoch")
            self._ledger = self._fit_ledger = Ledger()

    def _begin_sanity_check(self, event: Event) -> None:
        self._ledger, self._before_sanity_check = Ledger(), self._objects.snapshot()

    def _end_sanity_check(self, event: Event) -> None:
        self._discard("validation")
        self._objects.restore(self._before_sanity_check)
        self._ledger, self._before_sanity_check = self._fit_ledger, {}

    @fixed_name("{cls}._begin_pass")
    def _begin_pass(self, event: Event) -> None:
        if event.machine != "train_epoch":
            self._loader_count = len(self._trainer.data.sizes(event.machine))
        if not event.resumed:
            self._discard(event.machine)  # What a pass that failed has left.

    @fixed_name("{cls}._end_pass")
    def _end_pass(self, event: Event) -> None:
        ledger = self._ledger
        objects = self._objects.by_name
        settled = []
        sums = ledger.of(event.machine)
        if self._synced is not None:
            sums, computed = self._pool({**ledger.of(""), **sums}, event.name)
        for way, total, weight, name in sums.values():
            if way.epoch_key is None:
                continue
            if name is None:
                settled.append((way, reduced(way, total, weight)))
            elif self._synced is not None and name in computed and not way.own:
                settled.append((way, computed[name]))
            elif name in objects:
                value = objects[name].compute() if self._synced is None else torchmetric.compute_alone(objects[name])
                settled.append((way, scalar(way.epoch_key, value)))
        for way, value in settled:
            ledger.settle(way, value)
            if way.epoch_key is not None and ledger is not self._fit_ledger:
                self._results[way.epoch_key] = (value, way.loader)
        self._discard(event.machine, sums)
        if self._synced is not None:
            ledger.drop("")

    def _pool(self, sums: dict[str, Sum], label: str) -> tuple[dict[str, Sum], dict[str, Scalar]]:
        """`sums` with those that are shared made all ranks', and the values of the shared `Metric` objects."""
        strategy = self._trainer.ranks
        shared = ranks.pool(strategy, {slot: each for slot, each in sums.items() if ranks.is_shared(each)}, label)
        return {**sums, **shared}, ranks.compute_together(strategy, self._objects.by_name, shared.values())

    def _discard(self, scope: str, sums: dict[str, Sum] | None = None) -> None:
        for way, _, _, name in (sums or self._ledger.sums).values():
            if way.scope == scope and name in self._objects.by_name:
                torchmetric.reset(self._objects.by_name[name])
        self._ledger.drop(scope)

    @fixed_name("{cls}._park")
    def _park(self, event: Event) -> None:
        if getattr(self._trainer.training_loop.epoch_loop, "cut_short", False):
            self._parked = self._ledger.of("train_epoch"), self._objects.snapshot()

    @fixed_name("{cls}._unpark")
    def _unpark(self, event: Event) -> None:
        parked, self._parked = self._parked, None
        if parked is not None and event.resumed:
            self._ledger.drop("train_epoch")
            self._ledger.sums.update(parked[0])
            self._objects.restore(parked[1])

    @fixed_name("{cls}._feed_scheduler")
    def _feed_scheduler(self, event: SchedulerEvent) -> None:
        if (monitor := event.monitor) is None:
            return
        if self._synced is not None and self._train_batch.is_open:
            self._synced.reduce_now()
        value = self._current(0).get(monitor)
        own = self._as_tensors({} if value is None else {monitor: value})
        configs = self._trainer.optimization.schedulers
        index = next(index for index, each in enumerate(configs) if each.scheduler is event.scheduler)
        values, is_new = self.watch(own, monitor, event.scheduler, f"scheduler {index}")
        event.metric = values.get(monitor)
        event.skip_step = configs[index].reduce_on_plateau and not is_new

    def _leave_device(self, event: Event) -> None:
        self._ledger.load_state_dict(self._ledger.state_dict())
        if self._parked is not None:
            self._parked = sums_from(plain_sums(self._parked[0])), torchmetric.on_cpu(self._parked[1])
        self._results = {key: (float(value), loader) for key, (value, loader) in self._results.items()}
        self._objects.find(self._trainer)

    def _give_results(self, event: RunEvent) -> None:
        evaluated = event.options.fn in (TrainerFn.VALIDATING, TrainerFn.TESTING)
        if evaluated and isinstance(event.result, list) and all(each == {} for each in event.result):
            event.result = [
                {key: value for key, (value, loader) in self._results.items() if loader in (None, index)}
                for index in range(len(event.result))
            ]

    # Saving.

    @internal
    def evaluation_state(self) -> dict[str, Any] | None:
        """What the last run has logged, unless that was a `fit`, whose values are in `state_dict`."""
        return None if self._ledger is self._fit_ledger else self._ledger.state_dict()

    @internal
    def load_evaluation_state(self, state: dict[str, Any] | None) -> None:
        self._ledger = self._fit_ledger if state is None else Ledger()
        if state is not None:
            self._ledger.load_state_dict(state)

    def savepoint(self) -> Callable[[], None]:
        """A function that takes back, once, all that is logged from now on, and the updates of `Metric` objects."""
        ledger, objects = self._ledger, self._objects.snapshot()
        saved = Ledger(ledger.values.copy(), ledger.sums.copy(), ledger.step_line.copy(), ledger.line.copy())
        saved.counted = ledger.counted

        def take_back() -> None:
            vars(ledger).update(vars(saved))
            self._objects.restore(objects)

        return take_back

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        ledger, objects = self._fit_ledger, self._objects
        if self._ledger is not ledger and self._trainer.sanity_checking:
            snapshots = self._before_sanity_check
        else:
            snapshots = objects.snapshot() if objects.by_name else objects.by_name.copy()
        copies = ledger.values.copy(), ledger.sums.copy(), ledger.step_line.copy(), ledger.line.copy(), ledger.counted
        return partial(_state, copies, snapshots, self._parked, self._sources)

    def state_dict(self) -> dict[str, Any]:
        return self.freeze_state()()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != _VERSION:
            raise MisconfigurationException(
                f"The saved metrics have format {state.get('version')!r}, and this release reads {_VERSION}. "
                "Upgrade Stepwell."
            )
        if self._trainer is not None and self._trainer.state.fn not in (None, TrainerFn.FITTING):
            return  # An evaluation wants the weights, not half an epoch of training's metrics.
        self._fit_ledger.load_state_dict(state)
        self._sources = {**self._sources, **state.get("sources", {})}
        parked = state["parked"]
        self._parked = parked and (sums_from(parked["sums"]), parked["objects"])
        if self._trainer is not None:
            self._objects.find(self._trainer)
            self._objects.restore(state["objects"])


def _state(
    copies: tuple[Any, ...], objects: dict[str, Snapshot], parked: _Parked | None, sources: dict[str, str]
) -> dict[str, Any]:
    return {
        "version": _VERSION,
        "sources": dict(sources),
        **Ledger(*copies).state_dict(),
        "objects": torchmetric.on_cpu(objects),
        "parked": parked and {"sums": plain_sums(parked[0]), "objects": torchmetric.on_cpu(parked[1])},
    }
