"""Read by type checkers, and never run. Each must find fault with the lines marked `wrong`, and with no others."""

from datetime import timedelta

import stepwell as sw
import stepwell.lightning
from stepwell.checkpoints import CheckpointEvent
from stepwell.events import BatchEvent, Event, LoaderEvent


class Model(sw.Module):
    pass


class OwnEvent(Event):
    score: float


def any_event(event: Event) -> None: ...
def batch(event: BatchEvent) -> None: ...
def loader(event: LoaderEvent) -> None: ...
def own(event: OwnEvent) -> None: ...
def saved(event: CheckpointEvent) -> None: ...
def needs_a_trainer(event: BatchEvent[sw.Trainer]) -> None: ...
def needs_the_model(model: Model) -> None: ...
def two_arguments(trainer: sw.Trainer, event: Event) -> None: ...


def of_a_runtime(runtime: sw.Runtime) -> None:
    runtime.on("train_batch.completed", lambda event: event.batch_idx + 1).remove()
    runtime.on("train_batch.completed", lambda event: event.trainer.global_step + 1)
    runtime.on("train_batch.completed", batch)
    runtime.on("train_batch.completed", lambda event: event.trainer.callback_metrics)  # wrong
    runtime.on("train_batch.completed", needs_a_trainer)  # wrong
    runtime.on("train_batch.completed", loader)  # wrong


def of_a_trainer(trainer: sw.Trainer, pattern: str) -> None:
    trainer.on("train_batch.completed", lambda event: event.trainer.callback_metrics["loss"])
    trainer.on("train_batch.completed", lambda event: event.module.global_step + 1)
    trainer.on("train_batch.completed", lambda event: needs_the_model(event.module))
    trainer.on("train_batch.completed", lambda event: event.module.layer.weight.grad.norm())
    trainer.on("train_batch.completed", needs_a_trainer, every=timedelta(minutes=1), background=True)
    trainer.on("train_batch.completed", any_event, order=sw.Order.REPORT, when=lambda event: event.is_last_batch)
    trainer.on("checkpoint.completed", saved)
    trainer.on("train_batch.completed", lambda event: event.batch_index)  # wrong
    trainer.on("train_batch.*", lambda event: event.loader)  # wrong
    trainer.on("train_batch.completed", lambda event: event.trainer.global_steps)  # wrong
    trainer.on("train_batch.completed", lambda event: event.module.global_step.upper())  # wrong
    trainer.on("train_batch.completed", batch, when=lambda event: event.updating)  # wrong
    trainer.on("train_batch.completed", loader)  # wrong
    trainer.on("train_batch.completed", two_arguments)  # wrong
    trainer.on("checkpoint.completed", batch)  # wrong
    trainer.on("incident", lambda event: event.batch)  # wrong
    trainer.on("train_batch.completed", batch, evry=2)  # wrong
    trainer.on("train_batch.completed", batch, every=0.5)  # wrong
    trainer.on("*.failed", any_event, on_error="ignore")  # wrong

    trainer.on("*_batch.completed", batch)
    trainer.on("*_batch.completed", lambda event: event.batch_idx)
    trainer.on("own.completed", own)
    trainer.on("own.completed", lambda event: event.score)
    trainer.on(pattern, batch)
    for name in ("train_batch.completed", "skip.completed"):
        trainer.on(name, lambda event: event.batch_idx)

    @trainer.on("train_epoch.completed")
    @trainer.on("train_batch.completed", every="100 steps", on_error="warn")
    async def stacked(event: Event[sw.Trainer]) -> None:
        print(event.trainer.callback_metrics)
        print(event.trainer.callback_metric)  # wrong

    @trainer.on("own.completed")
    def decorated_own(event: OwnEvent) -> None: ...

    @trainer.on("train_epoch.completed")  # wrong
    def decorated(event: BatchEvent) -> None: ...


def of_lightnings(trainer: stepwell.lightning.Trainer) -> None:
    trainer.on("train_batch.completed", lambda event: event.trainer.callback_metrics["loss"])
    trainer.on("checkpoint.completed", saved)
    trainer.on("train_batch.completed", lambda event: event.trainer.callback_metric)  # wrong
    trainer.on("train_batch.completed", loader)  # wrong
    trainer.on("train_batch.completed", batch, evry=2)  # wrong
