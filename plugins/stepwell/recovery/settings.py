"""The settings that decide what training computes, so that a resume can say which have changed."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from stepwell_runtime.api import Runtime, length_of

_CHECKED_INDICES = 256
_FLAGS = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "val_check_interval",
    "check_val_every_n_epoch",
    "reload_dataloaders_every_n_epochs",
)
OPTIMIZERS = "the optimizers"
SCHEDULERS = "the schedulers"
#: Checkpoints have the first in a setting's name, and a warning says the second.
_SPLIT_KEY = "(give random_split a seeded generator)"
_SPLIT_WORDS = "(the indices of a Subset; if random_split draws them, give it a seeded generator)"


def settings_of(runtime: Runtime) -> dict[str, str]:
    """Each setting, by the words that a warning uses for it."""
    settings: dict[str, Any] = {name: getattr(runtime, name) for name in _FLAGS}
    settings["precision"] = getattr(runtime, "precision", None)
    settings["the number of processes"] = runtime.world_size
    settings["the device"] = runtime.module.device.type
    settings["the version of torch"] = torch.__version__
    settings[OPTIMIZERS] = [type(each).__name__ for each in runtime.optimizers]
    settings[SCHEDULERS] = [type(each.scheduler).__name__ for each in runtime.lr_scheduler_configs]
    return {**{name: str(value) for name, value in settings.items()}, **data_settings_of(runtime)}


def in_plain_words(runtime: Runtime) -> dict[str, str]:
    return {name.removesuffix(f" {_SPLIT_KEY}"): value for name, value in settings_of(runtime).items()}


def data_settings_of(runtime: Runtime) -> dict[str, str]:
    settings: dict[str, Any] = {}
    for stage, words in (("train", "training"), ("validation", "validation")):
        loaders = [loader for feed in runtime.data.feeds.get(stage, []) for loader in feed.loaders]
        described: dict[str, list[Any]] = {
            "the {} batch size": [getattr(each, "batch_size", None) for each in loaders],
            "the length of the {} data": [length_of(getattr(each, "dataset", each)) for each in loaders],
            f"the checksum of the {{}} split {_SPLIT_KEY}": list(map(split_of, loaders)),
            "the number of {} batches": runtime.data.sizes(stage),
            "the {} sampler": [type(each.sampler).__name__ if hasattr(each, "sampler") else None for each in loaders],
            "the {} loader's num_workers": [getattr(each, "num_workers", None) for each in loaders],
        }
        settings.update(
            {name.format(words): found[0] if len(found) == 1 else found for name, found in described.items()}
        )
    return {name: str(value) for name, value in settings.items()}


def with_present_lengths(settings: dict[str, str], runtime: Runtime) -> dict[str, str]:
    """`settings`, for data that may have grown or shrunk since training began."""
    settings = dict(settings)
    for stage, words in (("train", "training"), ("validation", "validation")):
        loaders = [loader for feed in runtime.data.feeds.get(stage, []) for loader in feed.loaders]
        # The length of any other loader may take work to count, or differ from pass to pass.
        if loaders and all(hasattr(each, "dataset") or isinstance(each, Sequence) for each in loaders):
            found = [length_of(getattr(each, "dataset", each)) for each in loaders]
            name = f"the length of the {words} data"
            length = str(found[0] if len(found) == 1 else found)
            if settings.get(name, length) != length:
                settings[name] = length
                settings.pop(f"the number of {words} batches", None)  # It follows only when the next pass begins.
    return settings


def split_of(data: Any) -> int:
    """A checksum of the samples that were chosen from a larger dataset. They are often drawn anew in each `setup`."""
    if isinstance(data, ConcatDataset):
        return zlib.crc32(repr(list(map(split_of, data.datasets))).encode())
    if isinstance(data, Subset):
        places = range(0, len(data.indices), max(1, len(data.indices) // _CHECKED_INDICES))
        return zlib.crc32(" ".join(_text(data.indices[at]) for at in places).encode(), split_of(data.dataset))
    inner = getattr(data, "__dict__", {})
    return split_of(inner.get("dataset", inner.get("subset"))) if inner and inner.get("dataset") is not data else 0


def _text(index: Any) -> str:
    return ascii(index.tolist() if hasattr(index, "tolist") else index)


def changes(saved: dict[str, str], present: dict[str, str]) -> list[str]:
    """One reason for an inexact resume, if any setting has changed."""
    changed = [name for name in saved if name in present and saved[name] != present[name]]
    listed = ", ".join(f"{name} was {saved[name]} and is now {present[name]}" for name in changed)
    listed = listed.replace(_SPLIT_KEY, _SPLIT_WORDS)
    part = "optimizers" if OPTIMIZERS in changed else "optimizer_settings" if SCHEDULERS in changed else None
    way_out = f", or give Trainer(reset_on_resume={part!r})" if part else ""
    return [f"{listed} (use the settings of the saved run{way_out})"] if changed else []
