"""The built-in machines: each one's name, its event, and what one pass of it is."""

from __future__ import annotations

from typing import NamedTuple

from stepwell_runtime import events
from stepwell_runtime.bus import Bus


class Word(NamedTuple):
    name: str
    event_type: type[events.Event]
    one_pass: str


#: The machines of a run as a whole. A resume runs them again from the start.
PHASES = (
    Word("run", events.RunEvent, "one call of `fit`, `validate`, `test` or `predict`, with set-up and teardown"),
    Word("setup", events.Event, "`prepare_data` and `setup` of the data module and the module"),
    Word("prepare_data", events.Event, "the calls of `prepare_data`, inside `setup`"),
    Word("place", events.Event, "moving and wrapping the module, which a strategy does"),
    Word("configure_optimizers", events.Event, "making optimizers and schedulers; only in `fit`"),
    Word("load_data", events.Event, "asking for the run's loaders"),
    Word("prepare_loader", events.LoaderEvent, "one loader that was just asked for, and can still be replaced"),
    Word("restore", events.Event, "putting back a saved state, which a checkpoint plugin does"),
    Word("sanity_check", events.Event, "the short validation before training, which leaves no trace"),
    Word("teardown", events.Event, "ending a run, on every way out"),
)


def _stage(name: str) -> tuple[Word, ...]:
    return (
        Word(name, events.Event, f"a pass over all {name} loaders"),
        Word(f"{name}_loader", events.LoaderEvent, f"one {name} loader"),
        Word(f"{name}_batch", events.BatchEvent, f"one {name} batch"),
    )


#: The machines of the loops. A resume re-enters those that were open.
STEPS = (
    Word("train", events.Event, "all the training of a `fit`"),
    Word("train_epoch", events.LoaderEvent, "an epoch, with its validation"),
    Word("train_batch", events.BatchEvent, "a training batch, with its step schedulers"),
    Word("training_batch_loop", events.Event, "the `TrainingBatchLoop`'s part in a batch"),
    Word("optimizer_loop", events.Event, "the turns of all of a batch's optimizers"),
    Word("manual_optimization", events.Event, "a batch's `training_step` under manual optimization"),
    *_stage("validation"),
    *_stage("test"),
    *_stage("predict"),
    Word("fetch", events.FetchEvent, "waiting for a loader's next batch"),
    Word("optimizer_step", events.OptimizerEvent, "one optimizer's step, with its closure inside"),
    Word("closure", events.ClosureEvent, "`forward`, `zero_grad` and `backward` for one optimizer"),
    Word("forward", events.ForwardEvent, "one call of the module's `*_step`"),
    Word("zero_grad", events.OptimizerEvent, "clearing one optimizer's gradients"),
    Word("backward", events.BackwardEvent, "one backward pass"),
    Word("scheduler_step", events.SchedulerEvent, "one scheduler's step"),
)

_ABOUT_A_BATCH = (events.BatchEvent, events.FetchEvent, events.OptimizerEvent)


def declare(bus: Bus, batch_fields: events.Fields) -> None:
    """Makes the built-in machines. Those that work on a batch share `batch_fields`."""
    for word in (*PHASES, *STEPS):
        shared = issubclass(word.event_type, _ABOUT_A_BATCH)
        machine = bus.machine(word.name, word.event_type, batch_fields if shared else None)
        machine.resumable = word in STEPS
    bus.declare("log", events.LogEvent)
    bus.declare("inexact", events.InexactEvent)
    bus.declare("leaving", events.LeavingEvent)
    bus.declare("clip", events.OptimizerEvent)
