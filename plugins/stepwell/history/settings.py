"""What a run was started with, as flat plain data."""

from __future__ import annotations

import dataclasses
import enum
import functools
import os
import platform
import shlex
import subprocess
import sys
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from stepwell.history.secrets import Secrets, is_secret
from stepwell.recovery import settings as resume_settings
from stepwell_runtime.api import Runtime, __version__

_FLAGS = """
    max_epochs min_epochs max_steps min_steps max_time limit_train_batches limit_val_batches num_sanity_val_steps
    overfit_batches deterministic benchmark sync_batchnorm use_distributed_sampler heal
"""
_LIBRARIES = ("numpy", "lightning", "pytorch_lightning", "torchmetrics", "transformers", "datasets")
_MOST_VALUES, _DEEPEST, _LONGEST_TEXT = 1000, 6, 500


def script() -> str:
    return str(getattr(sys.modules.get("__main__"), "__file__", None) or "")


def working_folder() -> str:
    """The one that the command was given in, if the script's path shows that it has changed since."""
    given = sys.argv[0] if sys.argv else ""
    if given and not os.path.isabs(given) and not os.path.exists(given) and script().endswith(os.sep + given):
        return script().removesuffix(os.sep + given)
    return os.getcwd()


def command(secrets: Secrets) -> list[str]:
    return secrets.in_command([sys.executable, *(each[:4096] for each in sys.orig_argv[1:_MOST_VALUES])])


def settings_of(runtime: Runtime, secrets: Secrets, loaded: bool) -> dict[str, Any]:
    """`loaded` says that the run has got as far as its optimizers and its data."""
    module, trainer = runtime.module, getattr(runtime, "trainer", runtime)
    libraries = {name: vars(sys.modules[name]).get("__version__") for name in _LIBRARIES if name in sys.modules}
    nested: dict[str, Any] = {
        "seed": torch.initial_seed(),
        "git commit": _commit(os.path.dirname(script()) or os.getcwd()),
        "script checksum": _checksum(script()),
        "module": type(module).__name__,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), "torch": torch.__version__, "stepwell": __version__},
        "libraries": libraries,
        "flags": {name: getattr(trainer, name) for name in _FLAGS.split() if hasattr(trainer, name)},
        "callbacks": [type(each).__name__ for each in getattr(runtime, "callbacks", ())],
    }
    if loaded:
        nested["flags"].update(resume_settings.in_plain_words(runtime))
        for index, optimizer in enumerate(runtime.optimizers):
            groups = [{key: each[key] for key in each if "param" not in key} for each in optimizer.param_groups[:4]]
            nested[f"optimizer {index}"] = groups[0] if len(groups) == 1 else dict(enumerate(groups))
    nested["hparams"] = getattr(module, "hparams", None) or {}
    nested["datamodule"] = getattr(runtime.datamodule, "hparams", None) or {}
    found = dict(islice(_flattened("", nested, secrets, 0), _MOST_VALUES))
    found["command"] = shlex.join(command(secrets)[1:])
    return {name: secrets.in_text(each) if isinstance(each, str) else each for name, each in found.items()}


def _flattened(name: str, value: Any, secrets: Secrets, depth: int) -> Iterator[tuple[str, Any]]:
    if is_secret(name) and not isinstance(value, bool | None):
        yield name, secrets.hide(value if isinstance(value, str) else "")
        return
    if isinstance(value, Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", value)
    # Read through OmegaConf, "${oc.env:NAME}" would give the variable's value.
    if (omegaconf := sys.modules.get("omegaconf")) is not None and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Mapping) and depth < _DEEPEST and value is not os.environ:
        for key, each in value.items():
            yield from _flattened(f"{name}.{key}"[-200:] if name else key, each, secrets, depth + 1)
    else:
        yield name, _plain(value, depth)


def _plain(value: Any, depth: int) -> Any:
    """An object is given by its class, since its repr may be huge, hold an address or wait for a device."""
    if value is None or type(value) in (bool, float) or (type(value) is int and -(2**63) <= value < 2**64):
        return value
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return str([_plain(each, depth + 2) for each in value[:32]])[:_LONGEST_TEXT]
    if isinstance(value, str | os.PathLike | enum.Enum | torch.dtype | torch.device) or hasattr(type(value), "real"):
        return "Tensor" if isinstance(value, torch.Tensor) else str(value)[:_LONGEST_TEXT]
    if type(value).__module__ == "datetime":
        return str(value)
    return str(value.__qualname__ if isinstance(value, type | type(_plain)) else type(value).__name__)


@functools.cache
def _commit(folder: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        ask = ["git", "rev-parse", "HEAD"]
        return subprocess.check_output(ask, cwd=folder, text=True, stderr=subprocess.DEVNULL, timeout=2).strip()
    return None


def _checksum(path: str) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        return f"{zlib.crc32(file.read(1 << 22)):08x}"
    return None
