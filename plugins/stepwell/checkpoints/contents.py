"""What goes into a checkpoint from the runtime and the module, and how it's put back."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from stepwell.checkpoints import optimizers
from stepwell.checkpoints.format import lightning, mapping, sharded
from stepwell.checkpoints.format.codec import storable
from stepwell.checkpoints.format.files import CheckpointError
from stepwell.checkpoints.format.pickled import unwrap
from stepwell.checkpoints.frozen import left_out_weights
from stepwell.checkpoints.live import Ties
from stepwell.checkpoints.names import named_for, uncompiled
from stepwell_runtime.api import LOOPS, LoaderPosition, Runtime, TrainerFn, overridden

_NAMED_IN_ERRORS = 3


def stateful_plugins(runtime: Runtime) -> dict[str, Any]:
    """The plugins that have a state, by the key that it's saved under. Several of one kind are numbered."""
    found: dict[str, Any] = {}
    for plugin in runtime.plugins:
        if overridden(plugin, "state_dict") and overridden(plugin, "load_state_dict"):
            key = base = getattr(plugin, "state_key", type(plugin).__name__)
            number = 1
            while key in found:
                number += 1
                key = f"{base}#{number}"
            found[key] = plugin
    return found


def gather(runtime: Runtime, weights_only: bool) -> dict[str, Any]:
    checkpoint: dict[str, Any] = {
        "epoch": runtime.current_epoch,
        "global_step": runtime.global_step,
        "state_dict": runtime.module.state_dict(),
        **lightning.VERSION,
    }
    if weights_only:
        return checkpoint
    checkpoint.update(
        loops={name: getattr(runtime, name).state_dict() for name in LOOPS.values()},
        optimizer_states=[optimizer.state_dict() for optimizer in runtime.optimizers],
        lr_schedulers=[config.scheduler.state_dict() for config in runtime.lr_scheduler_configs],
        callbacks={},
        plugins={key: plugin.state_dict() for key, plugin in stateful_plugins(runtime).items()},
        position=storable_position(runtime.position(TrainerFn.FITTING)),
    )
    if runtime.skipped_batches:
        checkpoint["skipped_batches"] = runtime.skipped_batches
    if overridden(runtime.datamodule, "state_dict"):
        # Lightning's `load_from_checkpoint` looks under the name of the class.
        checkpoint["datamodule"] = checkpoint[type(runtime.datamodule).__qualname__] = runtime.datamodule.state_dict()
    return checkpoint


def storable_position(position: dict[str, Any]) -> dict[str, Any]:
    """`position` without the parts of a step's outputs that can't be saved. They are only for the end hooks."""
    return {**position, "loops": _storable_parts(position["loops"])}


def _storable_parts(value: Any) -> Any:
    if storable(value):
        return value
    if isinstance(value, Mapping):
        return {key: _storable_parts(each) for key, each in value.items()}
    return [_storable_parts(each) for each in value] if isinstance(value, list | tuple) else None


def check_resumable(checkpoint: dict[str, Any], path: str) -> None:
    if "optimizer_states" not in checkpoint:
        raise KeyError(
            f"{path} holds only the weights, and no training state to resume from: it was saved with weights_only "
            "or save_weights_only. To train on from its weights, use load_from_checkpoint and then fit."
        )


def tie(runtime: Runtime, checkpoint: dict[str, Any]) -> None:
    """Ties the objects that are loaded first to the live ones, before anybody reads the checkpoint."""
    ties = Ties(checkpoint, runtime)
    tie_extra_states(ties, runtime.module, checkpoint)
    tie_data_module(ties, runtime.datamodule, checkpoint)
    unwrap_hyperparameters(checkpoint)


def unwrap_hyperparameters(checkpoint: dict[str, Any]) -> None:
    for key in checkpoint:
        if "hyper_parameters" in str(key):
            checkpoint[key] = unwrap(checkpoint[key])[0]


def tie_extra_states(ties: Ties, module: nn.Module, checkpoint: dict[str, Any]) -> None:
    weights = checkpoint["state_dict"]
    own = functools.cache(lambda: {uncompiled(key): each for key, each in module.state_dict().items()})
    for key, state in weights.items():
        if not isinstance(state, torch.Tensor):
            weights[key] = ties.tie(state, functools.partial(lambda key: own().get(uncompiled(key)), key))


