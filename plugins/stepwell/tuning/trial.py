"""A throwaway runtime that computes as the user's trainer would, and writes nothing."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from stepwell.hooks import Hooks
from stepwell.interop.adoption import Adoption
from stepwell.loggers.silent import Silent
from stepwell.metrics import Metrics
from stepwell.model.wrapped import Wrapped
from stepwell.strategies import LossScaling
from stepwell.tuning.snapshot import unchanged
from stepwell_runtime.api import (
    DataModule,
    Generators,
    LoaderEvent,
    MisconfigurationException,
    Module,
    Runtime,
    limits,
    workers,
)

if TYPE_CHECKING:
    from stepwell.trainer import Trainer


class Trial(Runtime):
    """Has the trainer's strategy, precision and optimization flags, and the module's hooks, but no callbacks."""

    def __init__(self, trainer: Trainer, **settings: Any) -> None:
        if trainer.running:
            raise MisconfigurationException(f"A finder was called during {trainer.state.fn}. Call it before.")
        self._trainer = trainer
        self._metrics = Metrics()
        self._undo = ExitStack()
        self.loggers = [Silent() for _ in trainer.loggers]
        self.logger = next(iter(self.loggers), None)
        self.callbacks: list[Any] = []
        scalers = [copy.deepcopy(each) for each in trainer.plugins if isinstance(each, LossScaling)]
        super().__init__(
            plugins=[trainer.strategy, trainer.precision_plugin, *scalers, self._metrics, Hooks([])],
            accumulate_grad_batches=limits.accumulation_at(trainer.accumulate_grad_batches, 0),
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            inference_mode=trainer.inference_mode,
            num_sanity_val_steps=0,
            **settings,
        )
        self.on("prepare_loader.ready", self._keep_loader)
        if (adoption := trainer.find_plugin(Adoption)) is not None:
            adoption.equip_trial(self)

    def attempt(self, method: str, module: Module, data: dict[str, Any], prepare: Any = None) -> None:
        """Calls `prepare` and runs `method`. However that ends, module, data and generators are then as before."""
        generators = Generators()
        generators.use_device(self._trainer.strategy.root_device)
        datamodule = next((each for each in data.values() if isinstance(each, DataModule)), None)
        with generators.untouched(), unchanged(module, datamodule), self._undo:
            # The module's own callbacks would save and log.
            vars(module)["configure_callbacks"] = None
            if isinstance(module, Wrapped):
                module.optimizing = module.optimizing.spare()
            if prepare is not None:
                prepare()
            getattr(self, method)(module, **data)

    def _keep_loader(self, event: LoaderEvent) -> None:
        loader = event.loader
        if isinstance(loader, Iterator):
            raise MisconfigurationException(
                f"The {event.stage} loader {loader!r} can be read only once, and a trial would use it up. "
                "Give an iterable that starts again each time."
            )
        for generator in workers.generators_of(loader):
            self._undo.callback(generator.set_state, generator.get_state())
        # torchdata's loader starts afresh with each pass, and asking for its state would open it.
        if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict") and not isinstance(loader, DataLoader):
            self._undo.callback(loader.load_state_dict, copy.deepcopy(loader.state_dict()))

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """A module's hook may save, but not the weights of a trial."""

    @property
    def lightning_module(self) -> Any:
        return self.module

    def __getattr__(self, name: str) -> Any:
        """What else a module may ask of its trainer, such as `world_size`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._metrics if name.endswith("_metrics") else self._trainer, name)
