"""What a script asks of its process, with or without a trainer: a seed, and whether it's the first of several."""

from __future__ import annotations

import functools
import logging
import os
import random
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch

from stepwell_runtime.api import MisconfigurationException, limits

log = logging.getLogger("stepwell")

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_LARGEST_SEED = 2**32 - 1  # NumPy's limit


def seed_everything(seed: int | None = None, workers: bool = False, verbose: bool = True) -> int:
    """Seeds Python, NumPy and torch on every device, and returns the seed.

    Args:
        seed: by default that of the environment variable PL_GLOBAL_SEED, or else 0.
        workers: asks that each loader worker have generators of its own that follow from the seed. A `DataLoader`
            sees to that for all three libraries, so it holds either way.
        verbose: whether to log the seed.
    """
    limits.switch("workers", workers)
    name, given = ("PL_GLOBAL_SEED", os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else ("seed", seed)
    number = limits.whole_number(name, int(given) if isinstance(given, str) and given.isdecimal() else given, 0)
    if number > _LARGEST_SEED:
        raise MisconfigurationException(f"{name}={number} is too large for NumPy. Give at most {_LARGEST_SEED}.")
    random.seed(number)
    torch.manual_seed(number)
    if find_spec("numpy") is not None:
        import numpy

        numpy.random.seed(number)
    if verbose:
        log.info("The seed is %d.", number)
    return number


def rank_zero_only(function: Callable[_Arguments, _Result], default: Any = None) -> Callable[_Arguments, _Result | Any]:
    """Decorates `function` to run in the first process only. In the others it returns `default`."""

    @functools.wraps(function)
    def on_rank_zero(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        return function(*args, **kwargs) if _is_first() else default

    return on_rank_zero


def _is_first() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    if (rank := os.environ.get("RANK", "")).isdecimal():
        return int(rank) == 0
    given = (os.environ.get(name, "") for name in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))
    return not any(int(value) for value in given if value.isdecimal())
