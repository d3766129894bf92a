"""The main process's side: opening a loader so that its batches come with bookmarks, and keeping the latest ones."""

from __future__ import annotations

import logging
import sys
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch.utils.data import DataLoader

from stepwell_runtime.data import workers
from stepwell_runtime.data.digests import digest
from stepwell_runtime.data.hugging_face.bookmarks import Bookmark, Delivery, Place, unpack
from stepwell_runtime.data.hugging_face.tree import stages_of
from stepwell_runtime.data.position import LoaderPosition
from stepwell_runtime.resume.generators import Generators

log = logging.getLogger("stepwell")

NOT_REPEATED = (
    "the Hugging Face stream didn't give the batches that it gave before (keep its data and its functions as they "
    "were, and draw random numbers only after its shuffle)"
)


def tracker_for(loader: Any) -> Tracker | None:
    """A tracker, if `loader` is torch's or torchdata's and reads a Hugging Face stream."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if not (isinstance(loader, DataLoader) and type(loader.dataset) is kind and workers.is_torchs(loader)):
        return None
    if workers.is_live(loader) or not getattr(loader, "in_order", True):
        return None
    stages = stages_of(getattr(loader.dataset, "_ex_iterable", None))
    # Without a shuffle, the state that torchdata keeps is of use even with a version of `datasets` that we don't know.
    return Tracker(loader) if _is_understood() or any("Shuffled" in type(each).__name__ for each in stages) else None


class Tracker:
    """Opens the user's own loader. Only while it makes an iterator does that have another dataset and `collate_fn`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._receiver: _Receiver | None = None
        #: The place that a replay is to arrive at, and after how many batches.
        self._expected: tuple[Place, int] | None = None
        shuffling = (each.generator for each in stages_of(loader.dataset._ex_iterable) if hasattr(each, "generator"))
        self._seeds = digest([each.bit_generator.state for each in shuffling])

    def add_to(self, notes: dict[str, Any], within_pass: bool) -> dict[str, Any]:
        """The `notes` of the loader's position, with ours."""
        place = self._receiver.place if within_pass and self._receiver is not None else None
        return {**notes, "stream": place, "stream_seeds": self._seeds}

    def open(self, start: Place | None = None) -> Any:
        loader, self._receiver = self._loader, None
        if not _is_understood() or self._has_loaded_state():
            return iter(loader)
        if getattr(loader, "_initial_iter_for_state_dict", False):  # torchdata begins a pass if asked for its state.
            self._forget_loaded_state()
        if workers.is_persistent(loader) and loader._iterator is not None:
            iterator: Any = iter(loader)
            if "_next_data" not in vars(iterator):  # Its workers were started before the run.
                return iterator
        else:
            iterator = self._new_iterator(start)
        # The iterator itself takes the bookmarks off, since a hook may use persistent workers between our passes.
        iterator._next_data = self._receiver = _Receiver(iterator, start, self._expected)
        return iterator

    def obstacle(self, position: LoaderPosition) -> str | None:
        if (position.notes or {}).get("stream_seeds", self._seeds) == self._seeds:
            return None
        return "the Hugging Face stream has another seed than before (give its shuffle and interleaving a fixed one)"

    def has_every_worker(self, position: LoaderPosition) -> bool:
        """Whether the generators of all workers are in `position`."""
        place = _place_in(position)
        return place is not None and all(place["bookmarks"])

    def adopt(self, position: LoaderPosition) -> LoaderPosition:
        """`position` without the state that torchdata had in an older checkpoint. The script's own is dropped too."""
        self._expected = None
        if position.passes or _place_in(position) is not None:
            self._forget_loaded_state()
        return position._replace(state=None, resting_state=None)

    def go_to(self, position: LoaderPosition) -> Iterator[Any] | None:
        """An iterator that goes on from `position`. After `None` the pass must be replayed, and `has_arrived` asked."""
        if not position.taken:
            return None
        place = _place_in(position)
        if (reason := self._why_replay(place)) is None:
            assert place is not None
            workers.shut_down(self._loader)
            self._loader.dataset._starting_state_dict = None
            iterator: Iterator[Any] = self.open(place)
            arrived = False
            reason = "its state doesn't lead back to the batch that it gave before"
            try:
                arrived = all(next(iterator) is True for _ in range(len(place["bookmarks"]) + place["worker"] + 1))
            except Exception as error:
                if not workers.is_about_the_batch(error):
                    raise
                reason = f"loading its state has raised {type(error).__name__}"
            finally:
                if not arrived:
                    workers.shut_down(self._loader)
                    workers.end_iterator(self._loader, iterator)
            if arrived:
                return iterator
        log.warning("The Hugging Face stream is read again from the start of its pass, since %s.", reason)
        self._expected = None if place is None else (place, position.taken)
        return None

    def has_arrived(self) -> bool:
        """Whether the last batch that the replay had from each worker was the one that it was before."""
        expected, self._expected = self._expected, None
        return expected is None or self._receiver is None or _digests(expected[0]) == _digests(self._receiver.place)

    def _forget_loaded_state(self) -> None:
        """A script may give torchdata's loader the state that it has saved itself, which lacks the shuffle buffer."""
        if hasattr(self._loader, "next_iter_state"):
            workers.shut_down(self._loader)
            self._loader.load_state_dict({})
            self._loader.next_iter_state = None

    def _has_loaded_state(self) -> bool:
        """Whether the script has said where this pass begins."""
        loader, own = self._loader, self._loader.dataset._starting_state_dict
        if getattr(loader, "_initial_iter_for_state_dict", False) and getattr(loader._iterator, "_num_yielded", 0):
            return True
        return bool(getattr(loader, "next_iter_state", None) or (own and own.get("epoch") == loader.dataset.epoch))

    def _new_iterator(self, start: Place | None) -> Any:
        from stepwell_runtime.data.hugging_face.dataset import BookmarkedStream, LiveState

        attributes, stream = vars(self._loader), BookmarkedStream(self._loader, start)
        own = {name: attributes[name] for name in ("dataset", "collate_fn")}
        if not self._loader.num_workers:
            own["dataset"]._state_dict = LiveState(stream)
        attributes.update(dataset=stream, collate_fn=stream.deliver)
        try:
            return iter(self._loader)
        finally:
            attributes.update(own)

    def _why_replay(self, place: Place | None) -> str | None:
        if not _is_understood():
            return f"datasets {sys.modules['datasets'].__version__} shuffles in a way that can't be saved (use 5.2)"
        if place is None:
            return "the saved position has no usable state of it, as after a batch that raised"
        if len(place["bookmarks"]) != max(1, self._loader.num_workers):
            return "it has another number of workers"
        obstacles = (Bookmark(*each).obstacle for each in place["bookmarks"] if each is not None)
        return next(filter(None, obstacles), None)


