"""The built-in machines: each one's name, its event, and what one pass of it is."""

from __future__ import annotations

from typing import NamedTuple

from stepwell_runtime.bus import events
from stepwell_runtime.bus.bus import Bus
from stepwell_runtime.fsm.machine import Kind


class MachineSpec(NamedTuple):
    name: str
    kind: Kind
    event_type: type[events.Event]
    one_pass: str


#: The machines of a run as a whole. A resume runs them again from the start.
PHASES = (
    MachineSpec("run", "phase", events.RunEvent, "one call of `fit`, `validate`, `test` or `predict`"),
    MachineSpec("setup", "phase", events.Event, "`prepare_data` and `setup` of the data module and the module"),
    MachineSpec("prepare_data", "phase", events.Event, "the calls of `prepare_data`, inside `setup`"),
    MachineSpec("place", "phase", events.Event, "moving and wrapping the module, which a strategy does"),
    MachineSpec("configure_optimizers", "phase", events.Event, "making optimizers and schedulers; only in `fit`"),
    MachineSpec("load_data", "phase", events.Event, "asking for the run's loaders"),
    MachineSpec(
        "prepare_loader", "phase", events.LoaderEvent, "one loader that was just asked for, and can still be replaced"
    ),
    MachineSpec("restore", "phase", events.RestoreEvent, "putting back a saved state, for a resume or a rewind"),
    MachineSpec("sanity_check", "phase", events.Event, "the short validation before training, which leaves no trace"),
    MachineSpec("teardown", "phase", events.Event, "ending a run, on every way out"),
)


def _stage(name: str) -> tuple[MachineSpec, ...]:
    return (
        MachineSpec(name, "loop", events.Event, f"a pass over all {name} loaders"),
        MachineSpec(f"{name}_loader", "loader", events.LoaderEvent, f"one {name} loader"),
        MachineSpec(f"{name}_batch", "batch", events.BatchEvent, f"one {name} batch"),
    )


#: The machines of the loops. A resume re-enters those that were open.
STEPS = (
    MachineSpec("train", "loop", events.Event, "all the training of a `fit`"),
    MachineSpec("train_epoch", "loader", events.LoaderEvent, "an epoch, with its validation"),
    MachineSpec("train_batch", "batch", events.BatchEvent, "a training batch, with its step schedulers"),
    MachineSpec("skip", "batch", events.SkipEvent, "passing over a batch, with the update if it ends a window"),
    MachineSpec(
        "update", "step", events.Event, "the end of an `advance` of your own loop in which an optimizer has stepped"
    ),
    MachineSpec("training_batch_loop", "loop", events.Event, "the `TrainingBatchLoop`'s part in a batch"),
    MachineSpec("optimizer_loop", "loop", events.Event, "the turns of all of a batch's optimizers"),
    MachineSpec("manual_optimization", "loop", events.Event, "a batch's `training_step` under manual optimization"),
    *_stage("validation"),
    *_stage("test"),
    *_stage("predict"),
    MachineSpec("fetch", "step", events.FetchEvent, "waiting for a loader's next batch"),
    MachineSpec("optimizer_step", "step", events.OptimizerEvent, "one optimizer's step, with its closure inside"),
    MachineSpec("closure", "step", events.ClosureEvent, "`forward`, `zero_grad` and `backward` for one optimizer"),
    MachineSpec("forward", "step", events.ForwardEvent, "one call of the module's `*_step`"),
    MachineSpec("zero_grad", "step", events.OptimizerEvent, "clearing one optimizer's gradients"),
    MachineSpec("backward", "step", events.BackwardEvent, "one backward pass"),
    MachineSpec("scheduler_step", "step", events.SchedulerEvent, "one scheduler's step"),
)

#: The signals after which training has gone a step further. Whatever acts every so many steps listens to all three.
STEP_ENDS = ("train_batch.completed", "skip.completed", "update.completed")
#: Those, and the ends of the other stages' batches: wherever a run can be held or ended in order.
BATCH_ENDS = (*STEP_ENDS, "validation_batch.completed", "test_batch.completed", "predict_batch.completed")

_ABOUT_A_BATCH = (events.SkipEvent, events.BatchEvent, events.FetchEvent, events.OptimizerEvent)


def declare(bus: Bus, batch_fields: events.Fields) -> None:
    """Makes the built-in machines. Those that work on a batch share `batch_fields`."""
    for spec in (*PHASES, *STEPS):
        shared = issubclass(spec.event_type, _ABOUT_A_BATCH)
        machine = bus.machine(spec.name, spec.event_type, batch_fields if shared else None)
        machine.kind = spec.kind
    bus.declare("log", events.LogEvent)
    bus.declare("inexact", events.InexactEvent)
    bus.declare("load_error", events.LoadErrorEvent)
    bus.declare("output_error", events.OutputErrorEvent)
    bus.declare("leaving", events.LeavingEvent)
    bus.declare("capture", events.RewindEvent)
    bus.declare("rewind", events.RewindEvent)
    bus.declare("going_back", events.RewindEvent)
    bus.declare("clip", events.OptimizerEvent)
