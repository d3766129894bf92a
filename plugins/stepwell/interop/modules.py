"""What a `LightningModule` and a `LightningDataModule` are given for a run."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any

import torch

from stepwell.hooks.rules import HookRules
from stepwell.hooks.table import REFUSED
from stepwell.interop.classes import visiting_class
from stepwell.interop.kinds import lightning_bases
from stepwell.model import DataModule, Module
from stepwell.model.hyperparameters import is_omegaconf

#: What stays Lightning's, since it works without a trainer and keeps its state in Lightning's attributes.
_SHARED = ("hparams", "hparams_initial", "save_hyperparameters", "load_from_checkpoint")
_OF_MODULES = ("automatic_optimization", "strict_loading", "trainer", "device", "dtype", "freeze", "unfreeze")


class _Module(Module):
    #: Lightning's base class has this hook, which is refused only if the user has written one.
    configure_sharded_model = None

    @property
    def _current_fx_name(self) -> str:
        """Lightning's own `log`, which a `self.log` that was stored before the run still is, takes defaults from it."""
        machine = self.trainer.machine
        if machine("train_batch").is_open:
            return "training_step"
        evaluating = machine("validation_batch").is_open or machine("test_batch").is_open
        return "validation_step" if evaluating else "on_train_epoch_end"

    @_current_fx_name.setter
    def _current_fx_name(self, name: str | None) -> None:
        pass

    @property
    def _witness(self) -> torch.Tensor:
        witness: torch.Tensor = vars(self)["_kept_witness"]
        return witness

    @_witness.setter
    def _witness(self, witness: torch.Tensor) -> None:
        """Lightning's `dtype` and `device` follow only `to` and its kin, which a precision and FSDP don't call."""
        before, vars(self)["_kept_witness"] = self._witness, witness
        vars(self).update({"_dtype": witness.dtype} if witness.dtype != before.dtype else {})
        vars(self).update({"_device": witness.device} if witness.device != before.device else {})

    def _borrowed(self, kept: dict[str, Any]) -> dict[str, Any]:
        # Lightning then builds an object with attributes from the stored hyperparameters, and not a bare dict.
        attributes = is_omegaconf(self.hparams)
        witness = torch.empty(0, dtype=self.dtype if isinstance(self.dtype, torch.dtype) else None)
        return {"_toggled": [], "_kept_witness": witness, "_hparams_from_namespace": attributes}


@cache
def class_for(own: type) -> type:
    bases = lightning_bases(own)
    ours: type
    names: tuple[str, ...]
    if "LightningModule" in bases:
        ours = _Module
        theirs = bases["LightningModule"]
        names = (*_SHARED, *_OF_MODULES)
    else:
        ours = DataModule
        theirs = bases["LightningDataModule"]
        names = (*_SHARED, "from_datasets")
    front = type(ours.__name__, (ours,), {name: inspect.getattr_static(theirs, name) for name in names})
    on_top = _for_torchscript(own) if ours is _Module else {}
    return visiting_class(own, [(front, theirs)], HookRules(not_hooks=REFUSED.keys() - dir(theirs)), **on_top)


def _for_torchscript(own: type) -> dict[str, Any]:
    """What torch.jit.script is to pass over: both sides' properties. It spares `trainer` only in the class itself."""
    lists = ("__jit_unused_properties__", "__jit_ignored_attributes__")
    added = ("_witness", "_current_fx_name")
    spared = {name: [*getattr(own, name, ()), *getattr(Module, name), *added] for name in lists}
    return {**spared, "trainer": inspect.getattr_static(own, "trainer")}
