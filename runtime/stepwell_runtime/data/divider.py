"""Going on with a pass after the batch size or the number of ranks has changed, so that each sample comes once."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from stepwell_runtime import limits
from stepwell_runtime.data import workers
from stepwell_runtime.data.digests import digest_of_indices
from stepwell_runtime.data.division import Division, Rest
from stepwell_runtime.data.position import LoaderPosition
from stepwell_runtime.data.sampling import sampling_of

if TYPE_CHECKING:
    from stepwell_runtime.data.stream import BatchStream
    from stepwell_runtime.runtime import Runtime


class Place(NamedTuple):
    """How far a loop has come in a pass."""

    #: The index of the next batch to fetch, and whether some of that batch's work is done already.
    batch_idx: int
    begun: bool
    #: Whether the loader had said that nothing comes after the batches that are done or begun.
    ran_out: bool


def divide(runtime: Runtime, stream: BatchStream, stage: str, place: Place) -> int:
    """Tells `stream` how its pass is divided. Returns the index that the batch at `place` has from now on."""
    return _Divider(runtime, stream, stage).divide(place) if stage in ("train", "validation") else place.batch_idx


class _Impossible(Exception):
    """Its text is the reason."""


class _Divider:
    def __init__(self, runtime: Runtime, stream: BatchStream, stage: str) -> None:
        self._runtime, self._stream, self._stage = runtime, stream, stage
        loaders = stream.loaders
        self._sampling = sampling = sampling_of(loaders[0]) if loaders[0] is stream.loader else None
        self._present = Division(list(map(_batch_size_of, loaders)), runtime.world_size, stream.limit)
        if sampling is not None and stream.length is not None:
            self._present = self._present._replace(
                samples=sampling.samples,
                recipe=sampling.recipe(),
                batch_size=sampling.batch_size,
                rank=sampling.rank,
                ranks=sampling.ranks,
                by_sample=sampling.by_sample,
            )

    def divide(self, place: Place) -> int:
        stream, present = self._stream, self._present
        target, stream.division = stream.target, present._asdict()
        if target is None or not (place.batch_idx or place.begun):
            return place.batch_idx
        reader = _open_position(target)
        # Without one, the position is of an earlier release, or has been put back to the beginning of the data.
        old = Division(**target["division"]) if target.get("division") else None
        is_over = place.ran_out or (old is not None and place.batch_idx + place.begun >= old.limit)
        changed = old is not None and (old.sizes, old.world_size) != (present.sizes, present.world_size)
        if old is None or (old.end is None and not changed):
            if not is_over and len(stream.loaders) == 1 and (reason := self._other_length(reader, old)):
                # A sampler of the user's may have another length each time that it is asked.
                stream.doubt = self._message(place, reason)
                if stream.length_is_sure:
                    stream.voice_doubt()
            return place.batch_idx
        if old.end is None and place.ran_out and not place.begun:
            return place.batch_idx
        try:
            if old.end is None:
                old = _with_beginning(old, reader)
            order, count = self._agreed_order(old, is_over)
        except _Impossible as reason:
            stream.doubt = None if is_over else self._message(place, str(reason))
            # A stream's own state may be counted in samples, which shows only on the way back.
            if old.recipe or old.world_size != present.world_size:
                stream.voice_doubt()
            stream.leave_rest()
            return place.batch_idx
        if changed:
            counted = reader.opened_with is not None and target["pulled"] == place.batch_idx
            taken = LoaderPosition(*target["places"][0]).taken if counted else place.batch_idx - old.first
            new = self._rest(old, taken, len(order), count, place, is_over)
            fresh = [tuple(LoaderPosition())]
            target = {"pulled": new.first, "places": fresh, "latest": fresh, "generators": []}
        else:
            new = old._replace(rank=present.rank)
        assert self._sampling is not None
        stream.enter_rest(self._sampling.with_rest(Rest(new, order), new.start), new._asdict(), target)
        return new.first if changed else place.batch_idx

    def _rest(self, old: Division, taken: int, own: int, count: int, place: Place, is_over: bool) -> Division:
        """The rest has the numbers that the last batches of a whole pass would have, with the present settings."""
        assert self._sampling is not None
        new = self._present._replace(recipe=old.recipe, opened_with=old.opened_with, head=old.head, by_sample=True)
        begun = place.begun
        start = min(count, old.edge(taken + begun))
        rounded = math.floor if self._sampling.drop_last else math.ceil
        whole, left = rounded(count / new.stride), rounded((count - start) / new.stride)
        done = place.batch_idx + begun if is_over else max(1, whole - left)
        if (allowed := limits.batches_within(*self._stream.flag, whole)) < whole:
            left = min(left, max(0, int(allowed) - done))
        left *= not is_over
        return new._replace(
            # If nothing is left, the loop has yet to close its window and the epoch, when a fetch finds nothing.
            limit=done + (left or not is_over),
            start=start,
            end=min(count, start + left * new.stride),
            first=done - begun,
            lead=old.places(taken, own) if begun else None,
        )

    def _agreed_order(self, old: Division, is_over: bool) -> tuple[Any, int]:
        """The order of the pass, and how much of it is used: ranks with data of their own end with the shortest."""
        if is_over:  # Only some ranks may have a batch to finish.
            return (order := self._order(old)), len(order)
        order, problem = (), None
        try:
            order = self._order(old)
        except _Impossible as reason:
            problem = str(reason)
        counts, problems = zip(*self._runtime.ranks.exchange((len(order), problem), "dividing a pass"), strict=True)
        if any(problems):
            raise _Impossible(next(filter(None, problems)))
        return order, min(counts)

    def _order(self, old: Division) -> Any:
        runtime, sampling, new = self._runtime, self._sampling, self._present
        if self._stream.loaders[0] is not self._stream.loader or len(old.sizes) > 1:
            raise _Impossible("several loaders that are read side by side keep their place in batches")
        if sampling is None or new.recipe is None or old.recipe is None or old.head is None:
            raise _Impossible("only a DataLoader that has indices and a length keeps its place in samples")
        if self._stage != "train" and new.world_size > 1:
            raise _Impossible("one process had begun it, and several can't share what that had collected")
        shared = (old.ranks, new.ranks) == (old.world_size, new.world_size)
        if not (shared or (old.ranks, old.world_size) == (new.ranks, new.world_size)):
            raise _Impossible("it is divided among the ranks neither by the trainer nor by a DistributedSampler")
        if old.samples != new.samples:
            raise _Impossible(f"it had {old.samples} samples, and now has {new.samples}")
        order = None
        if bool(old.batch_size) == bool(new.batch_size):
            with runtime.generators.untouched():
                runtime.generators.write(old.opened_with or {})
                order = sampling.order(old.recipe, runtime.current_epoch)
        if order is None or not len(order):
            raise _Impossible("it has another kind of sampler")
        places, digest = old.head
        if digest != digest_of_indices([order[place % len(order)] for place in places]):
            what = "sampler doesn't repeat its order" if old.batch_size else "batch sampler makes other batches now"
            raise _Impossible(f"its {what}")
        return order

    def _other_length(self, reader: LoaderPosition, old: Division | None) -> str | None:
        """For a change that shows only in the number of batches."""
        notes, length = reader.notes or {}, self._stream.length
        samples = None if self._sampling is None else self._sampling.samples
        if notes.get("length") in (None, length) or notes.get("samples") not in (None, samples):
            return None
        why = "its checkpoint is of an earlier release" if old is None else "they aren't made by torch's BatchSampler"
        return f"it had {notes['length']} batches and now has {length}, and {why}"

    def _message(self, place: Place, reason: str) -> str:
        return (
            f"The {self._stage} data goes on at batch_idx {place.batch_idx + place.begun} with other batches than "
            f"before, so some samples may come twice in this pass and others not at all: {reason}. To avoid that, keep "
            "the batch size and the number of processes until the epoch has ended."
        )


def _open_position(target: dict[str, Any]) -> LoaderPosition:
    """The first loader's position. Before a pass's first batch, only the later one knows how that pass began."""
    place, latest = (LoaderPosition(*target[key][0]) for key in ("places", "latest"))
    return latest if place.opened_with is None else place


def _with_beginning(division: Division, reader: LoaderPosition) -> Division:
    if division.recipe is None or "head" not in (reader.notes or {}):
        return division
    assert reader.notes is not None
    size, digest = reader.notes["head"]
    places = division.places(0, division.stride)[: size if division.batch_size else 1]
    recipe = {**division.recipe, "reused": bool(division.recipe.get("persistent") and reader.passes)}
    return division._replace(recipe=recipe, opened_with=reader.opened_with, head=(places, digest))


def _batch_size_of(loader: Any) -> int | None:
    inner = workers.unwrapped(loader)
    batches = getattr(inner, "batch_sampler", None)
    found = (getattr(each, "batch_size", None) for each in (inner, getattr(batches, "whole", batches)))
    return next((size for size in found if type(size) is int), None)
