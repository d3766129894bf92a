"""`on_save_checkpoint` and `on_load_checkpoint`, for the runtime's own checkpoints.

The hooks get a checkpoint of their own, with Lightning's keys, which is stored inside ours and shares its tensors. So
one that swaps in averaged weights, renames them or drops the optimizers takes nothing away from a resume.
"""

from __future__ import annotations

import copy
from typing import Any

from stepwell.checkpoints.format.pickled import unwrap
from stepwell.checkpoints.live import Ties
from stepwell.lightning.package import is_stock

_KEY, _FROZEN = "for_hooks", "frozen_left_out"
_SHARED = ("epoch", "global_step", "pytorch-lightning_version", "state_dict", "optimizer_states", "lr_schedulers")
_HOOKS = "on_save_checkpoint on_load_checkpoint"


def save(trainer: Any, checkpoint: dict[str, Any], weights_only: bool) -> None:
    module, data, call = trainer.lightning_module, trainer.datamodule, trainer._package.call
    if all(is_stock(each, _HOOKS, "Callback", "CheckpointHooks") for each in (module, *trainer.callbacks)):
        return
    keys = (*_SHARED, "callbacks", type(data).__qualname__)
    theirs = {key: copy.copy(checkpoint[key]) for key in keys if key in checkpoint}
    theirs["loops"] = trainer._checkpoint_connector._get_loops_state_dict()
    for owner in (module, data):
        if owner is not None and owner.hparams:
            theirs[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(owner.hparams)
            theirs[owner.CHECKPOINT_HYPER_PARAMS_NAME] = getattr(owner, "_hparams_name", None)
    if not weights_only:
        call._call_callbacks_on_save_checkpoint(trainer, theirs)
    call._call_lightning_module_hook(trainer, "on_save_checkpoint", theirs)
    # The frozen weights that a hook has dropped may be nearly all of a large model, and the script loads them anyway.
    frozen = (name for name, each in module.named_parameters() if not each.requires_grad)
    dropped = [name for name in frozen if name in checkpoint["state_dict"] and name not in theirs.get("state_dict", ())]
    for name in dropped:
        del checkpoint["state_dict"][name]
    checkpoint[_KEY], checkpoint[_FROZEN] = theirs, dropped


def load(trainer: Any, checkpoint: dict[str, Any], ties: Ties) -> None:
    module, theirs = trainer.lightning_module, checkpoint.pop(_KEY, None)
    if theirs is None:
        return
    theirs.update({key: unwrap(theirs[key])[0] for key in theirs if key in _SHARED or "hyper_parameters" in str(key)})
    with ties.for_hooks(theirs, [module, *trainer.callbacks]):
        trainer._package.call._call_lightning_module_hook(trainer, "on_load_checkpoint", theirs)
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, module, theirs)
    checkpoint["state_dict"].update({name: module.get_parameter(name).detach() for name in checkpoint[_FROZEN]})
