"""Passing over a training batch that can't be loaded, and naming the sample that is to blame."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from stepwell.events import Event, FetchEvent, LoadErrorEvent
from stepwell.healing.incidents import Incident, Incidents
from stepwell.plugin import MisconfigurationException, Order, Runtime, add_note
from stepwell.recovery import Recovery

_KIND = "bad_sample"
#: How torch begins the message when a worker has died or hangs.
_LOST_WORKER = ("DataLoader worker (pid", "DataLoader timed out")


class SkipBadSamples:
    """Tries a training batch once more if loading it raises, and then skips it. An evaluation never skips.

    Args:
        max_in_a_row: the most batches that may be skipped one after another.
        max_per_epoch: the most batches of an epoch that may fail to load, whether or not they are then skipped.
    """

    def __init__(self, max_in_a_row: int = 10, max_per_epoch: int = 100) -> None:
        for name, value in {"max_in_a_row": max_in_a_row, "max_per_epoch": max_per_epoch}.items():
            if type(value) is not int or value < 0:
                raise MisconfigurationException(f"{name}={value!r} isn't a count. Give a whole number from 0.")
        self.max_in_a_row, self.max_per_epoch = max_in_a_row, max_per_epoch
        #: The batches that this run has gone back for, as `(epoch, index)`.
        self._tried: set[tuple[int, int]] = set()
        #: The batch to go back for, if its fetch fails.
        self._going_back: tuple[int, int] | None = None

    def attach(self, runtime: Runtime) -> None:
        runtime.require_plugin(Recovery, self)
        self._runtime, self._incidents = runtime, runtime.require_plugin(Incidents, add=True)
        on = partial(runtime.on, order=Order.DECIDE, durable=True)
        on("run.started", self._begin)
        on("load_error", self._handle)
        on("fetch.failed", self._go_back)
        on("train_epoch.processed", self._check_epoch, order=Order.PLACE)

    def _begin(self, event: Event) -> None:
        self._tried, self._going_back = set(), None

    def _handle(self, event: LoadErrorEvent) -> None:
        runtime, place = self._runtime, (self._runtime.current_epoch, event.batch_idx)
        self._going_back = None
        if event.stage == "train" and place in runtime.skipped_batches:
            return  # It was interrupted after its update, so there is nothing left to skip.
        with runtime.generators.untouched():
            batch, recurs, samples = _try_again(event)
        detail = f"Loading {_named(samples, event.stage)} raised {_summary(event.error)}"
        record = partial(self._record, event.stage, event.batch_idx, event.indices, detail, samples)
        if event.stage != "train":
            # A subclass may do more to its batches than `_load` has.
            if batch and event.replaceable and type(_inner(event.loader)).__iter__ is DataLoader.__iter__:
                event.batch = batch[0]
                record("retried")
            else:
                add_note(event.error, f"{detail} No {event.stage} batch is ever skipped, so repair or remove it.")
            return
        if not (recurs or place in self._tried or isinstance(event.loader, Iterator)):
            # Only a rewind gives the batch, and those after it, the random numbers that they would have had.
            self._check_budget(event.batch_idx, event.error, skipping=False)
            self._tried.add(place)
            self._going_back = place
            record("retried")
        elif event.ends_loader:
            record("failed")
            add_note(
                event.error,
                "This batch can't be skipped, since its generator can't go on after it has raised. Catch the error "
                "inside it, or give the stream an iterator with __next__.",
            )
        else:
            self._check_budget(event.batch_idx, event.error, skipping=True)
            runtime.skip_batch(*place)
            self._going_back = place
            record("skipped")

    def _go_back(self, event: FetchEvent) -> None:
        runtime, error, place = self._runtime, event.exception, (self._runtime.current_epoch, event.batch_idx)
        wanted, self._going_back = self._going_back == place and event.stage == "train", None
        lost_worker = isinstance(error, RuntimeError) and str(error).startswith(_LOST_WORKER)
        if lost_worker and error and event.stage == "train" and place not in self._tried:
            self._check_budget(event.batch_idx, error, skipping=False)
            self._tried.add(place)
            self._record("train", event.batch_idx, None, f"Loading raised {_summary(error)}", [], "retried")
            wanted = True
        if wanted:
            runtime.rewind()

    def _record(self, stage: str, index: int, indices: Any, detail: str, samples: list[Any], action: str) -> None:
        runtime = self._runtime
        place: dict[str, Any] = {
            "stage": stage,
            "epoch": runtime.current_epoch,
            "batch_idx": index,
            "rank": runtime.global_rank,
        }
        place["global_step"] = runtime.global_step
        if earlier := [each for each in self._incidents.of(_KIND) if place.items() <= each.items()]:
            self._incidents.amend(earlier[0], action=action, detail=detail, bad_samples=samples)
        else:
            self._incidents.record(_KIND, action, detail, sample_indices=indices, bad_samples=samples, **place)

    def _of_this_epoch(self) -> list[Incident]:
        epoch = self._runtime.current_epoch
        return [each for each in self._incidents.of(_KIND) if (each["epoch"], each["stage"]) == (epoch, "train")]

    def _skipped(self) -> set[int]:
        return {each["batch_idx"] for each in self._of_this_epoch() if each["action"] == "skipped"}

    def _check_budget(self, index: int, error: BaseException, skipping: bool) -> None:
        if len({index, *(each["batch_idx"] for each in self._of_this_epoch())}) > self.max_per_epoch:
            limit = f"max_per_epoch={self.max_per_epoch}"
        elif skipping and self._skipped().issuperset(range(index - self.max_in_a_row, index)):
            limit = f"max_in_a_row={self.max_in_a_row}"
        else:
            return
        reason = f"Loading batch {index} raised {_summary(error)} That is more failures than {limit} allows. "
        raise self._incidents.budget_spent(
            f"{reason}Repair the data, or raise that limit of SkipBadSamples.", _KIND
        ) from error

    def _check_epoch(self, event: Event) -> None:
        """An epoch may be shorter than any limit."""
        count = self._runtime.machine("train_batch").current.completed
        if count and len(self._skipped()) >= count:
            reason = f"No batch of epoch {self._runtime.current_epoch} could be loaded. Repair the data."
            raise self._incidents.budget_spent(reason, _KIND)


def _try_again(event: LoadErrorEvent) -> tuple[list[Any], bool, list[Any]]:
    """The batch in a list if it loads now, whether it raised the same again, and the samples that raise alone."""
    loader, indices = _inner(event.loader), event.indices
    if indices is None or not isinstance(loader, DataLoader):
        return [], False, []
    batched = loader.batch_sampler is not None
    [whole] = _load(loader, [indices if batched or len(indices) != 1 else indices[0]], loader.collate_fn)
    if not isinstance(whole, Exception):
        return [whole], False, []
    if type(whole) is not type(event.error):
        return [], False, []
    each_alone = _load(loader, [[each] for each in indices] if batched else indices, _discard)
    return [], True, [index for index, each in zip(indices, each_alone, strict=True) if isinstance(each, Exception)]


def _inner(loader: Any) -> Any:
    """The `DataLoader` of a `SeededLoader`, or else `loader`."""
    return loader.loader if hasattr(loader, "seeded_batches") else loader


def _load(loader: DataLoader[Any], keys: list[Any], collate: Callable[[Any], Any]) -> list[Any]:
    """What each key gives or raises. If `loader` has workers this has one, since a dataset may only work there."""
    options: dict[str, Any] = (
        {"batch_sampler": keys} if loader.batch_sampler is not None else {"sampler": keys, "batch_size": None}
    )
    if loader.num_workers:
        options.update(num_workers=1, timeout=loader.timeout, multiprocessing_context=loader.multiprocessing_context)
    options.update(collate_fn=collate, worker_init_fn=loader.worker_init_fn, generator=torch.Generator())
    iterator, found = iter(DataLoader(loader.dataset, **options)), []
    for _ in range(len(keys) + 1):  # The last call ends the worker.
        try:
            found.append(next(iterator, None))
        except Exception as error:
            found.append(error.with_traceback(None))
    return found[:-1]


def _discard(samples: Any) -> None:
    pass


def _named(samples: list[Any], stage: str) -> str:
    if not samples:
        return f"this {stage} batch"
    return f"{stage} sample{'s' * (len(samples) > 1)} {', '.join(map(repr, samples))}"


def _summary(error: BaseException) -> str:
    """A worker's error holds its whole traceback, which ends with what was raised there."""
    name, text = type(error).__name__, str(error).strip()
    if text.startswith(f"Caught {name} in "):
        text = text.rpartition(f"{name}: ")[2]
    return f"{name}: {text:.300}".rstrip(".: ") + "."