def tie_data_module(ties: Ties, datamodule: Any, checkpoint: dict[str, Any]) -> None:
    keys = [key for key in ("datamodule", type(datamodule).__qualname__) if key in checkpoint]
    if keys and datamodule is not None:
        checkpoint.update(dict.fromkeys(keys, ties.tie(checkpoint[keys[0]], lambda: datamodule.state_dict())))


def restore_data_module(runtime: Runtime, checkpoint: dict[str, Any]) -> None:
    datamodule = runtime.datamodule
    # Lightning keeps it under the name of the class.
    state = checkpoint.get("datamodule", checkpoint.get(type(datamodule).__qualname__))
    if state is not None and overridden(datamodule, "load_state_dict"):
        datamodule.load_state_dict(state)


def restore_weights(module: nn.Module, checkpoint: dict[str, Any], path: str) -> None:
    try:
        weights = fitting_weights(module, checkpoint, path)
        _copy_mapped(weights, module)
        module.load_state_dict(weights, strict=_loads_strictly(module))
    except RuntimeError as error:
        raise CheckpointError(f"{path} is for another model than this {type(module).__name__}. {error}") from error


def only_copies_weights(runtime: Runtime) -> bool:
    """Whether no code of the user's will get to see, and so to keep, the weights of a checkpoint that is loaded."""
    owners = runtime.module, runtime.datamodule, *getattr(runtime, "callbacks", ())
    hooked = any(overridden(owner, hook) for owner in owners for hook in ("on_load_checkpoint", "on_hpc_load"))
    heard = not all(each.durable for each in runtime.bus.subscribers("checkpoint_loaded"))
    return not (hooked or heard)


def _copy_mapped(weights: dict[str, Any], module: nn.Module) -> None:
    """Loads the weights that still lie in their file, and puts the module's own in their place."""
    if not (keys := [key for key, each in weights.items() if mapping.is_mapped(each)]):
        return
    own = {} if _adapts_on_loading(module) else module.state_dict()
    for key in keys:
        if type(live := own.get(key)) is torch.Tensor and not (live.is_meta or live.is_sparse) and live.is_contiguous():
            mapping.copy(weights[key], live)
            weights[key] = live
        else:
            mapping.copy(weights[key], copied := torch.empty_like(weights[key]))
            weights[key] = copied


def fitting_weights(module: nn.Module, checkpoint: dict[str, Any], path: str) -> Any:
    """The saved weights as `module` takes them. Raises if they are another model's."""
    own = module.state_dict()
    saved = copy.copy(named_for(module, checkpoint["state_dict"]))
    saved.update({key: sharded.like(each, own.get(key)) for key, each in saved.items()})
    saved.update(left_out_weights(own, checkpoint, path))
    if lazy := {key: each for key, each in own.items() if nn.parameter.is_lazy(each)}:
        # A layer that had no values yet was saved as an empty one, and would be given that shape.
        saved.update({key: each for key, each in lazy.items() if shape_of(saved.get(key)) == (0,)})
    # torch copies what fits before it complains, which would spoil the module's weights.
    if not _adapts_on_loading(module) and (differences := _differences(own, saved, _loads_strictly(module))):
        raise CheckpointError(
            f"{path} is for another model than this {type(module).__name__}: {differences}. "
            "Give a checkpoint of this model."
        )
    return saved


def _loads_strictly(module: nn.Module) -> bool:
    return getattr(module, "strict_loading", True) is not False


def _adapts_on_loading(module: nn.Module) -> bool:
    module = module.get_submodule("")  # For a wrapped model, the model.

    def own_loader(each: nn.Module) -> bool:
        return not type(each)._load_from_state_dict.__module__.startswith("torch.nn.")

    replaced = type(module).load_state_dict is not nn.Module.load_state_dict
    return replaced or any(each._load_state_dict_pre_hooks or own_loader(each) for each in module.modules())


def _differences(own: Mapping[str, Any], saved: Mapping[str, Any], strict: bool) -> str:
    found = [f"it lacks {key}" for key in own if strict and key not in saved]
    found += [f"it has {key}, which the module lacks" for key in saved if strict and key not in own]
    found += [
        f"its {key} has the shape {shape_of(saved[key])}, not {shape_of(own[key])}"
        for key in own
        if key in saved and shape_of(own[key]) not in (None, shape_of(saved[key]))
    ]
    more = f"; and {len(found) - _NAMED_IN_ERRORS} more" if len(found) > _NAMED_IN_ERRORS else ""
    return "; ".join(found[:_NAMED_IN_ERRORS]) + more


