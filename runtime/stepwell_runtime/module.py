"""A model, and the methods of it that the loops call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwell_runtime.datamodule import DataSource
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.optim import guards
from stepwell_runtime.signatures import never_compiled, placeholder

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime


class Module(DataSource, nn.Module):
    """An `nn.Module` with steps and optimizers."""

    __jit_unused_properties__ = ["trainer", "current_epoch", "global_step", "device", "dtype"]  # noqa: RUF012

    #: With `False`, `training_step` does its own backward passes and optimizer steps.
    automatic_optimization = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trainer: Runtime | None = None
        self._toggled: list[Tensor] = []
        #: Follows `.to()`, so that even a module without parameters knows its device and type.
        self._witness = torch.empty(0)

    # What a subclass supplies.

    @placeholder
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and returns the loss, a dict with "loss", or `None` to skip the batch."""

    @placeholder
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and `dataloader_idx` if there are several loaders."""

    @placeholder
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes `(batch, batch_idx)`, and `dataloader_idx` if there are several loaders."""

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Returns a batch's predictions. By default, calls the module."""
        return self(batch)

    @placeholder
    def configure_optimizers(self) -> Any:
        """Returns an optimizer, a list, `(optimizers, schedulers)`, one dict or several, or `None`."""

    @placeholder
    def configure_model(self) -> None:
        """Builds layers late: after `setup`, and before weights are loaded or moved. Called in every run."""

    # Automatic optimization, piece by piece.

    @placeholder
    def optimizer_step(
        self,
        epoch: int,
        batch_idx: int,
        optimizer: Optimizer,
        optimizer_idx: Any = 0,
        closure: Callable[[], Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Steps the optimizer. The closure runs `training_step`, `zero_grad` and `backward`, and must be called."""
        optimizer.step(closure=closure or kwargs.get("optimizer_closure") or optimizer_idx)

    @placeholder
    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer, optimizer_idx: int = 0) -> None:
        optimizer.zero_grad()

    @placeholder
    def backward(
        self, loss: Tensor, optimizer: Any = None, optimizer_idx: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(optimizer, Tensor):  # An override passed on the `gradient` of `manual_backward`.
            args = (optimizer, *args)
        loss.backward(*args, **kwargs)

    def lr_scheduler_step(self, scheduler: Any, *args: Any) -> None:
        """Steps a scheduler. An override takes `(scheduler, metric)`; `metric` is `None` unless it's a plateau's."""
        if args and args[-1] is not None:
            scheduler.step(args[-1])
        else:
            scheduler.step()

    @placeholder
    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        *args: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clips before each update, as the trainer's flags say."""
        if len(args) > 1:  # An override passed them on by position, after 1.5's `optimizer_idx` or without it.
            gradient_clip_val, gradient_clip_algorithm = args[-2:]
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    # For manual optimization.

    @never_compiled
    def optimizers(self, use_pl_optimizer: bool = True) -> Any:
        """The optimizer, or the list if there are several. Only steps of the wrapped ones are counted."""
        optimization = self.trainer.optimization
        found: list[Optimizer] = optimization.optimizers
        if use_pl_optimizer:
            found = [optimization.tracked(index) for index in range(len(found))]
        return found[0] if len(found) == 1 else found

    @never_compiled
    def lr_schedulers(self) -> Any:
        """The scheduler, the list if there are several, or `None`."""
        found = [config.scheduler for config in self.trainer.optimization.schedulers]
        return found[0] if len(found) == 1 else found or None

    @never_compiled
    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """`loss.backward(...)`, with the hooks and the loss scaling."""
        if self.automatic_optimization:
            raise MisconfigurationException(
                "manual_backward was called under automatic optimization. Set self.automatic_optimization = False."
            )
        self.trainer.optimization.manual_backward(loss, *args, **kwargs)

    @never_compiled
    def toggle_optimizer(self, optimizer: Optimizer, optimizer_idx: int | None = None) -> None:
        """Turns off the gradients of the parameters that belong to other optimizers only."""
        self.untoggle_optimizer()
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for other in self.trainer.optimizers:
            for parameter in chain.from_iterable(group["params"] for group in other.param_groups):
                if parameter.requires_grad and id(parameter) not in own:
                    parameter.requires_grad = False
                    self._toggled.append(parameter)

    @never_compiled
    def untoggle_optimizer(self, optimizer: Any = None) -> None:
        """Undoes `toggle_optimizer`."""
        while self._toggled:
            self._toggled.pop().requires_grad = True

    @contextmanager
    def toggled_optimizer(self, optimizer: Optimizer) -> Iterator[None]:
        self.toggle_optimizer(optimizer)
        try:
            yield
        finally:
            self.untoggle_optimizer(optimizer)

    @never_compiled
    def clip_gradients(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clips the optimizer's gradients. What isn't given is taken from the trainer's flags."""
        guards.check_clipping(gradient_clip_val, gradient_clip_algorithm)
        self.trainer.optimization.clip(
            optimizer,
            self.trainer.gradient_clip_val if gradient_clip_val is None else gradient_clip_val,
            gradient_clip_algorithm or self.trainer.gradient_clip_algorithm,
        )

    # What it knows about itself and the run.

    @property
    def trainer(self) -> Any:
        """The runtime that last ran this module."""
        if self._trainer is None:
            raise RuntimeError(f"This {type(self).__name__} has no trainer yet. It gets one when a run begins.")
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        for each in self.modules():
            if isinstance(each, Module):
                each._trainer = trainer

    @property
    def current_epoch(self) -> int:
        return 0 if self._trainer is None else self._trainer.current_epoch

    @property
    def global_step(self) -> int:
        return 0 if self._trainer is None else self._trainer.global_step

    @property
    def device(self) -> torch.device:
        return self._witness.device

    @property
    def dtype(self) -> torch.dtype:
        return self._witness.dtype

    def freeze(self) -> None:
        """Turns off all gradients, and enters evaluation mode."""
        self.requires_grad_(False).eval()

    def unfreeze(self) -> None:
        """Turns on all gradients, and enters training mode."""
        self.requires_grad_(True).train()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._witness = fn(self._witness)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trainer": None}  # type: ignore[no-untyped-call]
