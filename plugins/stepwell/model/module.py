"""The module that users subclass: the core's, with hooks, logging and hyperparameters."""

from __future__ import annotations

import inspect
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepwell.checkpoints import contents
from stepwell.checkpoints.format import files
from stepwell.checkpoints.frozen import left_out_weights
from stepwell.checkpoints.live import Ties
from stepwell.checkpoints.names import named_for
from stepwell.hooks.signature import fit_hook
from stepwell.metrics.methods import LogMethods
from stepwell.model.hook_methods import ModuleHooks
from stepwell.model.hyperparameters import HasHyperparameters
from stepwell.model.stored import build
from stepwell.strategies import Strategy
from stepwell.strategies.tensors import move_to_device
from stepwell_runtime import api as core
from stepwell_runtime.api import map_tensors, overridden

_Module = TypeVar("_Module", bound="Module")


class Module(ModuleHooks, HasHyperparameters, LogMethods, core.Module):
    """An `nn.Module` with steps, optimizers and hooks."""

    __jit_unused_properties__ = [  # noqa: RUF012
        *core.Module.__jit_unused_properties__,
        *("hparams", "hparams_initial", "logger", "loggers", "global_rank", "local_rank", "on_gpu"),
    ]
    __jit_ignored_attributes__ = ["trainer"]  # noqa: RUF012

    CHECKPOINT_HYPER_PARAMS_KEY = "hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "hparams_type"

    #: Whether a checkpoint's weights must match the module's exactly, unless `strict=` says.
    strict_loading = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # torch.jit.script reads every property, and `trainer` may raise. It spares one only if it's the class's own.
        cls.trainer = inspect.getattr_static(cls, "trainer")  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: An input for `forward`, with which the model summary shows sizes. A tuple or a dict is unpacked.
        self.example_input_array: Any = getattr(self, "example_input_array", None)

    @classmethod
    def load_from_checkpoint(
        cls: type[_Module],
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool = True,
        **overrides: Any,
    ) -> _Module:
        """Builds the module with the checkpoint's hyperparameters, and gives it the checkpoint's weights.

        Args:
            checkpoint_path: a path-like, an fsspec URL or an http(s) URL.
            map_location: where the weights go, as in `torch.load`.
            hparams_file: a YAML or CSV file whose hyperparameters are used instead of the checkpoint's.
            strict: whether the weights' names must match exactly; by default, `strict_loading`.
            weights_only: with `False`, the file may hold any object, and can run any code.
            overrides: arguments of `__init__` that replace the saved ones, or supply those that weren't saved.
        """
        checkpoint = files.read_for_owner(checkpoint_path, map_location, weights_only)
        module = build(cls, checkpoint, hparams_file, overrides, trusted=not weights_only)
        if overridden(module, "configure_model"):
            module.configure_model()
        ties = Ties(checkpoint, owner=module)
        contents.tie_extra_states(ties, module, checkpoint)
        if overridden(module, "on_load_checkpoint"):
            with ties.for_hooks(checkpoint, [module]):
                fit_hook(module, "on_load_checkpoint", ("checkpoint",)).call(checkpoint=checkpoint)
        weights = named_for(module, checkpoint["state_dict"])
        devices = {each.device for each in weights.values() if isinstance(each, Tensor)}
        if files.FROZEN in checkpoint:
            weights.update(left_out_weights(module.state_dict(), checkpoint, str(checkpoint_path)))
        result = module.load_state_dict(weights, strict=module.strict_loading if strict is None else strict)
        if result is not None and (result.missing_keys or result.unexpected_keys):
            warnings.warn(
                f"The checkpoint doesn't match {cls.__name__}. Left as they were built: {result.missing_keys}. "
                f"Not used: {result.unexpected_keys}.",
                stacklevel=2,
            )
        return module.to(devices.pop()) if len(devices) == 1 else module

    @property
    def loggers(self) -> list[Any]:
        """The trainer's loggers. None without a trainer."""
        return list(getattr(self._trainer, "loggers", ()))

    @property
    def logger(self) -> Any:
        """The trainer's first logger, or `None`."""
        return getattr(self._trainer, "logger", None)

    @property
    def global_rank(self) -> int:
        """The index of this process among all."""
        return 0 if self._trainer is None else int(self._trainer.global_rank)

    @property
    def local_rank(self) -> int:
        """The index of this process on its machine."""
        return 0 if self._trainer is None else int(self._trainer.local_rank)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def print(self, *args: Any, **kwargs: Any) -> None:
        """The built-in `print`, on the first process only."""
        getattr(self._trainer, "print", print)(*args, **kwargs)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Each tensor or number in `data` as a tensor of all processes' values. One process adds no dimension."""
        data = _as_tensors(data, self.device)
        if self._trainer is not None and isinstance(strategy := self._trainer.ranks, Strategy):
            return strategy.all_gather(data, group=group, sync_grads=sync_grads)
        return data if sync_grads else map_tensors(Tensor.detach, data)


def _as_tensors(data: Any, device: torch.device) -> Any:
    if type(data) is dict:
        return {key: _as_tensors(each, device) for key, each in data.items()}
    if type(data) in (list, tuple):
        return type(data)(_as_tensors(each, device) for each in data)
    if isinstance(data, int | float) or hasattr(data, "__array__"):
        return torch.as_tensor(data, device=device)
    return move_to_device(data, device)
