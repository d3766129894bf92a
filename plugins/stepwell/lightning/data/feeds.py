"""`runtime.data`. Lightning asks for the loaders, and their positions are saved with its counters."""

from __future__ import annotations

from typing import Any

from stepwell.lightning.data.feed import Feed
from stepwell.lightning.data.followed import FollowedFeed, TrainingFeed
from stepwell_runtime.api import STAGES, RunData, TrainerFn

_HOLDERS = {TrainerFn.VALIDATING: "validate_loop", TrainerFn.TESTING: "test_loop", TrainerFn.PREDICTING: "predict_loop"}


class Feeds(RunData):
    """One feed for each stage of the present run."""

    feeds: dict[str, list[Any]]
    _runtime: Any

    def __init__(self, runtime: Any) -> None:
        super().__init__(runtime)
        #: The feeds of the present `fit`, by stage.
        self.followed: dict[str, Any] = {}

    def begin_run(self, given: dict[str, Any]) -> None:
        runtime, fn = self._runtime, self._runtime.state.fn
        if fn is TrainerFn.FITTING:
            self.followed = {
                "train": TrainingFeed(runtime, "fit_loop", "train"),
                "validation": FollowedFeed(runtime, "fit_loop.epoch_loop.val_loop", "validation"),
            }
            self.feeds = {stage: [feed] for stage, feed in self.followed.items()}
        else:
            self.feeds = {STAGES[fn]: [Feed(runtime, _HOLDERS[fn])]}

    def share(self, other: Feeds) -> None:
        """For a trial inside a run, which reads the same holders."""
        self.begin_run({})
        self.feeds.update({stage: [feed] for stage, feed in other.followed.items() if stage in self.followed})

    def add_generators(self, stage: str, loaders: list[Any]) -> None:
        self._add_generators(f"{stage}.0", loaders)

    def load(self, stage: str) -> list[Any]:
        return self.feeds.get(stage, [])

    def loader(self, stage: str, index: int) -> Any:
        return self.feeds[stage][0].loader

    def sizes(self, stage: str) -> list[int | float]:
        if stage not in self.feeds or (holder := self.feeds[stage][0].holder)._combined_loader is None:
            return []
        return [holder.max_batches] if stage == "train" else list(getattr(holder, "_max_batches", holder.max_batches))

    def obstacles(self) -> list[str]:
        return [reason for feed in self.followed.values() for reason in feed.obstacles()]

    def position(self, batch_done: bool) -> dict[str, Any]:
        return {}

    def seek(self, position: dict[str, Any]) -> None:
        pass

    def rewind(self) -> None:
        pass

    def close(self) -> None:
        """Lightning ends the workers."""
        self.followed = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "feeds": {}, "followed": {}}
