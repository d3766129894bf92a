"""Where a checkpoint stood and whether it's whole, as plain data and in words."""

from __future__ import annotations

import math
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from stepwell import storage
from stepwell.checkpoints import CheckpointError, search
from stepwell.checkpoints.format import files, parts, sharded
from stepwell.checkpoints.format.pickled import unwrap
from stepwell.cli.train import paths
from stepwell.remote.position_text import path_text
from stepwell_runtime.api import MisconfigurationException

_LONGEST_VALUE = 200
_MOST_LEVELS = 20


def load(path: str) -> search.Loaded:
    """Reads and checks all of it. Of a folder of auto-saves it takes the latest, even if an earlier one is whole."""
    paths.check_store(path)
    try:
        full = storage.normalize(path)
        full = next(iter(storage.shared_files_in(full)), full)
        if (
            storage.is_local(full)
            and storage.folders_in(full) + storage.files_in(full)
            and not sharded.is_sharded(full)
        ):
            raise IsADirectoryError
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's remarks about a file that it goes on to refuse.
            loaded = search.load(full, weights_only=True)
            unwrap(loaded.checkpoint)
    except IsADirectoryError:
        raise MisconfigurationException(f"{path} is a folder, not a checkpoint. Name a checkpoint in it.") from None
    except (OSError, ImportError) as error:
        reason = getattr(error, "strerror", None)
        raise MisconfigurationException(f"{path} can't be read: {reason}." if reason else str(error)) from None
    except CheckpointError as error:
        text = str(error)
        if "without running code" in text:  # That isn't damage, and the way out that it names is not open here.
            raise MisconfigurationException(
                f"{text.partition('. If you')[0]}, which this command never does."
            ) from None
        if "In PyTorch 2.6" in text:  # torch's advice on a plain pickle or TorchScript is no way out either.
            raise CheckpointError(f"{path} is damaged, or not a checkpoint: torch can't read it as data.") from None
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{path} is not laid out as a checkpoint is: {type(error).__name__}: {error}") from None
    if not isinstance(loaded.checkpoint["state_dict"], dict):
        raise CheckpointError(f"{path} is not laid out as a checkpoint is: its state_dict holds no weights.")
    return loaded


def of(path: str) -> dict[str, Any]:
    """Raises only if there is nothing to judge. What is wrong with a checkpoint is listed under "problems"."""
    try:
        loaded = load(path)
        return {"path": path, **_plain(_described(loaded))}
    except CheckpointError as error:
        return {"path": path, "whole": False, "problems": [str(error)]}
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, OSError) as error:
        problem = f"{path} is not laid out as a checkpoint is: {type(error).__name__}: {error}"
        return {"path": path, "whole": False, "problems": [problem]}


def verdict(found: dict[str, Any]) -> str:
    if found["problems"]:
        return " ".join(found["problems"])
    counters = {"epoch": found["epoch"], "step": found["global_step"]}
    where = ", ".join(f"{name} {value}" for name, value in counters.items() if value is not None)
    return f"whole, at {where}" if where else "whole"


def lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"{found['path']}: {verdict(found)}"
    if not found["whole"]:
        return
    if not found["resumable"]:
        resume = "no, it holds only the weights"
    else:
        resume = "not exact: " + found["inexact"] if found["inexact"] else "exact"
    rows = {
        "model": found["model"],
        "written": " at ".join(filter(None, [f"by {found['written_by']}", found["saved_at"]])),
        "epoch": found["epoch"],
        "step": found["global_step"],
        "position": path_text(found["position"]) or None,
        "ranks": f"{found['ranks']}, as {found['layout']}" if found["ranks"] else None,
        "weights": f"{found['tensors']:,} tensors, {found['values']:,} values",
        "frozen": f"{found['frozen']:,} more tensors, which loading takes from the model" if found["frozen"] else None,
        "resume": resume,
        "left out": ", ".join(found["left_out"]) or None,
    }
    yield from (f"  {name:<9}{value}" for name, value in rows.items() if value is not None)
    for key, title in (("hyperparameters", "hyperparameters"), ("data_hyperparameters", "the data's hyperparameters")):
        if found[key]:
            yield f"  {title}"
            yield from (f"    {name} = {brief(value)}" for name, value in found[key].items())


def brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def _described(loaded: search.Loaded) -> dict[str, Any]:
    checkpoint = loaded.checkpoint
    header, position = checkpoint.get(files.HEADER, {}), checkpoint.get("position")
    weights = {key: each for key, each in checkpoint["state_dict"].items() if isinstance(each, torch.Tensor)}
    resumable = "optimizer_states" in checkpoint
    torn = header.get("torn")
    problems = [f"It is torn: it was saved when {torn}. Use an earlier checkpoint."] if torn else []
    # An inf may be meant, in a mask or a running extreme, and a file doesn't say which tensors are parameters.
    if not torn and (name := next((key for key, each in weights.items() if _has_nan(each)), None)):
        problems.append(f"Its {name} holds nan. Use an earlier checkpoint.")
    inexact = torn or header.get("inexact") or (None if position else "it has no position, only counters")
    if not inexact and loaded.left_out:
        inexact = "some of its values load only with weights_only=False"
    processes = checkpoint.get("recovery", {}).get("settings", {}).get("the number of processes")
    lightning = checkpoint.get("pytorch-lightning_version")
    layout = "shards" if sharded.is_sharded(loaded.path) else "a file each" if header.get("parts") else "one file"
    return {
        "whole": True,
        "problems": problems,
        "frozen": len(checkpoint.get(files.FROZEN, ())),
        "model": header.get("experiment", {}).get("class"),
        "written_by": f"Stepwell {header.get('version')}"
        if header
        else f"Lightning {lightning}"
        if lightning
        else "torch",
        "saved_at": header.get("saved_at") and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(header["saved_at"])),
        "epoch": checkpoint.get("epoch"),
        "global_step": checkpoint.get("global_step"),
        "position": [_pass(each, position) for each in position["open"]] if position else [],
        "layout": layout,
        "ranks": int(processes)
        if processes
        else 1 + len(checkpoint[parts.RANKS])
        if parts.RANKS in checkpoint
        else None,
        "resumable": resumable,
        "torn": torn and str(torn),
        "inexact": str(inexact) if resumable and inexact else None,
        "tensors": len(weights),
        "values": sum(each.numel() for each in weights.values()),
        "left_out": loaded.left_out,
        "hyperparameters": _as_dict(checkpoint.get("hyper_parameters")),
        "data_hyperparameters": _as_dict(checkpoint.get("datamodule_hyper_parameters")),
    }


def _pass(entry: dict[str, Any], position: dict[str, Any]) -> str:
    name = entry["machine"]
    number = position["machines"].get(name, {}).get("current", {}).get("ready", 0) - 1
    counted = name.endswith(("_batch", "_epoch")) and number >= 0
    return f"{name} {number} {entry['reached']}" if counted else f"{name} {entry['reached']}"


def _has_nan(tensor: torch.Tensor) -> bool:
    ordinary = tensor.layout is torch.strided and not tensor.is_meta
    return ordinary and (tensor.is_floating_point() or tensor.is_complex()) and bool(tensor.isnan().any())


def _as_dict(value: Any) -> dict[Any, Any]:
    return dict(vars(value) if isinstance(value, Namespace) else value or {})


def _plain(value: Any, level: int = 0) -> Any:
    """`value` as JSON can hold it."""
    if isinstance(value, Mapping | Namespace) and level < _MOST_LEVELS:
        return {str(key): _plain(each, level + 1) for key, each in _as_dict(value).items()}
    if isinstance(value, list | tuple) and level < _MOST_LEVELS:
        return [_plain(each, level + 1) for each in value]
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
