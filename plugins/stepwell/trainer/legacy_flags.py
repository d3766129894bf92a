"""Lightning's other spellings: those of 1.5, translated, and those that we don't support, refused.

This is the only place that knows them. `None` always means the default.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from stepwell.strategies.choice import device_indices
from stepwell_runtime.api import MisconfigurationException, limits, nearest

_NO_TPU = "Stepwell runs on the CPU, CUDA, MPS and other types of torch.device."
_NO_APEX = "precision=16 uses torch's own mixed precision."

#: For each flag, the value besides `None` that asks for nothing, and what to do instead.
UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "amp_backend": ("native", _NO_APEX),
    "amp_level": (None, _NO_APEX),
    "distributed_backend": (None, "Give strategy= instead."),
    "ipus": (None, _NO_TPU),
    "log_gpu_memory": (None, "Log torch.cuda.memory_allocated() from a hook instead."),
    "model_registry": (None, "Upload trainer.checkpoint_callback.best_model_path after fit instead."),
    "move_metrics_to_cpu": (False, "Logged values are detached, and are on the CPU after the run."),
    "multiple_trainloader_mode": ("max_size_cycle", "Shorter training loaders cycle; limit_train_batches ends early."),
    "prepare_data_per_node": (None, "Set the attribute of that name on the module or the data module instead."),
    "process_position": (0, "There is one progress bar, at the cursor."),
    "stochastic_weight_avg": (False, "Add the callback WeightAveraging instead."),
    "suggest_integrations": (False, "Stepwell suggests none."),
    "tpu_cores": (None, _NO_TPU),
    "track_grad_norm": (-1, "Log the norms from on_before_optimizer_step instead."),
    "truncated_bptt_steps": (None, "Split the sequence in training_step, under manual optimization, instead."),
    "weights_save_path": (None, "Give ModelCheckpoint(dirpath=...) or default_root_dir instead."),
}

#: For each call, 1.5's name for its loaders.
_OLD_LOADERS = {"fit": "train_dataloader", "validate": "val_dataloaders", "test": "test_dataloaders"}
_OLD_STRATEGIES = ("ddp", "ddp_spawn", "ddp_cpu", "dp", "ddp2")
_SUMMARY_DEPTHS = {None: 1, "top": 1, "full": -1}


def refuse_others(flags: Mapping[str, Any], known: Collection[str]) -> None:
    """Raises for each keyword that isn't among the `known` parameters, unless it's Lightning's and asks for nothing."""
    for name, value in flags.items():
        if name not in UNSUPPORTED:
            raise TypeError(f"Trainer() got an unexpected keyword argument {name!r}.{nearest(name, known)}")
        neutral, instead = UNSUPPORTED[name]
        if value is not None and value != neutral:
            raise MisconfigurationException(f"{name}={value!r} is a Lightning flag that Stepwell lacks. {instead}")


def either(new_name: str, new: Any, old_name: str, old: Any) -> Any:
    """The value of a flag that has two spellings, or `None` if neither was given."""
    if new is not None and old is not None and new != old:
        raise MisconfigurationException(
            f"{new_name}={new!r} contradicts {old_name}, which is its older spelling. Give only {new_name}."
        )
    return old if new is None else new


def take_loaders(fn: str, loaders: dict[str, Any], options: dict[str, Any]) -> None:
    """Moves what a call was given under 1.5's name from its `options` to its `loaders`."""
    name = _OLD_LOADERS.get(fn, "")
    stage = next(iter(loaders))
    if (old := options.pop(name, None)) is None:
        return
    if loaders[stage] is not None:
        raise MisconfigurationException(f"{fn} was given its loaders twice, once as {name}. Leave that one out.")
    loaders[stage] = old


def checkpointing(enable_checkpointing: Any, checkpoint_callback: Any) -> Any:
    if not (checkpoint_callback is None or isinstance(checkpoint_callback, bool)):
        raise MisconfigurationException(
            f"checkpoint_callback={checkpoint_callback!r} must be True or False. Pass a callback in callbacks=[...]."
        )
    return either("enable_checkpointing", enable_checkpointing, "checkpoint_callback", checkpoint_callback)


