"""What the loops over one loader have in common: fetching a batch, and passing it through its machine."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from stepwell_runtime.data.feed import Feed
from stepwell_runtime.data.source import END
from stepwell_runtime.loops.loop import Loop
from stepwell_runtime.machine import Machine
from stepwell_runtime.progress import BatchProgress
from stepwell_runtime.subscription import Order
from stepwell_runtime.visibility import internal


class LoaderLoop(Loop):
    """One `advance` is one batch."""

    #: "train", "validation", "test" or "predict".
    stage: str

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
    def feed(self) -> Feed:
        return self._runtime.data.feeds[self.stage][self.dataloader_idx]

    def reset(self) -> None:
        self._batch_machine = self.machine.bus.machines[self.stage + "_batch"]
        self._fetch_machine = self.machine.bus.machines["fetch"]
        self._batch_machine.count_in(self.batch_progress)
        if self.restarting:
            self._batch_machine.forget_attempt(self.batch_progress)
        else:
            self.batch_progress.restart()
            self._batch_over = False
        fields = self.machine.fields
        fields.dataloader_idx, fields.stage = self.dataloader_idx, self.stage
        if self._runtime.running:
            fields.loader = self._runtime.data.loader(self.stage, self.dataloader_idx)

    def on_run_start(self) -> None:
        runtime, cut = self._runtime, self._batch_machine.cut
        feed = runtime.data.substitute(self.stage, self.dataloader_idx, self.machine.fields.loader)
        wanted_again = cut is not None and cut["reached"] == "completed" and not cut["durable"]
        feed.start(runtime.current_epoch, self.batch_progress.current.completed - wanted_again, runtime.tracker.watched)
        self._size = feed.limit

    def advance(self) -> None:
        if self._batch_over:
            return
        runtime, progress = self._runtime, self.batch_progress
        fields, machine = runtime.fields, self._batch_machine
        stage = fields.stage = self.stage
        index = fields.dataloader_idx = self.dataloader_idx
        feed = runtime.data.feeds[stage][index]
        if machine.cut is not None and machine.worked:
            self._go_on(machine, feed)
        else:
            fields.batch_idx = progress.current.completed
            if self._fetch(feed):
                self._outputs = fields.outputs = machine.begin(self._take_batch)
                runtime.tracker.unit = None
                machine.finish()
            else:
                self._end_without_batch()
        feed.release()
        self._batch_over = True
        self._outputs = fields.batch = fields.outputs = fields.loss = None

    def on_advance_end(self) -> None:
        self._batch_over = False

    @abstractmethod
    def _work_on(self, batch: Any, batch_idx: int) -> Any:
        """Does the work of a batch, and returns its outputs."""

    def _end_without_batch(self) -> None:
        """Called if the data has ended unannounced, as it does when its length is too long."""

    def _take_batch(self) -> Any:
        fields = self._runtime.fields
        self.batch_progress.is_last_batch = fields.is_last_batch
        return self._work_on(fields.batch, fields.batch_idx)

    def _fetch(self, feed: Feed) -> bool:
        fields, fetch = self._runtime.fields, self._fetch_machine
        fields.is_last_batch = False
        batch, fields.is_last_batch = fetch.begin(feed.next)
        fields.batch = None if batch is END else batch
        fetch.finish()
        self.batch_progress.is_last_batch = fields.is_last_batch
        return batch is not END and not (fields.batch is None and batch is not None and fields.is_last_batch)

    def _go_on(self, machine: Machine, feed: Feed) -> None:
        """Finishes a batch whose work was done. It is fetched and placed again for those yet to hear of it."""
        assert machine.cut is not None
        runtime, completed = self._runtime, machine.cut["reached"] == "completed"
        fields, is_last_batch = runtime.fields, self.batch_progress.is_last_batch
        fields.batch_idx = self.batch_progress.current.completed - completed
        if not (completed and machine.cut["durable"]):
            self._fetch(feed)
            machine.repeat_ready(before_order=Order.USER)
        fields.outputs = self._outputs
        fields.is_last_batch = self.batch_progress.is_last_batch = is_last_batch
        machine.go_on(runtime.tracker.reentered)

    def position(self) -> dict[str, Any]:
        return {**super().position(), "batch_over": self._batch_over, "outputs": self._outputs}

    def seek(self, position: dict[str, Any]) -> None:
        super().seek(position)
        self._batch_over, self._outputs = position["batch_over"], position["outputs"]
