"""What the loops over one loader have in common: fetching a batch, and passing it through its machine."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from stepwell_runtime.bus.subscription import Order
from stepwell_runtime.data.divider import Place, divide
from stepwell_runtime.data.reader import END, Failure
from stepwell_runtime.data.stream import BatchStream
from stepwell_runtime.fsm.progress import BatchProgress
from stepwell_runtime.loops.loop import Loop
from stepwell_runtime.visibility import internal


class LoaderLoop(Loop):
    """One `advance` is one batch."""

    #: "train", "validation", "test" or "predict".
    stage: str
    _SAVED: ClassVar[tuple[str, ...]] = ("_batch_over", "_outputs")

    def __init__(self) -> None:
        super().__init__()
        self.batch_progress = BatchProgress()
        self.dataloader_idx = 0
        self._size: int | float = 0
        #: Whether the batch of this advance, if there was one, has been completed.
        self._batch_over = False
        #: The outputs of the batch in hand, once they are final.
        self._outputs: Any = None

    @property
    def ended(self) -> bool:
        """Whether the loader has run out, or its limit is reached."""
        return self.batch_progress.is_last_batch or self.batch_progress.current.completed >= self._size

    @property
    @internal
    def feed(self) -> BatchStream:
        return self._runtime.data.feeds[self.stage][self.dataloader_idx]

    def reset(self) -> None:
        self._batch_machine = self.machine.bus.machines[self.stage + "_batch"]
        self._fetch_machine = self.machine.bus.machines["fetch"]
        self._batch_machine.count_in(self.batch_progress, self.restarting)
        if not self.restarting:
            self.batch_progress.restart()
            self._batch_over = False
        fields = self.machine.fields
        fields.dataloader_idx, fields.stage = self.dataloader_idx, self.stage
        if self._runtime.running:
            fields.loader = self._runtime.data.loader(self.stage, self.dataloader_idx)

    def on_run_start(self) -> None:
        runtime, machine = self._runtime, self._batch_machine
        feed = runtime.data.substitute(self.stage, self.dataloader_idx, self.machine.fields.loader)
        taken = machine.index if self._batch_is_wanted else self.batch_progress.current.completed
        place, repeatable = self._place(taken), runtime.bus.resume_state.keeps_restore_points
        index = feed.start(runtime.current_epoch, taken, repeatable, partial(divide, runtime, feed, self.stage, place))
        self._size = feed.limit
        if index != taken:
            self._renumber(taken + place.begun, index + place.begun)

    def _place(self, taken: int) -> Place:
        bus = self._runtime.bus
        unit = None if bus.resume_state.target is None else bus.resume_state.target["unit"]
        # A unit of this loop, or of one around it, lasts until something in the batch is committed.
        repeats = unit is not None and unit.removesuffix(".advance") in (each.name for each in bus.open_machines)
        repeats = repeats and not self._batch_over
        begun = self._batch_machine.interrupted_pass is not None and self._batch_is_wanted and not repeats
        return Place(taken, begun, self.batch_progress.is_last_batch and not repeats)

    def _renumber(self, before: int, now: int) -> None:
        """The samples of the `before` batches that are done or begun would fill `now` of the present ones."""
        current = self.batch_progress.current
        current.load_state_dict({state: count + now - before for state, count in current.state_dict().items()})

    def advance(self) -> None:
        if self._batch_over:
            return
        runtime, machine = self._runtime, self._batch_machine
        fields = runtime.fields
        stage = fields.stage = self.stage
        index = fields.dataloader_idx = self.dataloader_idx
        feed = runtime.data.feeds[stage][index]
        if machine.work_was_done:
            self._finish_interrupted_batch(feed)
        else:
            fields.batch_idx = self.batch_progress.current.completed
            self._run_batch(feed)
        machine.commit()
        feed.release()
        self._batch_over = True
        self._outputs = fields.batch = fields.outputs = fields.loss = fields.sample_indices = None

    def _run_batch(self, feed: BatchStream) -> None:
        if not self._fetch(feed.next):
            self._end_without_batch()
            return
        if feed.passed_over_error:
            self._pass_over(feed)
            return
        machine = self._batch_machine
        outputs = machine.begin(self._take_batch)
        machine.commit()
        self._outputs = self._runtime.fields.outputs = outputs
        machine.finish()

    def on_advance_end(self) -> None:
        self._batch_over = False

    @abstractmethod
    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        """Does the work of a batch, and returns its outputs."""

    def _end_without_batch(self) -> None:
        """Called if the data has ended unannounced, as it does when its length is too long."""

    def _pass_over(self, feed: BatchStream) -> None:
        """Called in the place of the work for a batch that is skipped, which only training does."""

    def _take_batch(self) -> Any:
        fields = self._runtime.fields
        self.batch_progress.is_last_batch = fields.is_last_batch
        return self._work_on(fields.batch, fields.batch_idx)

    def _fetch(self, take: Callable[..., tuple[Any, bool]]) -> bool:
        fields, fetch = self._runtime.fields, self._fetch_machine
        fields.is_last_batch, fields.sample_indices = False, None
        batch, was_last = fetch.begin(self._take, take, fields.batch_idx)
        fields.batch, fields.is_last_batch = None if batch is END else batch, was_last
        fetch.finish()
        is_last = self.batch_progress.is_last_batch = fields.is_last_batch
        taken_away = is_last and fields.batch is None and (batch is not None or not was_last)
        return batch is not END and not taken_away

    def _take(self, take: Callable[..., tuple[Any, bool]], batch_idx: int) -> tuple[Any, bool]:
        runtime = self._runtime
        fields, feed = runtime.fields, runtime.data.feeds[self.stage][self.dataloader_idx]
        skipping_next = self.stage == "train" and (runtime.current_epoch, batch_idx + 1) in runtime.skips
        try:
            return take(skipping_next=skipping_next, ask=self._ask)
        finally:
            fields.sample_indices, fields.batch_idx = feed.indices, batch_idx + feed.failed_ahead

    def _ask(self, failure: Failure, ahead: bool) -> tuple[Any, bool]:
        """Lets subscribers skip or replace a batch that has raised, so that the loader needn't be read again."""
        runtime = self._runtime
        if not runtime.bus.subscribers("load_error"):
            return failure, False
        index = runtime.fields.batch_idx + ahead
        replaceable = failure.loader is self.feed.loader
        event = runtime.bus.send(
            "load_error",
            error=failure.error,
            stage=self.stage,
            batch_idx=index,
            loader=failure.loader,
            indices=failure.indices and failure.indices(),
            ends_loader=failure.ends_loader,
            replaceable=replaceable,
        )
        if replaceable and event.batch is not None:
            return event.batch, False
        # A batch that had been begun before an interruption is skipped only by way of a rewind.
        fresh = ahead or self._batch_machine.interrupted_pass is None
        return failure, fresh and self.stage == "train" and (runtime.current_epoch, index) in runtime.skips

    @property
    def _batch_is_wanted(self) -> bool:
        """False if the interrupted batch was completed, and only durable handlers have yet to hear of that."""
        interrupted = self._batch_machine.interrupted_pass
        return interrupted is None or not (interrupted.reached == "completed" and interrupted.durable)

    def _finish_interrupted_batch(self, feed: BatchStream) -> None:
        """Its work was done. It is fetched and placed again for those who have yet to hear of it."""
        fields, machine, is_last_batch = self._runtime.fields, self._batch_machine, self.batch_progress.is_last_batch
        fields.batch_idx = machine.index
        if self._batch_is_wanted:
            self._fetch(feed.next)
            machine.repeat_ready(before_order=Order.USER)
        fields.outputs = self._outputs
        fields.is_last_batch = self.batch_progress.is_last_batch = is_last_batch
        machine.resume()
