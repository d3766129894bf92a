"""Asking for a run's loaders, and keeping a `BatchStream` for each."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from stepwell_runtime.data import workers
from stepwell_runtime.data.own_generators import own_generators
from stepwell_runtime.data.stream import BatchStream
from stepwell_runtime.data.structure import check_loader, flatten, is_collection, is_stateful, length_of, map_loaders
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.signatures import overridden
from stepwell_runtime.state import RunningStage
from stepwell_runtime.visibility import internal

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime

log = logging.getLogger("stepwell")

#: Each stage's short name, as in `val_dataloader` and `limit_val_batches`.
SHORT = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}


class RunData:
    """`trainer.data`: the loaders of each stage. Training has one stream; the other stages have one per loader."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.feeds: dict[str, list[BatchStream]] = {}
        #: Takes a stage and what its provider returned, and turns another library's group of loaders into ours.
        self.convert: Callable[[str, Any], Any] | None = None
        self._given: dict[str, Any] = {}
        #: The keys or indices of each evaluation stage's loaders, if they came in a dict or a list.
        self._keys: dict[str, list[Any] | range] = {}
        self._loaded: dict[str, list[Any]] = {}
        #: The loaders that weren't empty as they were given, though a subscriber may have left none of their batches.
        self._had_batches: set[tuple[str, int]] = set()
        self._saved: dict[str, list[dict[str, Any]]] = {}
        #: The epoch in which the loaders were last asked for again, and the generators just before that.
        self._reload: tuple[int, Any] | None = None
        self._saved_reload: tuple[int, Any] | None = None
        #: Each call of `reload` begins a version of the loaders. These are the epoch and the generators with which
        #: each version of each stage was asked for, so that a rewind can ask in the same way.
        self._version = 0
        self._asked_with: dict[tuple[int, str], tuple[int, Any]] = {}
        self._rewinding = False

    def begin_run(self, given: dict[str, Any]) -> None:
        self._given, self._reload, self._version, self._asked_with, self._rewinding = given, None, 0, {}, False
        self._loaded.clear()

    def provider(self, stage: str) -> Any:
        """A function that returns the stage's loaders, from the call, the data module or the module. Or `None`."""
        if self._given.get(stage) is not None:
            return partial(self._given.get, stage)
        name = f"{SHORT[stage]}_dataloader"
        owners = (self._runtime.datamodule, self._runtime.module)
        return next((getattr(owner, name) for owner in owners if overridden(owner, name)), None)

    def load(self, stage: str) -> list[BatchStream]:
        """The stage's streams. Its loaders are asked for the first time that this is called in a run."""
        if stage not in self._loaded:
            self._ask(stage)
        return self.feeds[stage]

    def loader(self, stage: str, index: int) -> Any:
        """The stage's loader as it was asked for."""
        self.load(stage)
        return self._loaded[stage][index]

    def as_given(self, stage: str) -> Any:
        """The stage's loaders in this run or the last, in the form that they came in: one, a list or a dict."""
        loaders, keys = [stream.loader for stream in self.feeds.get(stage, [])], self._keys.get(stage)
        if not loaders or keys is None:
            return next(iter(loaders), None)
        return loaders if isinstance(keys, range) else dict(zip(keys, loaders, strict=True))

    def sizes(self, stage: str) -> list[int | float]:
        """The number of batches that each loader gives in a pass, in this run or the last."""
        return [stream.size for stream in self.feeds.get(stage, [])]

    def substitute(self, stage: str, index: int, loader: Any) -> BatchStream:
        """The stream for `loader`, which a subscriber may have put in the place of the stage's own."""
        streams = self.feeds[stage]
        if loader is not streams[index].loader:
            # Only within a pass does the subscriber's loader stand for the one that it gave before.
            saved = streams[index].target
            streams[index].resuming &= saved is not None and saved["pulled"] > 0
            self._replace(stage, [loader if at == index else stream.loader for at, stream in enumerate(streams)])
        return self.feeds[stage][index]

    def reload(self) -> None:
        """Asks for this run's loaders again, as a loop does that changes the data: for a new fold, or new labels."""
        self._reload, self._version = None, 1 + max((version for version, _ in self._asked_with), default=0)
        for stage in sorted(self._loaded):
            self._ask(stage, afresh=self._runtime.bus.resume_state.target is None)

    @internal
    def begin_epoch(self, epoch: int) -> None:
        """Brings the loaders up to date before any hook hears of `epoch`, so that a hook has the last word."""
        self.reload_for(epoch)
        for stage in sorted(self._loaded.keys() & {"train", "validation"}):
            for stream in self.feeds[stage]:
                stream.set_stream_epoch(epoch)
                stream.measure()

    def reload_for(self, epoch: int) -> None:
        """Asks for the training and validation loaders again, if `reload_dataloaders_every_n_epochs` says so."""
        runtime, every = self._runtime, self._runtime.reload_dataloaders_every_n_epochs
        due = epoch - epoch % every if every else 0
        saved, self._saved_reload = self._saved_reload, None
        if due == (self._reload[0] if self._reload else 0):
            return
        # A resumed run asks as the unbroken one did: in the same epoch, and with the same generators.
        with runtime.generators.untouched() if due < epoch else nullcontext():
            repeated = saved is not None and saved[0] == due
            if saved is not None and repeated:
                runtime.generators.write(saved[1])
            else:
                for stream in (stream for streams in self.feeds.values() for stream in streams):
                    stream.resuming = False
            self._reload, runtime.current_epoch = (due, runtime.generators.read()), due
            try:
                for stage in sorted(self._loaded.keys() & {"train", "validation"}):
                    self._ask(stage, afresh=due == epoch and not repeated)
            finally:
                runtime.current_epoch = epoch

    def check_not_shared(self) -> None:
        """Refuses a loader that a validation in mid-epoch would start over, under the feet of training."""
        training = [loader for stream in self.feeds["train"] for loader in stream.loaders]
        for loader in (loader for stream in self.feeds["validation"] for loader in stream.loaders):
            if workers.is_persistent(loader) and any(loader is each for each in training):
                raise MisconfigurationException(
                    "One DataLoader with persistent workers serves both training and a validation in mid-epoch, "
                    "and it has only one iterator. Give validation a DataLoader of its own."
                )

    def rewind(self) -> None:
        """Says that the next `seek` is to an earlier position of loaders that are in use."""
        self._rewinding = True

    def close(self) -> None:
        self._given, self._asked_with = {}, {}
        self._loaded.clear()
        for streams in self.feeds.values():
            for stream in streams:
                stream.close()

    def position(self, batch_done: bool) -> dict[str, Any]:
        streams = {stage: [stream.position(batch_done) for stream in streams] for stage, streams in self.feeds.items()}
        reload = self._saved_reload or self._reload
        return {"feeds": {**self._saved, **streams}, "reload": reload, "version": self._version}

    def seek(self, position: dict[str, Any]) -> None:
        version = position.get("version", 0)
        if self._rewinding:
            self._go_back(position, version)
        else:  # The loaders that a resumed run has asked for stand for the saved version.
            self._asked_with |= {(version, stage): each for (_, stage), each in self._asked_with.items()}
        self._saved, self._saved_reload = dict(position["feeds"]), position["reload"]
        self._version, self._rewinding = version, False
        for stage in self._loaded:
            self._hand_over(stage, resuming=True)

    def _go_back(self, position: dict[str, Any], version: int) -> None:
        """Leaves the loaders that a resume from `position` would begin with."""
        runtime, epoch = self._runtime, self._runtime.current_epoch
        then, now = (reload and reload[0] for reload in (position["reload"], self._reload))
        if (version, then) != (self._version, now):
            self._reload, self._version = None, version
            for stage in sorted(self._loaded):
                for stream in self.feeds[stage]:
                    stream.close()
                with runtime.generators.untouched():
                    runtime.current_epoch, generators = self._asked_with.get((version, stage), (epoch, {}))
                    runtime.generators.write(generators)
                    self._ask(stage)
                runtime.current_epoch = epoch
        for stage, streams in self.feeds.items():
            saved = position["feeds"].get(stage, []) if stage in self._loaded else []
            for stream, each in zip(streams, saved, strict=False):
                stream.rewind(each)
            for stream in streams[len(saved) :]:
                stream.close()

    def obstacles(self) -> list[str]:
        """Why the data from the saved position on can't be that of the unbroken run."""
        return [
            reason for stage in sorted(self._loaded) for stream in self.feeds[stage] for reason in stream.obstacles()
        ]

    def _ask(self, stage: str, afresh: bool = False) -> None:
        """If `afresh`, the saved position is older than any new loader, which therefore begins at its beginning."""
        runtime, old = self._runtime, self.feeds.get(stage, [])
        self._asked_with.setdefault((self._version, stage), (runtime.current_epoch, runtime.generators.read()))
        loaders = self._provided(stage)
        self._replace(stage, loaders)
        self._loaded[stage] = loaders
        for before, stream in zip(old, self.feeds[stage], strict=False):
            if afresh and not _share_state(before, stream):
                stream.target = None

    def _provided(self, stage: str) -> list[Any]:
        limit = getattr(self._runtime, f"limit_{SHORT[stage]}_batches")
        provider = self.provider(stage)
        if provider is None or limit == 0:
            return []
        if stage == "validation" and not overridden(self._runtime.module, "validation_step"):
            warnings.warn("There is a validation loader but no validation_step, so nothing is validated.", stacklevel=1)
            return []
        with self._runtime.state.during(RunningStage("validate" if stage == "validation" else stage)):
            loaders = provider() if self.convert is None else self.convert(stage, provider())
        if loaders is None and stage != "train":
            return []
        if stage == "train" or not is_collection(loaders):
            self._keys.pop(stage, None)
            loaders = [loaders]
        elif isinstance(loaders, Mapping):
            self._keys[stage], loaders = list(loaders), list(loaders.values())
        else:
            self._keys[stage] = range(len(loaders))
        if not all(flatten(loader) for loader in loaders):
            raise MisconfigurationException(f"The {stage} loaders are an empty dict. Give at least one loader.")
        return [self._prepare_all(stage, index, loader) for index, loader in enumerate(loaders)]

    def _prepare_all(self, stage: str, index: int, loader: Any) -> Any:
        prepared = map_loaders(partial(self._prepare, stage, index), loader)
        return loader if _same_loaders(prepared, loader) else prepared

    def _prepare(self, stage: str, index: int, loader: Any) -> Any:
        check_loader(loader, stage)
        (self._had_batches.add if length_of(loader) else self._had_batches.discard)((stage, index))
        machine = self._runtime.bus.machines["prepare_loader"]
        fields = machine.fields
        fields.loader, fields.dataloader_idx, fields.stage = loader, index, stage
        machine.run(lambda: check_loader(fields.loader, stage))
        loader, fields.loader = fields.loader, None
        return loader

    def _replace(self, stage: str, loaders: list[Any]) -> None:
        runtime, old = self._runtime, self.feeds.get(stage, [])
        name = f"limit_{SHORT[stage]}_batches"
        limit, streams = getattr(runtime, name), []
        for index, loader in enumerate(loaders):
            before = old[index] if index < len(old) else None
            if before is not None and _same_loaders(before.loader, loader):
                stream = before
            else:
                stream = BatchStream(loader, stage, runtime.generators, self._report_inexact)
                if before is not None:
                    stream.take_over(before.target, before.resuming)
                    before.close()
            stream.flag = name, limit
            if stage not in self._loaded:
                stream.agreed, stream.takes_part = None, False
            stream.measure()
            if stream.length == 0 and (stage, index) not in self._had_batches:
                warnings.warn(f"The {stage} loader is empty, so it is skipped. Check its data.", stacklevel=1)
            elif stream.length and not stream.size:
                log.warning("%s=%s leaves none of %d batches, so they are skipped.", name, limit, stream.length)
            self._add_generators(f"{stage}.{index}", stream.loaders)
            streams.append(stream)
        for stream in old[len(streams) :]:
            stream.close()
        self.feeds[stage] = streams
        self._hand_over(stage, resuming=False)

    def _add_generators(self, prefix: str, loaders: list[Any]) -> None:
        generators = self._runtime.generators
        usual = [generator for each in loaders for generator in workers.generators_of(each)]
        for number, generator in enumerate(usual):
            generators.add(f"{prefix}.{number}", generator)
        for number, loader in enumerate(loaders):
            for path, found in own_generators(loader).items():
                if not any(found.generator is each for each in usual):
                    generators.add(f"{prefix}.{number}{path}", found)

    def _report_inexact(self, reason: str) -> None:
        self._runtime.bus.signal("inexact").announce((reason,))

    def _hand_over(self, stage: str, resuming: bool) -> None:
        for stream, position in zip(self.feeds[stage], self._saved.pop(stage, []), strict=False):
            stream.take_over(position, resuming)

    def __getstate__(self) -> dict[str, Any]:
        # Loaders needn't be picklable, and each run asks for them anew.
        return {**self.__dict__, "feeds": {}, "_given": {}, "_loaded": {}, "_saved": self.position(False)["feeds"]}


def _share_state(first: BatchStream, second: BatchStream) -> bool:
    """Whether the position of one says something about the other, since they have a loader or a dataset in common."""
    return any(
        one is other
        or (is_stateful(dataset := getattr(one, "dataset", None)) and dataset is getattr(other, "dataset", None))
        for one, other in zip(first.loaders, second.loaders, strict=False)
    )


def _same_loaders(first: Any, second: Any) -> bool:
    ones, others = flatten(first), flatten(second)
    return len(ones) == len(others) and all(one is other for one, other in zip(ones, others, strict=True))