def shape_of(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) else None


def restore_training(runtime: Runtime, checkpoint: dict[str, Any], path: str) -> None:
    """Puts back optimizers, schedulers, plugins, counters and the position."""
    schedulers = [config.scheduler for config in runtime.lr_scheduler_configs]
    ties = Ties(checkpoint, runtime)
    # A checkpoint from before the optimizers were made has none, and neither has a trainer that hasn't run.
    if checkpoint["optimizer_states"] and (runtime.running or runtime.optimizers):
        weights = named_for(runtime.module, checkpoint["state_dict"])
        dtypes = {id(each): weights[name].dtype for name, each in runtime.module.named_parameters() if name in weights}

        def load_optimizer(optimizer: Any, state: Any) -> None:
            optimizers.load_state(optimizer, ties.tie(state, optimizer.state_dict), dtypes)

        def load_scheduler(scheduler: Any, state: Any) -> None:
            scheduler.load_state_dict(ties.tie(state, scheduler.state_dict))

        _restore_each("optimizer", runtime.optimizers, checkpoint["optimizer_states"], load_optimizer, path)
        for optimizer in runtime.optimizers:
            # Or a scheduler that steps first in this process would warn that it has come before its optimizer.
            optimizer._opt_called = True  # type: ignore[attr-defined]
        _restore_each("scheduler", schedulers, checkpoint.get("lr_schedulers", []), load_scheduler, path)
    for key, plugin in stateful_plugins(runtime).items():
        if key in checkpoint.get("plugins", {}):
            plugin.load_state_dict(ties.tie(checkpoint["plugins"][key], plugin.state_dict))
    runtime.current_epoch, runtime.global_step = checkpoint.get("epoch", 0), checkpoint.get("global_step", 0)
    for epoch, index in checkpoint.get("skipped_batches", ()):
        runtime.skip_batch(epoch, index)
    restore_loop(runtime, checkpoint, TrainerFn.FITTING)
    if "position" in checkpoint:
        runtime.seek(ties.tie(checkpoint["position"], lambda: _loaders_states(runtime)))
    elif "loops" not in checkpoint:
        # Lightning before 1.6 saved no counters but the epoch that comes next.
        progress = runtime.training_loop.epoch_progress
        progress.total.set(runtime.current_epoch)
        progress.current.set(runtime.current_epoch)
        runtime.fit_loop.restarting = True


def _loaders_states(runtime: Runtime) -> dict[str, Any]:
    """The loaders' present states, each where a position has it."""

    def places(feed: Any) -> dict[str, Any]:
        states = [each.state_dict() if hasattr(each, "state_dict") else None for each in feed.loaders]
        found = (
            LoaderPosition(state=each, resting_state=each, last=(each, {}, 0), notes={"state": each}) for each in states
        )
        return dict.fromkeys(("places", "latest"), tuple(found))

    return {"data": {"feeds": {stage: list(map(places, feeds)) for stage, feeds in runtime.data.feeds.items()}}}


def restore_loop(runtime: Runtime, checkpoint: dict[str, Any], fn: TrainerFn) -> None:
    if (state := checkpoint.get("loops", {}).get(LOOPS[fn])) is not None:
        loop = getattr(runtime, LOOPS[fn])
        loop.load_state_dict(Ties(checkpoint, runtime).tie(state, loop.state_dict))
        loop.restarting = True


def _restore_each(
    kind: str, objects: list[Any], states: list[Any], load: Callable[[Any, Any], None], path: str
) -> None:
    part = "optimizers" if kind == "optimizer" else "optimizer_settings"
    advice = f"Resume with the same configure_optimizers, or give Trainer(reset_on_resume={part!r})."
    if len(objects) != len(states):
        raise CheckpointError(f"{path} has the state of {len(states)} {kind}s, and there are {len(objects)}. {advice}")
    for index, (each, state) in enumerate(zip(objects, states, strict=True)):
        try:
            load(each, state)
        except (ValueError, KeyError) as error:
            raise CheckpointError(f"The state of {kind} {index} in {path} doesn't fit: {error}. {advice}") from error