def progress_bar(enable_progress_bar: Any, refresh_rate: Any) -> tuple[Any, int]:
    """Whether there is a bar, and the batches between its redraws."""
    if refresh_rate is None:
        return enable_progress_bar, 1
    rate = limits.whole_number("progress_bar_refresh_rate", refresh_rate, 0)
    return enable_progress_bar if rate else False, rate


def summary_depth(weights_summary: Any) -> int:
    if not isinstance(weights_summary, str | None) or weights_summary not in _SUMMARY_DEPTHS:
        raise MisconfigurationException(
            f"{weights_summary=} is unknown. Give 'top' or 'full', or enable_model_summary=False for none."
        )
    return _SUMMARY_DEPTHS[weights_summary]


def reloading(every_n_epochs: Any, every_epoch: Any) -> Any:
    name = "reload_dataloaders_every_epoch"
    old = 1 if limits.switch(name, every_epoch) else None
    return either("reload_dataloaders_every_n_epochs", every_n_epochs or None, name, old) or 0


class DeviceFlags(NamedTuple):
    """The four flags as 2.x has them. `num_nodes` stays `None` if it was left out, for a launcher to decide."""

    accelerator: Any
    devices: Any
    strategy: Any
    num_nodes: Any


def device_flags(given: DeviceFlags, gpus: Any, num_processes: Any) -> DeviceFlags:
    accelerator, devices, strategy = ("auto" if each is None else each for each in given[:3])
    num_nodes = limits.whole_number("num_nodes", 1 if given.num_nodes is None else given.num_nodes, 1)
    as_accelerator = accelerator in _OLD_STRATEGIES
    if as_accelerator:
        if strategy != "auto":
            raise MisconfigurationException(
                f"{accelerator=} names a strategy, and so does {strategy=}. Give accelerator='cpu' or 'gpu'."
            )
        accelerator, strategy = "auto", accelerator
    if strategy == "ddp_cpu":
        accelerator = "cpu"
        strategy = "ddp_spawn"
        gpus = None
        as_accelerator = False

    counted = _counted(accelerator, devices, gpus, num_processes)
    if counted is not None:
        accelerator, devices = counted
    elif as_accelerator and devices == "auto":
        accelerator, devices = "cpu", 1  # 1.5 uses a GPU only when told to.
    several = devices not in ("auto", 1) and not (isinstance(devices, Sequence) and len(devices) == 1)

    if strategy in ("dp", "ddp2"):
        if several:
            warnings.warn(
                f"{strategy!r} runs as 'ddp': each device gets a whole batch, not a part of one. "
                "Divide the batch size by the number of devices to train as before.",
                stacklevel=1,
            )
        strategy = "ddp"
    if as_accelerator and accelerator == "cpu" and not several and num_nodes == 1:
        strategy = "auto"
    elif strategy == "auto" and counted is not None and several and num_nodes == 1:
        strategy = "ddp_spawn"
    return DeviceFlags(accelerator, devices, strategy, given.num_nodes and num_nodes)


def _counted(accelerator: Any, devices: Any, gpus: Any, num_processes: Any) -> tuple[str, Any] | None:
    """The accelerator and devices that `gpus` and `num_processes` stand for, if they say anything."""
    processes = None if num_processes is None else limits.whole_number("num_processes", num_processes, 1)
    no_gpus = gpus is None or gpus in (0, "0") or (isinstance(gpus, Sequence) and not gpus)
    counted: tuple[str, Any]
    if not no_gpus:
        if processes not in (None, 1):
            raise MisconfigurationException(f"{num_processes=} counts CPU processes, and {gpus=} was given. Drop one.")
        flag = f"{gpus=}"
        fitting = ("auto", "gpu", "cuda")
        counted = ("cuda", device_indices("gpus", gpus, "cuda"))
    elif gpus is None and (processes is None or (processes == 1 and (accelerator, devices) != ("auto", "auto"))):
        return None
    else:
        flag = f"{num_processes=}" if gpus is None else f"{gpus=}"
        fitting = ("auto", "cpu", "cpu")
        counted = ("cpu", processes or (1 if devices == "auto" else devices))
    if accelerator not in fitting or devices not in ("auto", counted[1], gpus):
        raise MisconfigurationException(
            f"{flag} contradicts {accelerator=} with {devices=}. Give only accelerator and devices."
        )
    return counted
