"""The feeds of a `fit`, which know the way back to any batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from stepwell.lightning.data.feed import Feed
from stepwell.lightning.data.source import Source
from stepwell.lightning.data.stream import source_for
from stepwell_runtime.api import END, Failure, LoaderPosition, workers


class FollowedFeed(Feed):
    """Puts a `Source` between Lightning's fetcher and each loader. Between two passes, its position is theirs."""

    def __init__(self, runtime: Any, path: str, stage: str) -> None:
        super().__init__(runtime, path)
        self._stage, self._generators = stage, runtime.generators
        self.sources: list[Source] = []
        #: The epoch in which the loaders were last asked for, and the generators just before.
        self._asked: tuple[int, Any] | None = None
        self._asking: tuple[int, Any] | None = None
        self._lent: tuple[Any, list[Any]] | None = None
        self.sought: dict[str, Any] | None = None

    # Lightning asks for the loaders and opens them.

    def ask(self, setup_data: Callable[[], None]) -> None:
        self._asking = self._runtime.current_epoch, self._generators.read()
        try:
            setup_data()
        finally:
            self._asking = None
            self._take_back()

    def take_loaders(self) -> None:
        runtime, combined = self._runtime, self.holder._combined_loader
        if self._asking is None or not runtime.bus.machines["restore"].is_open:
            self.catch_up(within_pass=False)  # The same loaders may come again.
        machine, loaders = runtime.bus.machines["prepare_loader"], []
        for index, loader in enumerate(combined.flattened):
            machine.fields.loader, machine.fields.dataloader_idx, machine.fields.stage = loader, index, self._stage
            machine.run(bool)
            loaders.append(machine.fields.loader)
        machine.fields.loader = None
        if any(new is not old for new, old in zip(loaders, combined.flattened, strict=True)):
            combined.flattened = loaders
        known: dict[int, Any] = {id(each.loader): each for each in self.sources}
        self.sources = [
            known.pop(id(each), None) or source_for(each, self._generators, self._stage) for each in loaders
        ]
        self._asked = self._asking
        runtime.data.add_generators(self._stage, loaders)

    def open(self, lightnings: Callable[..., None], *args: Any) -> None:
        """Calls a method of Lightning's that may open the loaders."""
        self.catch_up(within_pass=False)
        self._lend()
        try:
            lightnings(*args)
        finally:
            self._take_back()

    def _lend(self) -> None:
        """The iterator that Lightning makes now keeps the sources. Everybody else goes on seeing the loaders."""
        combined = self.holder._combined_loader
        if self._lent is None and combined is not None:
            if [id(each.loader) for each in self.sources] != list(map(id, combined.flattened)):
                self.take_loaders()
            self._lent, combined._flattened = (combined, combined._flattened), list(self.sources)

    def _take_back(self) -> None:
        if self._lent is not None:
            self._lent[0]._flattened, self._lent = self._lent[1], None

    def end_epoch(self) -> None:
        for source in self.sources:
            source.end_pass()

    # The position.

    def position(self) -> dict[str, Any]:
        return self.sought or {"asked": self._asked, "places": self._places()}

    def _places(self) -> list[Any]:
        return [source.position(True) for source in self.sources]

    def seek(self, position: dict[str, Any]) -> None:
        """Asks for the loaders as the saved run last did. They are moved only when they are next used."""
        self.sought = None
        for source in self.sources:
            source.drop_pass()
            workers.shut_down(source.loader)
        if position["asked"] is None:
            self.holder._combined_loader, self.sources, self._asked = None, [], None
            return
        epoch, generators = position["asked"]
        if self._asked is None or self._asked[0] != epoch or self.holder._combined_loader is None:
            self._ask_as_in(epoch, generators)
        self.sought = position

    def _ask_as_in(self, epoch: int, generators: Any) -> None:
        trainer = self._runtime.trainer
        epochs, stage = trainer.fit_loop.epoch_progress.current, trainer.state.stage
        now, epochs.completed, self.holder._combined_loader = epochs.completed, epoch, None
        trainer.validating = self._stage == "validation"
        try:
            with self._generators.untouched():
                self._generators.write(generators)
                self.holder.setup_data()
        finally:
            epochs.completed, trainer.state.stage = now, stage

    def catch_up(self, within_pass: bool) -> None:
        position, self.sought = self.sought, None
        if position is not None:
            with self._generators.untouched():
                self._go_to(position["places"], within_pass)

    def _go_to(self, places: list[Any], within_pass: bool) -> None:
        for source, place in zip(self.sources, places, strict=False):
            if reason := source.seek(LoaderPosition(*place), within_pass):
                self._runtime.bus.signal("inexact").announce((reason,))

    def obstacles(self) -> list[str]:
        pairs = zip(self.sources, self.sought["places"] if self.sought else (), strict=False)
        return list(filter(None, (source.obstacle(LoaderPosition(*place)) for source, place in pairs)))


