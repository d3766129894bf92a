"""Where two runs differ: in their settings, and from which step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stepwell.history.format import BATCH, GENERATORS, Batch
from stepwell.history.reader import RunRecord
from stepwell.history.timeline import Timeline

_WORDS = {
    "batches": "the runs are at different batches",
    "samples": "the samples differ",
    "torch": "torch's generator differs",
    "python": "Python's generator differs",
    "numpy": "NumPy's generator differs",
    "device": "the device's generator differs",
    "loss": "the loss differs",
}
#: Scripts often neither seed nor use these, and then their states differ to no effect.
_OFTEN_IDLE = ("python", "numpy")
_AT_ONCE = 1024


class Difference(NamedTuple):
    """`what` has some of "batches", "samples", "torch", "python", "numpy", "device" and "loss"."""

    step: int
    epoch: int
    batch_idx: int
    rank: int
    what: list[str]
    losses: tuple[float | None, float | None]

    def __str__(self) -> str:
        words = [_WORDS[each] for each in self.what]
        if "loss" in self.what:
            words[-1] += " ({} and {})".format(*self.losses)
        if not {"batches", "samples"} & set(self.what):
            words.append(f"the samples {'and the generators ' * (self.what == ['loss'])}are the same")
        return f"step {self.step}{f', rank {self.rank}' * bool(self.rank)}: {'; '.join(words)}"


def differing_settings(records: Sequence[RunRecord]) -> dict[str, list[Any]]:
    """Each run's value of every setting that isn't the same in all of them."""
    names = dict.fromkeys(name for record in records for name in record.settings)
    values = {name: [record.settings.get(name) for record in records] for name in names}
    return {name: each for name, each in values.items() if len(set(map(repr, each))) > 1}


def what_differs(ours: Batch, theirs: Batch, neighbours: tuple[Batch, Batch]) -> list[str]:
    """`neighbours` has a batch next to each of the two, which shows the generators that are being drawn from."""
    if ours[:3] != theirs[:3]:
        return ["batches"]
    found = ["samples"] * (ours.samples != theirs.samples)
    for at, name in enumerate(GENERATORS):
        drawn = any(each.generators[at] != other.generators[at] for each, other in zip((ours, theirs), neighbours))  # noqa: B905
        if ours.generators[at] != theirs.generators[at] and (drawn or name not in _OFTEN_IDLE):
            found.append(name)
    known = ours.loss is not None and theirs.loss is not None
    return found + ["loss"] * (known and repr(ours.loss) != repr(theirs.loss))


def shared_steps(first: RunRecord, second: RunRecord) -> range:
    """The steps of which both have a fingerprint."""
    if not (first.batches and second.batches):
        return range(0)
    both = first.batches, second.batches
    return range(max(each[0].step for each in both), min(each[-1].step for each in both) + 1)


def first_difference(first: RunRecord, second: RunRecord, only: str | None = None) -> Difference | None:
    """The earliest among the ranks. With `only`, the first at which that differs."""
    found = []
    for rank in range(min(first.summary.world_size, second.summary.world_size)):
        ours, theirs = first.batches_of(rank), second.batches_of(rank)
        if not (ours and theirs):
            break
        for each in _differences(ours, theirs, rank):
            if only is None or only in each.what or "batches" in each.what:
                found.append(each)
                break
    return min(found, key=lambda each: each[:4], default=None)


def _differences(ours: Timeline, theirs: Timeline, rank: int) -> Iterator[Difference]:
    start = max(ours[0][:3], theirs[0][:3])
    here, there = ours.find(start), theirs.find(start)
    count = min(len(ours) - here, len(theirs) - there)
    for chunk in range(0, count, _AT_ONCE):
        one, other = (
            each.data[(at + chunk) * BATCH.size : (at + chunk + _AT_ONCE) * BATCH.size]
            for each, at in ((ours, here), (theirs, there))
        )
        for index in range(chunk, min(chunk + _AT_ONCE, count)) if one != other else ():
            beside = index - 1 if index else min(1, count - 1)
            batch, counterpart = ours[here + index], theirs[there + index]
            if what := what_differs(batch, counterpart, (ours[here + beside], theirs[there + beside])):
                yield Difference(*min(batch[:3], counterpart[:3]), rank, what, (batch.loss, counterpart.loss))
