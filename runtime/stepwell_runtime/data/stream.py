"""The batches of one loader, or of several side by side, with a position that can be saved and gone back to."""

from __future__ import annotations

import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stepwell_runtime import limits
from stepwell_runtime.data import lengths
from stepwell_runtime.data.indices import LazyIndices
from stepwell_runtime.data.position import LoaderPosition
from stepwell_runtime.data.reader import END, Failure, Fetched
from stepwell_runtime.data.resumable_loader import ResumableLoader
from stepwell_runtime.data.structure import flatten, map_loaders
from stepwell_runtime.resume.generators import Generators, GeneratorStates

#: Just before a batch was pulled: the generators, the batches pulled before it, and each loader's position.
_Snapshot = tuple[GeneratorStates | None, int, list[tuple[Any, ...]]]


#: Is given a failure, and whether that was read ahead. Returns it or a batch for its place, and whether to skip that.
Ask = Callable[[Failure, bool], tuple[Any, bool]]


class _RestReader(ResumableLoader):
    """Reads the rest of a pass that was divided anew, whose batches are numbered from `first`."""

    first = 0

    def is_through(self, pulled: int) -> bool:
        return super().is_through(pulled - self.first)


class BatchStream:
    """Gives a loop its batches. A list or dict of loaders gives a list or dict of batches, cycling the shorter.

    Data without a length is read one batch ahead, since nothing else shows which batch is the last. Data with a
    length isn't: that would change the results wherever loading and dropout share a generator. The length
    is only expected, though. A pass ends when the loader does, unless that seems to be endless.

    Live data, which has `read_ahead = False`, ends unannounced, like data whose length is too long.
    """

    def __init__(self, loader: Any, stage: str, generators: Generators, report_inexact: Callable[[str], None]) -> None:
        self.loader, self._stage = loader, stage
        self._generators, self._report_inexact = generators, report_inexact
        self._readers = [ResumableLoader(each, generators, stage) for each in flatten(loader)]
        self.loaders = [reader.loader for reader in self._readers]
        #: The fields of this pass's `Division`, and if it was divided anew, the reader of a copy of the loader.
        self.division: dict[str, Any] | None = None
        self._rest: _RestReader | None = None
        #: A warning to give if the way back to the target turns out to have other batches.
        self.doubt: str | None = None
        self._combined = self._readers[0].loader is not loader
        #: Whether the batches are made from the model.
        self.live = any(reader.live for reader in self._readers)
        #: After a seek to a batch that was in hand, where making it had left each live loader.
        self._after_batch: list[tuple[ResumableLoader, LoaderPosition]] = []
        numbers = iter(range(len(self._readers)))
        self._layout = map_loaders(lambda _: next(numbers), loader)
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
        self.target: dict[str, Any] | None = None
        #: Whether that position was loaded for this run, rather than left by the last.
        self.resuming = False
        #: The indices of the batch in hand, and whether it is one that raised and was passed over.
        self.indices: LazyIndices = None
        self.passed_over_error = False
        #: Whether the error that `next` has just raised is that of the batch after the one that was asked for.
        self.failed_ahead = False
        #: The reads ahead that have raised since the batch in hand was pulled. Each has left a snapshot.
        self._failed_reads = 0
        self._stream_epoch: int | None = None
        self._continuing = self._repeatable = self._ended = False
        self._pulled = 0
        self._ahead: list[Fetched] = []
        self._in_hand = False
        #: A snapshot for each batch that has been pulled, or is being, and isn't done with.
        self._snapshots: deque[_Snapshot] = deque()
        #: After a seek, the generators to do the next pulls with.
        self._saved_generators: deque[GeneratorStates | None] = deque()

    @property
    def length_is_sure(self) -> bool:
        return all(map(lengths.is_length_sure, self.loaders))

    def measure(self) -> None:
        """Reads the lengths again, since data may grow and shrink."""
        if self._rest is not None:
            return
        for reader in self._readers:
            reader.measure()
        found = [reader.length for reader in self._readers]
        self.length = None if None in found else max(each or 0 for each in found)
        name, flag = self.flag
        size = limits.batches_within(name, flag, self.length)
        if self.length == 0 and self._stage != "train":
            limit: int | float = 0
        else:
            limit = flag if isinstance(flag, int) else size if flag < 1 else math.inf
        self.size, self.limit = self.agreed or (max(size, int(self.takes_part)), max(limit, int(self.takes_part)))
        for reader in self._readers:
            reader.may_overrun = self.limit > (reader.length or 0)

    def take_over(self, position: dict[str, Any] | None, resuming: bool) -> None:
        """Seeks a position that other loaders had. Unless it is `resuming` them, an iterator starts where it stands."""
        self.target, self.resuming = position, resuming
        if position is not None and not resuming and any(reader.single_pass for reader in self._readers):
            pairs = zip(self._readers, position["places"], strict=False)
            positions = [tuple(LoaderPosition()) if reader.single_pass else each for reader, each in pairs]
            self.target = {**position, "places": positions, "latest": positions, "generators": []}

    def set_stream_epoch(self, epoch: int) -> None:
        self._stream_epoch = epoch
        for reader in self._readers:
            reader.set_stream_epoch(epoch)

    def start(self, epoch: int, done: int, repeatable: bool, divide: Callable[[], int]) -> int:
        """Begins a pass, of which `done` batches are behind. If `repeatable`, each can be fetched again exactly.

        Returns what `divide` does: `done`, or if the batches are no longer the same, as many of the new ones.
        """
        if self._rest is not None:
            self.close()
        self._repeatable, self.doubt = repeatable, None
        if self._stream_epoch != epoch:
            self.set_stream_epoch(epoch)
        for reader in self._readers:
            reader.repeatable = repeatable
            reader.set_epoch(epoch)
        self.measure()
        if self.target is None and done:
            self.target = self.position(False)
            self._restart()
        done = divide()
        self._continuing = done > 0 or self._rest is not None
        if not self._continuing:
            self.leave_rest()
        if self.target is None:
            self.end_pass()
        elif done and self.target["pulled"] != done:
            self.target = self._by_count(done)
        return done

    def enter_rest(self, loader: Any, division: dict[str, Any], target: dict[str, Any]) -> None:
        """Reads `loader` from `target` on, in the place of the stream's own, until the pass ends."""
        self._readers[0].shut_down()
        self._rest = rest = _RestReader(loader, self._generators, self._stage)
        rest.first, rest.repeatable = division["first"], self._repeatable
        self._readers, self.division, self.target = [rest], division, {**target, "division": division}
        self.length, self.limit = rest.first + len(loader), division["limit"]
        self.size = max(self.size, self.limit)

    def leave_rest(self) -> None:
        """Forgets a position in a copy of the loader, which says nothing about the loader itself."""
        if self.target is not None and _is_in_rest(self.target):
            fresh = [tuple(LoaderPosition())] * len(self._readers)
            self.target = {"pulled": 0, "generators": [], "places": fresh, "latest": fresh}
        self._use_own_loader()

    def _use_own_loader(self) -> None:
        if self._rest is not None:
            self._rest.shut_down()
            self._rest = self.division = None
            self._readers = [ResumableLoader(self.loaders[0], self._generators, self._stage)]

    def voice_doubt(self) -> None:
        doubt, self.doubt = self.doubt, None
        if doubt is not None:
            warnings.warn(doubt, stacklevel=1)

    def next(self, skipping: bool = False, skipping_next: bool = False, ask: Ask | None = None) -> tuple[Any, bool]:
        """The next batch, or `END`, and whether the loader has run out with it.

        If loading a batch raises, so does this, and another call goes on without that batch. A batch that is being
        skipped is `None` instead. `ask` hears of the error first.
        """
        retrying_ahead = self.failed_ahead
        self.indices, self.passed_over_error, self.failed_ahead = None, False, False
        if self.target is not None:
            self._seek(self.target)
        if self._in_hand and not retrying_ahead:  # A wrapper of "fetch" is trying again.
            self._failed_reads = 0
            while len(self._snapshots) > len(self._ahead):
                self._snapshots.popleft()
        self._in_hand = True
        in_turn = self.length is not None or self.live
        if in_turn and (self._ended or self.length == 0):
            self._take_snapshot()
            return END, True
        batch, self.indices = fetched = self._ahead.pop() if self._ahead else self._pull()
        if self._after_batch:
            self._catch_up()
        if in_turn:
            self._ended = batch is END or self._is_through()
        if type(batch) is Failure and not skipping and ask is not None:
            batch, skipping = ask(batch, False)
            fetched = batch, self.indices
        if type(batch) is Failure:
            if not skipping:
                self._raise(batch)
                return self.next(skipping, skipping_next, ask)
            batch, self.passed_over_error = None, True
        if in_turn:
            return batch, self._ended
        if batch is END or self._pulled >= self.size:
            # Nothing is read ahead, but a resume must leave the generators as this fetch found them.
            self._take_snapshot()
            return batch, batch is END
        ahead = self._pull()
        if type(ahead[0]) is Failure and not skipping_next and ask is not None:
            instead, skipping_next = ask(ahead[0], True)
            ahead = instead, ahead[1]
        if type(ahead[0]) is Failure and not skipping_next:
            # It can't wait for its turn: the present batch would train with generators that a whole read had moved.
            self._ahead, self.indices, self.failed_ahead = [fetched], ahead[1], True
            self._failed_reads += 1
            self._raise(ahead[0])
            return self.next(skipping, skipping_next, ask)
        self._ahead.append(ahead)
        return batch, ahead[0] is END

    def next_or_nothing(self, skipping_next: bool = False, ask: Ask | None = None) -> tuple[Any, bool]:
        return self.next(True, skipping_next, ask)

    def _catch_up(self) -> None:
        """A batch that is made again after its update comes from a newer model, and may have led the stream astray."""
        with self._generators.untouched():
            for reader, position in self._after_batch:
                if reason := reader.seek(position, True):
                    self._report_inexact(reason)
        self._after_batch = []

    def _raise(self, failure: Failure) -> None:
        """Returns only for a failure that an iterator has given a second time, from memory."""
        self._pulled -= 1
        if not failure.was_raised:
            failure.was_raised = True
            raise failure.error
        self._report_inexact("an iterator that has raised can't give that batch again (skip the batch)")

    def release(self) -> None:
        """Says that the last batch will never be wanted again."""
        if self._in_hand:
            self._in_hand = False
            self._snapshots.popleft()
            while self._failed_reads:
                self._failed_reads -= 1
                self._snapshots.popleft()

    def end_pass(self) -> None:
        """Ends the pass for good, whether or not the loader has run out."""
        self.leave_rest()
        if self.target is not None:
            # The saved pass is over without a batch being fetched, so the loader was never opened here.
            positions = [_closed(LoaderPosition(*each)) for each in self.target["latest"]]
            self.target = {"pulled": 0, "generators": [], "places": positions, "latest": positions}
        for reader in self._readers:
            reader.end_pass()
        self._restart()

    def close(self) -> None:
        """Ends all workers, and keeps the position."""
        self.target, self.resuming = self.position(False), False
        if self._in_hand:
            # Repeating that batch takes a seek. A later run that just starts must not get these generators.
            self.target = {**self.target, "generators": []}
        for reader in self._readers:
            reader.shut_down()
        self._use_own_loader()
        self._restart()

    def rewind(self, position: dict[str, Any]) -> None:
        """Like `close`, but a loader that hasn't moved since `position` keeps its iterator and its workers."""
        # A fetch may have broken the iterator.
        if self._in_hand or self._rest or _is_in_rest(position) or len(position["places"]) != len(self._readers):
            self.close()
            return
        for reader, each in zip(self._readers, position["places"], strict=True):
            reader.prepare_rewind(LoaderPosition(*each))
        self._restart()

    def position(self, batch_done: bool) -> dict[str, Any]:
        """The position before the first batch that is still needed. With `batch_done`, the one in hand isn't."""
        if self.target is not None:
            return self.target
        snapshots = list(self._snapshots)[1 + self._failed_reads if self._in_hand and batch_done else 0 :]
        latest = self._snapshot(True)
        _, pulled, positions = snapshots[0] if snapshots else latest
        generators = [snapshot[0] for snapshot in snapshots]
        places = {"places": positions, "latest": latest[2]}
        return {"pulled": pulled, **places, "generators": generators, "division": self.division}

    def obstacles(self) -> list[str]:
        """Why the batches from the target on can't be those of the unbroken run."""
        positions = [] if self.target is None or _is_in_rest(self.target) else self.target["places"]
        found = [reader.obstacle(LoaderPosition(*each)) for reader, each in zip(self._readers, positions, strict=False)]
        return [reason for reason in found if reason is not None]

    def _is_through(self) -> bool:
        if self._combined:
            return all(reader.is_through(self._pulled) for reader in self._readers)
        return self._readers[0].is_through(self._pulled)

    def _restart(self) -> None:
        self._pulled, self._in_hand, self._ended = 0, False, False
        self._failed_reads, self.failed_ahead = 0, False
        for waiting in (self._ahead, self._snapshots, self._saved_generators, self._after_batch):
            waiting.clear()
        for reader in self._readers:
            reader.cycles = 0

    def _snapshot(self, exact: bool) -> _Snapshot:
        readers = self._readers
        positions = [reader.position(exact) for reader in readers] if self._combined else [readers[0].position(exact)]
        return self._generators.read() if exact else None, self._pulled, positions

    def _by_count(self, done: int) -> dict[str, Any]:
        """A position for when only the number of batches is known."""
        now, own = self._generators.read(), done - (0 if self._rest is None else self._rest.first)
        counts = [divmod(done, each.length) if each.length and self._combined else (0, own) for each in self._readers]
        positions = [tuple(LoaderPosition(now, taken, cycles=cycles)) for cycles, taken in counts]
        return {"pulled": done, "places": positions, "latest": positions, "generators": [], "division": self.division}

    def _seek(self, position: dict[str, Any]) -> None:
        if len(position["places"]) != len(self._readers):
            position = self._by_count(position["pulled"])
        within_pass = self._continuing
        positions = [LoaderPosition(*each) for each in position["places"]]
        # A generator that the position doesn't know is brought up to date by the replay alone.
        found = self._generators.found()
        unsaved = {name for each in positions if each.opened_with for name in found - each.opened_with.keys()}
        with self._generators.untouched(but=unsaved):
            for reader, each in zip(self._readers, positions, strict=True):
                reader.repeats_draws = self.resuming and bool(position["generators"])
                if reason := reader.seek(each, within_pass):
                    self.voice_doubt()
                    self._report_inexact(reason)
        self._pulled, self._ended = position["pulled"] if within_pass else 0, False
        self._saved_generators = deque(position["generators"] if within_pass or not position["pulled"] else [])
        if self.live and self._saved_generators:
            latest = (LoaderPosition(*each) for each in position["latest"])
            self._after_batch = [
                (reader, after)
                for reader, before, after in zip(self._readers, positions, latest, strict=True)
                if reader.live and after.state is not None
                if (after.cycles, after.taken) > (before.cycles, before.taken)
            ]
        if self.length is None and not self.live and self._pulled and len(self._saved_generators) == 1:
            # That one was read ahead, earlier. The pull after it belongs to the present.
            self._saved_generators.append(self._generators.read())
        if not within_pass:
            for reader in self._readers:
                reader.cycles = 0
        self.target = None

    def _take_snapshot(self) -> None:
        if self._saved_generators and (generators := self._saved_generators.popleft()) is not None:
            self._generators.write(generators)
        self._snapshots.append(self._snapshot(self._repeatable))

    def _pull(self) -> Fetched:
        if self._combined or self._saved_generators:
            self._take_snapshot()
            fetched = self._pull_together() if self._combined else self._readers[0].take()
        else:
            reader, exact = self._readers[0], self._repeatable
            self._snapshots.append((self._generators.read() if exact else None, self._pulled, [reader.position(exact)]))
            fetched = reader.take()
        self._pulled += fetched[0] is not END
        return fetched

    def _pull_together(self) -> Fetched:
        parts = [(END, None) if reader.cycles else reader.take() for reader in self._readers]
        if all(batch is END for batch, _ in parts):
            return END, None
        for index, reader in enumerate(self._readers):
            for _ in range(2):
                if parts[index][0] is END:
                    parts[index] = reader.take()
            if parts[index][0] is END:
                raise ValueError(f"The loader {reader.loader!r} is empty, so it can't be cycled beside the others.")
        batches, indices = zip(*parts, strict=True)
        failure = next((batch for batch in batches if type(batch) is Failure), None)
        return failure or _arrange(self._layout, batches), partial(_arrange_indices, self._layout, indices)


def _is_in_rest(position: dict[str, Any]) -> bool:
    return (position.get("division") or {}).get("end") is not None


def _closed(position: LoaderPosition) -> tuple[Any, ...]:
    """`position` with its pass counted as over."""
    if position.opened_with is not None:
        position = position._replace(resting_state=position.state, passes=position.passes + 1)
    return tuple(position)


def _arrange_indices(layout: Any, indices: Sequence[LazyIndices]) -> Any:
    return _arrange(layout, [each and each() for each in indices])


def _arrange(layout: Any, batches: Sequence[Any]) -> Any:
    if isinstance(layout, int):
        return batches[layout]
    if isinstance(layout, dict):
        return {key: _arrange(each, batches) for key, each in layout.items()}
    return [_arrange(each, batches) for each in layout]
