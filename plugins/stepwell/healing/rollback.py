"""The plugin that takes a run back to before a NaN or a loss spike."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from time import perf_counter
from typing import Any

from torch.nn.parameter import is_lazy

from stepwell.checkpoints import CheckpointEvent, Checkpoints, soundness
from stepwell.checkpoints.format import files
from stepwell.events import BatchEvent, Event, RestoreEvent
from stepwell.healing.attempts import ACCEPT, FAIL, REPEAT, Attempts
from stepwell.healing.incidents import Incidents
from stepwell.healing.points import Kept, Points
from stepwell.healing.watch import Fault, Place, Watch
from stepwell.loggers import Logging
from stepwell.loops import FitLoop, TrainingEpochLoop
from stepwell.orders import Slot
from stepwell.plugin import MisconfigurationException, Order, Runtime, fixed_name
from stepwell.recovery import Recovery
from stepwell_runtime.api import limits

_KINDS = ("non_finite", "loss_spike")
#: The most batches whose losses wait on a device, and the steps between two looks of ranks that log nothing.
_MOST_UNREAD = 1000
_RANKS_LOOK_EVERY = 50


class RollBack:
    """Goes back when a loss, a gradient or a weight isn't finite, or the loss spikes. It repeats first, then skips.

    Args:
        spike_factor: a spike is a rise of this many times the largest usual one. `None` looks for none.
        reach: the most steps before the culprit whose batches may be skipped, and the fewest between two points.
        max_in_a_row: the most batches in a row that are skipped for faults of their own.
        max_incidents: the budget of the whole run.
        max_memory: the bytes of host memory that the points of one process may take. Larger ones go to files.
        time_share: the share of the run's time to spend on taking points.
    """

    def __init__(
        self,
        *,
        spike_factor: float | None = 10.0,
        reach: int = 32,
        max_in_a_row: int = 8,
        max_incidents: int = 100,
        max_memory: int = 4 * 2**30,
        time_share: float = 0.003,
    ) -> None:
        if not (spike_factor is None or (isinstance(spike_factor, int | float) and spike_factor > 1)):
            raise MisconfigurationException(f"{spike_factor=} is not allowed. Give a number above 1, or None.")
        if not (isinstance(time_share, int | float) and 0 < time_share <= 1):
            raise MisconfigurationException(f"{time_share=} is not allowed. Give a number above 0, and at most 1.")
        self.spike_factor, self.time_share = spike_factor, time_share
        self.reach = limits.whole_number("reach", reach, 0)
        self.max_in_a_row = limits.whole_number("max_in_a_row", max_in_a_row, 1)
        self.max_incidents = limits.whole_number("max_incidents", max_incidents, 0)
        self.max_memory = limits.whole_number("max_memory", max_memory, 0)
        self._attempts: Attempts | None = None
        #: The batches since the oldest point, each with its step.
        self._trained: list[tuple[Place, int]] = []
        self._given_back: set[Place] = set()
        self._began = self._unchecked = self._rewinding = False
        self._look_every = 0
        self._point_due = 0.0

    def attach(self, runtime: Runtime) -> None:
        runtime.require_plugin(Recovery, self)
        checkpoints = runtime.require_plugin(Checkpoints, self)
        self._runtime, self._incidents = runtime, runtime.require_plugin(Incidents, add=True)
        self._watch = Watch(runtime, self.spike_factor)
        self._points = Points(runtime, checkpoints, self.max_memory)
        soundness.declare_due(runtime)
        on = partial(runtime.on, order=Slot.BEFORE_PLACE, durable=True)
        on("train.started", self._begin_training)
        on("configure_optimizers.completed", self._check_loops)
        on("train_batch.processed", self._after_batch)
        for signal in ("validation.ready", "train_epoch.processed", "checkpoint_due"):
            on(signal, self._check)
        on("train_batch.failed", self._explain_failure)
        on("checkpoint.processed", self._mark_checkpoint, order=Order.REPORT)
        on("checkpoint.ready", self._read)
        on("restore.completed", self._follow_rewind)
        on("train.processed", self._end_training)
        on("teardown.completed", self._release)

    def _check_loops(self, event: Event) -> None:
        runtime = self._runtime
        if not (runtime.has_loop(FitLoop) and runtime.has_loop(TrainingEpochLoop)):
            warnings.warn(
                "RollBack watches the batches of FitLoop and TrainingEpochLoop, and this run has loops of its own in "
                "their place, so no NaN or spike is healed. Subclass those two, or call capture and rewind yourself.",
                stacklevel=1,
            )

    # Points.

    @fixed_name("RollBack._begin_training")
    def _begin_training(self, event: Event) -> None:
        rewinding, self._rewinding = self._rewinding, False
        if not (rewinding and self._points.kept):
            if not (rewinding or event.resumed or self._runtime.global_step):
                self._attempts = None
                self._watch.load_state_dict({"histories": {}, "fault": None})
            self._points.kept = []
            self._once("train_batch.ready", self._take_first_point, Slot.BEFORE_PLACE)

    def _once(self, signal: str, handler: Callable[[Any], None], order: int) -> None:
        self._runtime.on(signal, handler, order=order, once=True, durable=True, this_run=True)

    @fixed_name("RollBack._take_first_point")
    def _take_first_point(self, event: BatchEvent) -> None:
        runtime = self._runtime
        if self._points.kept:
            return
        if not runtime.machine("train_batch").total.completed and any(map(is_lazy, runtime.module.parameters())):
            # Layers that have got their shapes can't be made lazy again.
            self._once("train_batch.ready", self._take_first_point, Slot.BEFORE_PLACE)
            return
        logging = runtime.find_plugin(Logging)
        # A step that writes a line waits for the device anyway.
        every = logging.log_every_n_steps if logging is not None and logging.loggers else 0
        if runtime.world_size > 1:
            every = runtime.ranks.broadcast(every) or _RANKS_LOOK_EVERY
        self._look_every = every
        self._began, self._trained = True, []
        self._points.clear()
        self._watch.begin()
        self._brief_the_watch()
        self._take((runtime.current_epoch, event.batch_idx), [])

    @fixed_name("RollBack._take_point")
    def _take_point(self, event: BatchEvent) -> None:
        # While healing, the older point is still needed for widening.
        keeping = self._points.kept[-1:] if self._attempts is None else self._points.kept[:1]
        self._take((self._runtime.current_epoch, event.batch_idx + 1), keeping)

    def _take(self, place: Place, keeping: list[Kept]) -> None:
        began = perf_counter()
        self._points.take(place, keeping)
        self._point_due = began + (perf_counter() - began) / self.time_share
        self._trained = [each for each in self._trained if each[0] >= self._points.kept[0].place]

    def _wants_point(self) -> bool:
        runtime, attempts = self._runtime, self._attempts
        steps = runtime.global_step - self._points.kept[-1].step
        if runtime.optimization.accumulating:
            return False
        if attempts is None:
            return steps >= max(self.reach, 1) and perf_counter() >= self._point_due
        # A point just before the culprit spares the later attempts the way there.
        return attempts.stage == REPEAT and steps > 1 and runtime.global_step == attempts.culprit.step

    def _follow_rewind(self, event: RestoreEvent) -> None:
        """Anybody may have asked for it."""
        runtime = self._runtime
        self._rewinding = event.point is not None
        if not self._rewinding:
            return
        while self._given_back:  # Loading the point has listed them again.
            runtime.unskip_batch(*self._given_back.pop())
        place = runtime.current_epoch, runtime.machine("train_batch").progress.current.completed
        self._points.drop_after(place)
        self._trained = [each for each in self._trained if each[0] < place]

    # Looking.

    @fixed_name("RollBack._after_batch")
    def _after_batch(self, event: BatchEvent) -> None:
        runtime, watch = self._runtime, self._watch
        if not self._points.kept:  # A resume is finishing this batch, which other ranks may have finished.
            watch.release()
            return
        watch.end_batch(event)
        self._trained.append(watch.last)
        self._unchecked = True
        if self._attempts is not None:
            self._note_samples(self._attempts, event)
        if self._attempts is not None or watch.reads_at_once or self._is_time_to_look(event):
            wants_point = self._wants_point()
            if runtime.world_size > 1:
                wants_point = any(runtime.ranks.exchange(wants_point, "whether to take a point"))
            self._look(whole=wants_point or self._attempts is not None)
            if self._attempts is not None and self._attempts.note_clean(*watch.last):
                self._close(self._attempts)
            if wants_point:
                self._once("train_batch.completed", self._take_point, Slot.AGREE + 1)

    def _is_time_to_look(self, event: BatchEvent) -> bool:
        runtime, every = self._runtime, self._look_every
        batches = runtime.machine("train_batch").total.processed
        if runtime.world_size == 1 and (runtime.suspension is not None or self._wants_point()):
            return True
        if not batches % _MOST_UNREAD:
            return True
        if not event.module.automatic_optimization:
            return bool(every) and not batches % every
        vetoed = not runtime.optimization.stepped  # Whoever vetoes an update has waited for the device.
        return self._watch.updating and (vetoed or (every > 0 and not runtime.global_step % every))

    @fixed_name("RollBack._check")
    def _check(self, event: Event) -> None:
        if self._unchecked and self._points.kept and not self._runtime.resuming:
            self._look(whole=True)

    def _look(self, whole: bool) -> None:
        """Returns only if no rank has a fault."""
        runtime = self._runtime
        own = self._watch.check_state() if whole else self._watch.read()
        self._unchecked = self._unchecked and not whole
        faults = [own] if runtime.world_size == 1 else runtime.ranks.exchange(own, "looking for faults")
        if any(faults):
            self._go_back(_first(faults), now=True)

    def _explain_failure(self, event: BatchEvent) -> None:
        """A NaN that is yet to be read can make a later step raise, as when it is given to a distribution."""
        runtime = self._runtime
        alone = runtime.world_size == 1 and not runtime.terminate_on_nan
        doubtful = alone and self._unchecked and self._points.kept and isinstance(event.exception, Exception)
        if doubtful and (fault := self._watch.check_state()):
            self._go_back(_first([fault]), now=False)

    def _read(self, event: Event) -> None:
        self._watch.read()

    def _mark_checkpoint(self, event: CheckpointEvent) -> None:
        """For saves that can't be put off, such as the auto-save. `ckpt_path="auto"` then passes over the file."""
        if event.path is not None and (fault := self._watch.fault) is not None:
            header = event.checkpoint[files.HEADER]
            header["torn"] = header.get("torn") or f"step {fault.step} had gone wrong, and was yet to be rolled back"

    # Healing.

    def _go_back(self, fault: Fault, now: bool) -> None:
        runtime, attempts = self._runtime, self._attempts
        if attempts is not None and not attempts.owns(fault):
            self._close(attempts)
            attempts = None
        if attempts is None:
            incident = self._incidents.record(fault.kind, "healing", fault.detail, warn=False, **self._where(fault))
            attempts = self._attempts = Attempts([fault], incident)
            before = []
        else:
            before = attempts.skipped
            attempts.note_fault(fault, self._trained, self.reach, self.max_in_a_row)
        if spent := len(self._incidents.of(*_KINDS)) + len(attempts.faults[1:]) > self.max_incidents:
            attempts.stage, attempts.skipped = FAIL, []
        # A resumed run can't change what lies before its checkpoint.
        oldest = self._points.kept[0].place
        attempts.earlier = [each for each in attempts.earlier if each[0] >= oldest]
        attempts.skipped = [each for each in before if each < oldest] + [p for p in attempts.skipped if p >= oldest]
        for place in {*before} - {*attempts.skipped}:
            runtime.unskip_batch(*place)
        for place in attempts.skipped:
            runtime.skip_batch(*place)
        self._points.drop_after(max(oldest, min({fault.place} | ({*before} ^ {*attempts.skipped}))))
        if attempts.stage == FAIL:
            self._close(attempts)
            self._once("rewound", partial(self._give_up, spent), Order.REPORT + 1)
        self._unchecked = False
        self._brief_the_watch()
        kept = self._points.kept[-1]
        self._given_back = {*kept.skipped} - {*runtime.skipped_batches}
        runtime.rewind(kept.point, now=now)

    def _brief_the_watch(self) -> None:
        attempts = self._attempts
        accepted = [each for each in self._incidents.of(*_KINDS) if each["action"] == "accepted"]
        self._watch.new_levels = {(each["epoch"], each["batch_idx"]) for each in accepted}
        if attempts is not None and attempts.stage == ACCEPT:
            self._watch.new_levels.add(attempts.culprit.place)
        self._watch.subscribe(thorough=attempts is not None)

    def _note_samples(self, attempts: Attempts, event: BatchEvent) -> None:
        """When a batch is repeated, since by the time that its fault is first seen it may be long gone."""
        for fault in attempts.faults:
            if fault.place == self._watch.last[0]:
                fault.sample_indices = self._runtime.ranks.exchange(event.sample_indices, "the samples")[fault.ranks[0]]

    def _close(self, attempts: Attempts) -> None:
        self._attempts, warn = None, self._runtime.is_global_zero
        for fault in attempts.faults:
            if (outcome := attempts.outcome(fault)) is None:
                continue
            action, detail = outcome[0], f"{fault.detail} {outcome[1]}"
            warn = warn and action != "failed"
            if fault is attempts.culprit:
                changes = {"kind": fault.kind, "action": action, "detail": detail, **self._where(fault)}
                self._incidents.amend(attempts.incident, warn=warn, **changes)
            else:
                self._incidents.record(fault.kind, action, detail, warn=warn, **self._where(fault))
        self._brief_the_watch()

    def _where(self, fault: Fault) -> dict[str, Any]:
        # What all of several ranks see has come through their shared gradients, and points at none of them.
        shared = len(fault.ranks) == self._runtime.world_size > 1
        return {
            "epoch": fault.place[0],
            "batch_idx": fault.place[1],
            "global_step": fault.step,
            "sample_indices": fault.sample_indices,
            "rank": None if shared else fault.ranks[0],
        }

    def _give_up(self, spent: bool, event: Event) -> None:
        reason = (
            f"RollBack has met more than max_incidents={self.max_incidents} faults. Find their cause, or raise it."
            if spent
            else f"RollBack can't get past a fault by skipping up to reach={self.reach} steps before it, "
            f"or max_in_a_row={self.max_in_a_row} from it on. Lower the learning rate, or look for the cause with "
            "detect_anomaly=True."
        )
        step = self._runtime.global_step
        raise self._incidents.budget_spent(f"{reason} The run has gone back to step {step}.", *_KINDS)

    @fixed_name("RollBack._end_training")
    def _end_training(self, event: Event) -> None:
        if self._attempts is not None:
            self._close(self._attempts)

    def _release(self, event: Event) -> None:
        self._points.clear()
        self._watch.end()
        self._began = self._unchecked = False
        self._trained, self._watch.fault = [], None

    # Saving.

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        """Nothing is copied for a restore point, since a loss that is counted twice does no harm."""
        return self.state_dict

    def state_dict(self) -> dict[str, Any]:
        attempts = self._attempts and asdict(self._attempts)
        return {"watch": self._watch.state_dict(), "attempts": attempts, "token": self._points.token}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watch.load_state_dict(state["watch"])
        if not self._began:  # A rewind takes back what was seen, but not what was tried.
            saved, self._points.token = state["attempts"], state["token"]
            self._attempts = saved and Attempts(**{**saved, "faults": [Fault(**each) for each in saved["faults"]]})


def _first(of_each_rank: list[Fault | None]) -> Fault:
    """The earliest fault, with the ranks that had it."""
    keys = [None if each is None else (each.place, each.symptom) for each in of_each_rank]
    earliest = min(filter(None, keys))
    ranks = [rank for rank, key in enumerate(keys) if key == earliest]
    fault = of_each_rank[ranks[0]]
    assert fault is not None
    return replace(fault, ranks=ranks)
