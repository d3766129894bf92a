"""The search for the largest batch that fits in memory."""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch

from stepwell_runtime.api import MisconfigurationException, is_out_of_memory


def search(attempt: Callable[[int], int | None], first: int, trials: int, bisect: bool, most: int | None) -> int:
    """The largest size found to fit. `attempt` runs with a size, and returns that of the data if it has one."""
    fits = 0
    fails = None
    size = first if most is None else min(first, most)
    for _ in range(trials):
        try:
            samples = attempt(size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            fails = size
        else:
            most = min(filter(None, (most, samples)), default=None)
            fits = size
        # Here, where the exception no longer holds the failed step's tensors.
        gc.collect()
        torch.cuda.empty_cache()
        if most is not None and fits >= most:
            return most
        if fails is None:
            size = min(size * 2, most or size * 2)
        elif fails - fits > 1 and (bisect or not fits):
            size = (fits + fails) // 2
        else:
            break
    if not fits:
        raise MisconfigurationException(
            f"Memory ran out even with a batch size of {fails}. Give a smaller init_val, a lower precision, or a "
            "smaller model."
        )
    return fits