class _Receiver:
    """Stands in for `_next_data` of a loader's iterator, and keeps the bookmarks that come with the batches."""

    def __init__(self, iterator: Any, start: Place | None, expected: tuple[Place, int] | None) -> None:
        self._iterator, self._expected, self._count = weakref.ref(iterator), expected, 0
        self.place: Place = start or {"bookmarks": [None] * max(1, iterator._num_workers), "worker": -1}

    def __call__(self) -> Any:
        iterator: Any = self._iterator()
        self._count += 1
        if self._expected is not None and self._count == self._expected[1] and not iterator._num_workers:
            # The model has drawn between the batches. The last can be compared only if it gets the numbers of then.
            for each in filter(None, self._expected[0]["bookmarks"][:1]):
                Generators().write(unpack(each[0], each[1])[1])
        delivery: Delivery = type(iterator)._next_data(iterator)
        if delivery.bookmark is None:
            return delivery.arrived
        state, blobs, *rest = delivery.bookmark
        bookmarks = list(self.place["bookmarks"])
        last: Any = bookmarks[delivery.worker]
        bookmarks[delivery.worker] = (state, {key: data or last[1][key] for key, data in blobs.items()}, *rest)
        self.place = {"bookmarks": bookmarks, "worker": delivery.worker}
        return delivery.batch


def _place_in(position: LoaderPosition) -> Place | None:
    """A batch that raised has come without a bookmark, and so a position after it has no place."""
    notes = position.notes or {}
    return None if position.opened_with is None or notes.get("failed") else notes.get("stream")


def _digests(place: Place) -> list[int | None]:
    return [None if each is None else Bookmark(*each).digest for each in place["bookmarks"]]


@cache
def _is_understood() -> bool:
    """Whether the installed `datasets` has the stages that we know, and shuffles as our stand-in does."""
    try:
        from stepwell_runtime.data.hugging_face import dataset, shuffle  # noqa: F401

        return shuffle.shuffles_alike()
    except Exception:
        return False
