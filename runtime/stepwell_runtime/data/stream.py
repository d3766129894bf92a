"""The batches of one loader, or of several side by side, with a position that can be saved and sought."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stepwell_runtime import limits
from stepwell_runtime.data import lengths
from stepwell_runtime.data.indices import LazyIndices
from stepwell_runtime.data.position import LoaderPosition
from stepwell_runtime.data.resumable_loader import END, Failure, Fetched, ResumableLoader
from stepwell_runtime.data.structure import flatten, map_loaders
from stepwell_runtime.resume.generators import Generators, GeneratorStates

#: Just before a batch was pulled: the generators, the batches pulled before it, and each source's place.
_Bookmark = tuple[GeneratorStates | None, int, list[tuple[Any, ...]]]


class BatchStream:
    """Gives a loop its batches. A list or dict of loaders gives a list or dict of batches, cycling the shorter.

    Data without a length is read one batch ahead, since nothing else shows which batch is the last. Data with a
    length isn't: that would change the results wherever loading and dropout share a generator. The length
    is only expected, though. A pass ends when the loader does, unless that seems to be endless.
    """

    def __init__(self, loader: Any, stage: str, generators: Generators, report_inexact: Callable[[str], None]) -> None:
        self.loader, self._stage = loader, stage
        self._generators, self._report_inexact = generators, report_inexact
        self._sources = [ResumableLoader(each, generators, stage) for each in flatten(loader)]
        self._combined = self._sources[0].loader is not loader
        positions = iter(range(len(self._sources)))
        self._layout = map_loaders(lambda _: next(positions), loader)
        self.length: int | None = None
        #: How many batches a pass is expected to have. Infinite when neither a length nor a limit says.
        self.size: int | float = 0
        #: How many it may have at most.
        self.limit: int | float = 0
        #: The `limit_*` flag that applies, as its name and its value.
        self.flag: tuple[str, int | float] = ("", 1.0)
        #: The size and the limit that several ranks have agreed on for this epoch.
        self.agreed: tuple[int | float, int | float] | None = None
        #: Whether a pass is made even without a batch, because other ranks make it.
        self.takes_part = False
        #: A position to go to, the next time that batches are wanted.
        self.sought: dict[str, Any] | None = None
        #: Whether that position was loaded for this run, rather than left by the last.
        self.resuming = False
        #: The indices of the batch in hand, and whether it is one that raised and was passed over.
        self.indices: LazyIndices = None
        self.passed_over_error = False
        self._stream_epoch: int | None = None
        self._continuing = self._watched = self._ended = False
        self._pulled = 0
        self._ahead: list[Fetched] = []
        self._in_hand = False
        #: A bookmark for each batch that has been pulled, or is being, and isn't done with.
        self._bookmarks: deque[_Bookmark] = deque()
        #: After a seek, the generators to do the next pulls with.
        self._rng_replay: deque[GeneratorStates | None] = deque()

    @property
    def loaders(self) -> list[Any]:
        return [source.loader for source in self._sources]

    @property
    def length_is_sure(self) -> bool:
        return all(map(lengths.is_length_sure, self.loaders))

    def measure(self) -> None:
        """Reads the lengths again, since data may grow and shrink."""
        for source in self._sources:
            source.measure()
        found = [source.length for source in self._sources]
        self.length = None if None in found else max(each or 0 for each in found)
        name, flag = self.flag
        size = limits.batches_within(name, flag, self.length)
        if self.length == 0 and self._stage != "train":
            limit: int | float = 0
        else:
            limit = flag if isinstance(flag, int) else size if flag < 1 else math.inf
        self.size, self.limit = self.agreed or (max(size, int(self.takes_part)), max(limit, int(self.takes_part)))
        for source in self._sources:
            source.may_overrun = self.limit > (source.length or 0)

    def take_over(self, position: dict[str, Any] | None, resuming: bool) -> None:
        """Seeks a position that other loaders had. Unless it is `resuming` them, an iterator starts where it stands."""
        self.sought, self.resuming = position, resuming
        if position is not None and not resuming and any(source.single_pass for source in self._sources):
            pairs = zip(self._sources, position["places"], strict=False)
            places = [tuple(LoaderPosition()) if source.single_pass else place for source, place in pairs]
            self.sought = {**position, "places": places, "latest": places, "generators": []}

    def set_stream_epoch(self, epoch: int) -> None:
        self._stream_epoch = epoch
        for source in self._sources:
            source.set_stream_epoch(epoch)

    def start(self, epoch: int, done: int, watched: bool) -> None:
        """Begins a pass, of which `done` batches are behind. If `watched`, each batch can be fetched again exactly."""
        self._watched, self._continuing = watched, done > 0
        if self._stream_epoch != epoch:
            self.set_stream_epoch(epoch)
        for source in self._sources:
            source.watched = watched
            source.set_epoch(epoch)
        self.measure()
        if self.sought is None and done:
            self.sought = self.position(False)
            self._restart()
        if self.sought is None:
            self.end_pass()
        elif done and self.sought["pulled"] != done:
            self.sought = self._by_count(done)

    def next(self, skipping: bool = False) -> tuple[Any, bool]:
        """The next batch, or `END`, and whether the loader has run out with it.

        If loading it raised, so does this, and another call gives the batch after it. If `skipping`, it is `None`.
        """
        self.indices, self.passed_over_error = None, False
        if self.sought is not None:
            self._seek(self.sought)
        while self._in_hand and len(self._bookmarks) > len(self._ahead):  # A wrapper of "fetch" is trying again.
            self._bookmarks.popleft()
        self._in_hand = True
        sized = self.length is not None
        if sized and (self._ended or not self.length):
            self._mark()
            return END, True
        batch, self.indices = self._ahead.pop() if self._ahead else self._pull()
        if sized:
            self._ended = batch is END or self._is_through()
        if type(batch) is Failure:
            if not skipping:
                self._pulled -= 1
                raise batch.error
            batch, self.passed_over_error = None, True
        if sized:
            return batch, self._ended
        if batch is END or self._pulled >= self.size:
            self._mark()  # Nothing is read ahead, but a resume must leave the generators as this fetch found them.
            return batch, batch is END
        self._ahead.append(self._pull())
        return batch, self._ahead[0][0] is END

    def next_or_nothing(self) -> tuple[Any, bool]:
        return self.next(skipping=True)

    def release(self) -> None:
        """Says that the last batch will never be wanted again."""
        if self._in_hand:
            self._in_hand = False
            self._bookmarks.popleft()

    def end_pass(self) -> None:
        """Ends the pass for good, whether or not the loader has run out."""
        if self.sought is not None:
            # The saved pass is over without a batch being fetched, so the loader was never opened here.
            places = [_closed(LoaderPosition(*place)) for place in self.sought["latest"]]
            self.sought = {"pulled": 0, "generators": [], "places": places, "latest": places}
        for source in self._sources:
            source.end_pass()
        self._restart()

    def close(self) -> None:
        """Ends all workers, and keeps the position."""
        self.sought, self.resuming = self.position(False), False
        if self._in_hand:
            # Repeating that batch takes a seek. A later run that just starts must not get these generators.
            self.sought = {**self.sought, "generators": []}
        for source in self._sources:
            source.shut_down()
        self._restart()

    def rewind(self, position: dict[str, Any]) -> None:
        """Like `close`, but a loader that hasn't moved since `position` keeps its iterator and its workers."""
        if self._in_hand or len(position["places"]) != len(self._sources):  # A fetch may have broken the iterator.
            self.close()
            return
        for source, place in zip(self._sources, position["places"], strict=True):
            source.prepare_rewind(LoaderPosition(*place))
        self._restart()

    def position(self, batch_done: bool) -> dict[str, Any]:
        """The place before the first batch that is still needed. With `batch_done`, the one in hand isn't."""
        if self.sought is not None:
            return self.sought
        bookmarks = list(self._bookmarks)[self._in_hand and batch_done :]
        latest = self._bookmark(True)
        _, pulled, places = bookmarks[0] if bookmarks else latest
        generators = [bookmark[0] for bookmark in bookmarks]
        return {"pulled": pulled, "places": places, "latest": latest[2], "generators": generators}

    def obstacles(self) -> list[str]:
        """Why the batches from the sought position on can't be those of the unbroken run."""
        places = [] if self.sought is None else self.sought["places"]
        found = [source.obstacle(LoaderPosition(*place)) for source, place in zip(self._sources, places, strict=False)]
        return [reason for reason in found if reason is not None]

    def _is_through(self) -> bool:
        if self._combined:
            return all(source.is_through(self._pulled) for source in self._sources)
        return self._sources[0].is_through(self._pulled)

    def _restart(self) -> None:
        self._pulled, self._in_hand, self._ended = 0, False, False
        for waiting in (self._ahead, self._bookmarks, self._rng_replay):
            waiting.clear()
        for source in self._sources:
            source.cycles = 0

    def _bookmark(self, exact: bool) -> _Bookmark:
        sources = self._sources
        places = [source.place(exact) for source in sources] if self._combined else [sources[0].place(exact)]
        return self._generators.read() if exact else None, self._pulled, places

    def _by_count(self, done: int) -> dict[str, Any]:
        """A position for when only the number of batches is known."""
        now = self._generators.read()
        counts = [divmod(done, each.length) if each.length and self._combined else (0, done) for each in self._sources]
        places = [tuple(LoaderPosition(now, taken, cycles=cycles)) for cycles, taken in counts]
        return {"pulled": done, "places": places, "latest": places, "generators": []}

    def _seek(self, position: dict[str, Any]) -> None:
        if len(position["places"]) != len(self._sources):
            position = self._by_count(position["pulled"])
        within_pass = self._continuing
        places = [LoaderPosition(*place) for place in position["places"]]
        # A generator that the position doesn't know is brought up to date by the replay alone.
        found = self._generators.found()
        unsaved = {name for place in places if place.opened_with for name in found - place.opened_with.keys()}
        with self._generators.untouched(but=unsaved):
            for source, place in zip(self._sources, places, strict=True):
                if reason := source.seek(place, within_pass):
                    self._report_inexact(reason)
        self._pulled, self._ended = position["pulled"] if within_pass else 0, False
        self._rng_replay = deque(position["generators"] if within_pass or not position["pulled"] else [])
        if self.length is None and self._pulled and len(self._rng_replay) == 1:
            # That one was read ahead, earlier. The pull after it belongs to the present.
            self._rng_replay.append(self._generators.read())
        if not within_pass:
            for source in self._sources:
                source.cycles = 0
        self.sought = None

    def _mark(self) -> None:
        if self._rng_replay and (generators := self._rng_replay.popleft()) is not None:
            self._generators.write(generators)
        self._bookmarks.append(self._bookmark(self._watched))

    def _pull(self) -> Fetched:
        if self._combined or self._rng_replay:
            self._mark()
            fetched = self._pull_together() if self._combined else self._sources[0].take()
        else:
            source, exact = self._sources[0], self._watched
            self._bookmarks.append((self._generators.read() if exact else None, self._pulled, [source.place(exact)]))
            fetched = source.take()
        self._pulled += fetched[0] is not END
        return fetched

    def _pull_together(self) -> Fetched:
        parts = [(END, None) if source.cycles else source.take() for source in self._sources]
        if all(batch is END for batch, _ in parts):
            return END, None
        for index, source in enumerate(self._sources):
            for _ in range(2):
                if parts[index][0] is END:
                    parts[index] = source.take()
            if parts[index][0] is END:
                raise ValueError(f"The loader {source.loader!r} is empty, so it can't be cycled beside the others.")
        batches, indices = zip(*parts, strict=True)
        failure = next((batch for batch in batches if type(batch) is Failure), None)
        return failure or _arrange(self._layout, batches), partial(_arrange_indices, self._layout, indices)


def _closed(place: LoaderPosition) -> tuple[Any, ...]:
    """`place` with its pass counted as over."""
    if place.opened_with is not None:
        place = place._replace(resting_state=place.state, passes=place.passes + 1)
    return tuple(place)


def _arrange_indices(layout: Any, indices: Sequence[LazyIndices]) -> Any:
    return _arrange(layout, [each and each() for each in indices])


def _arrange(layout: Any, batches: Sequence[Any]) -> Any:
    if isinstance(layout, int):
        return batches[layout]
    if isinstance(layout, dict):
        return {key: _arrange(each, batches) for key, each in layout.items()}
    return [_arrange(each, batches) for each in layout]