class TrainingFeed(FollowedFeed):
    """Its position may lie inside a pass. It is then a bookmark, and the fetches to make again from there.

    Those are of the batch in hand, and of the one that Lightning reads ahead from data without a length.
    """

    def __init__(self, runtime: Any, path: str, stage: str) -> None:
        super().__init__(runtime, path, stage)
        #: Whether the holder has begun this epoch, and whether a batch is fetched and not done with.
        self.in_epoch = self.in_hand = False
        #: Whether the batch in hand had been counted before the run was interrupted.
        self.repeating = False
        #: For the last fetches: the generators, the sources' places and the fetcher's. An opening has no last part.
        self._bookmarks: deque[tuple[Any, list[Any], Any]] = deque(maxlen=2)
        self._again: tuple[Any, bool] | None = None

    @property
    def batch_idx(self) -> int:
        """The index of the batch in hand, or else of the next."""
        if self.hands_out_iterator and not self.in_hand:
            return int(getattr(self.fetcher, "_batch_idx", self.fetcher.fetched))
        return int(self.holder.batch_idx + (not self.in_hand))

    def take_fetcher(self) -> None:
        if self._asking is not None:  # Since 2.1, Lightning opens the loaders as soon as it has asked for them.
            self._lend()
            for source in self.sources:
                source.end_pass()
                source.dormant = self._runtime.bus.machines["restore"].is_open
            self._bookmarks.clear()
            self._bookmarks.append((self._generators.read(), self._places(), None))

    def ask(self, setup_data: Callable[[], None]) -> None:
        try:
            super().ask(setup_data)
        finally:
            for source in self.sources:
                source.dormant = False

    def begin_epoch(self, on_run_start: Callable[[Any], None]) -> None:
        self.catch_up(within_pass=True)
        fetcher, self.in_epoch = self.holder._data_fetcher, True
        if self._runtime.trainer._package.version < (2, 1):
            fetcher.setup(self.holder._combined_loader)
        before = _iterator_of(self.holder)
        bookmark = self._generators.read(), [_after_pass(each) for each in self._places()], None
        self.open(on_run_start, fetcher)
        if _iterator_of(self.holder) is not before:
            self._bookmarks.clear()
            self._bookmarks.append(bookmark)

    def next(self, skipping_next: bool = False, ask: Any = None, skipping: bool = False) -> tuple[Any, bool]:
        if self.sought is not None:
            self.catch_up(within_pass=True)
        if self._again is not None:
            fetched, self._again = self._again, None
            return fetched
        self._bookmarks.append(self._bookmark(self._generators.read()))
        ahead = self.fetcher.length is None
        instead_of = partial(self._instead_of, skipping_next if ahead else skipping, ask, ahead)
        for source in self.sources:
            source.instead_of = instead_of
        try:
            fetched = super().next()
        finally:
            for source in self.sources:
                source.instead_of = None
            self.indices = self._indices() if self.fetcher.length is not None else None
        self.in_hand = fetched[0] is not END
        return fetched

    def _indices(self) -> Any:
        if len(self.sources) == 1:
            return self.sources[0].indices
        return partial(_listed, [source.indices for source in self.sources])

    def _instead_of(self, skipping: bool, ask: Any, ahead: bool, failure: Failure) -> Any:
        batch = failure
        if not skipping and ask is not None:
            batch, skipping = ask(failure, ahead)
        if type(batch) is not Failure:
            return batch
        if not skipping:
            raise failure.error
        self.passed_over_error = not ahead
        return None

    def next_or_nothing(self, skipping_next: bool = False, ask: Any = None) -> tuple[Any, bool]:
        """For a batch that will be passed over, whose fetch may as well fail."""
        return self.next(skipping_next, ask, skipping=True)

    def release(self) -> None:
        self.in_hand = self.repeating = self.passed_over_error = False
        self._taken, self._again = (None, 0, 0), None
        if self.sought is not None:
            self.sought = {**self.sought, "in_hand": False}

    def end_epoch(self) -> None:
        self.catch_up(within_pass=True)
        self.in_epoch = False
        if self._bookmarks and self._bookmarks[-1][2] is not None:
            self._bookmarks.clear()
            super().end_epoch()

    def _bookmark(self, generators: Any) -> tuple[Any, list[Any], Any]:
        fetcher, iterator = self.holder._data_fetcher, _iterator_of(self.holder)
        cursor = getattr(iterator, "_idx", 0), list(getattr(iterator, "_consumed", ())), fetcher.fetched, fetcher.done
        return generators, self._places(), (*cursor, len(getattr(fetcher, "batches", ())))

    def position(self) -> dict[str, Any]:
        if self.sought is not None:
            return self.sought
        position: dict[str, Any] = {
            "asked": self._asked,
            "in_epoch": self.in_epoch,
            "in_hand": self.in_hand,
            "cursor": None,
        }
        fetcher = self.holder._data_fetcher
        if not self._bookmarks or fetcher is None or _iterator_of(self.holder) is None:
            return {**position, "places": self._places(), "redo": None}
        count = hasattr(fetcher, "batches") and (fetcher.length is None) + self.in_hand
        redone = list(self._bookmarks)[-count:] if count else []
        _, position["places"], position["cursor"] = redone[0] if redone else self._bookmark(None)
        position["redo"], position["counted"] = [each[0] for each in redone], (fetcher.fetched, fetcher.done)
        return position

    def seek(self, position: dict[str, Any]) -> None:
        self._bookmarks.clear()
        super().seek(position)
        self.in_epoch, self.in_hand = position["in_epoch"], position["in_hand"]
        self.repeating, self._again = self.in_hand, None
        self._restore_samplers(position)
        if position["cursor"] is not None and self._runtime.trainer._package.version >= (2, 1):
            for source, place in zip(self.sources, position["places"], strict=False):
                source.open_early(LoaderPosition(*place))

    def _restore_samplers(self, position: dict[str, Any]) -> None:
        for source, place in zip(self.sources, position["places"], strict=False):
            source.restore_samplers(LoaderPosition(*place))

    def catch_up(self, within_pass: bool) -> None:
        position = self.sought
        if position is not None and position["in_epoch"]:  # The epoch's start hooks have run a second time.
            self._restore_samplers(position)
        if position is None or position["redo"] is None:
            super().catch_up(within_pass=False)
            return
        self.sought, fetcher, redo = None, self.holder._data_fetcher, list(position["redo"])
        fetcher.setup(self.holder._combined_loader)
        with self._generators.untouched():
            self._go_to(position["places"], within_pass=position["cursor"] is not None)
            if position["cursor"] is None:
                self._generators.write(redo.pop(0))
                self._bookmarks.append((self._generators.read(), position["places"], None))
                self.open(iter, fetcher)
            else:
                self._rebuild(fetcher, position["cursor"])
            self.prepare()
            fetched = None if self.hands_out_iterator else (None, fetcher.done)
            for generators in redo:
                self._generators.write(generators)
                fetched = self.next()
        fetcher.fetched, fetcher.done = position["counted"]
        self.in_hand = position["in_hand"]
        self._again = (fetched or (None, False))[0], fetcher.done
        if not self.in_hand:
            self._again = None

    def _rebuild(self, fetcher: Any, cursor: tuple[Any, ...]) -> None:
        """Gives the fetcher an iterator over the sources as they stand."""
        for source in self.sources:
            source.dormant = True
        try:
            self.open(iter, fetcher)
        finally:
            for source in self.sources:
                source.dormant = False
        iterator = _iterator_of(self.holder)
        iterator._idx, consumed, fetcher.fetched, fetcher.done, ahead = cursor
        iterator._consumed = list(consumed)
        if hasattr(fetcher, "batches"):
            fetcher.batches = [(None, 0, 0)] * ahead  # It was trained on, and the first fetch drops it.
        self._bookmarks.append(self._bookmark(self._generators.read()))


def _listed(indices: list[Any]) -> list[Any]:
    return [each and each() for each in indices]


def _iterator_of(holder: Any) -> Any:
    return getattr(holder._combined_loader, "_iterator", None)


def _after_pass(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    place = LoaderPosition(*fields)
    return tuple(place._replace(passes=place.passes + 1) if place.opened_with is not None else place)
