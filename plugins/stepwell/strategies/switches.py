"""The switches of torch that a `Trainer`'s flags can throw."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from stepwell_runtime.api import Event, MisconfigurationException, Order, Runtime


class Algorithms:
    """Tells torch, for the whole process and for good, which kernels it may pick. `None` leaves a switch alone."""

    def __init__(self, deterministic: bool | str | None = None, benchmark: bool | None = None) -> None:
        if not (deterministic is None or isinstance(deterministic, bool) or deterministic == "warn"):
            raise MisconfigurationException(f"{deterministic=} is not allowed. Give True, False or 'warn'.")
        if deterministic and benchmark:
            warnings.warn(
                "benchmark=True lets cuDNN pick kernels by their timing, so runs may differ in spite of "
                "deterministic. Leave benchmark out.",
                stacklevel=1,
            )
        self.deterministic = deterministic
        self.benchmark = False if deterministic and benchmark is None else benchmark

    def attach(self, runtime: Runtime) -> None:
        self._throw()
        # Another trainer may have been built since, or this one unpickled in a new process.
        runtime.on("run.ready", self._throw, order=Order.PLACE, durable=True)

    def _throw(self, event: Event | None = None) -> None:
        if self.benchmark is not None:
            torch.backends.cudnn.benchmark = self.benchmark
        if self.deterministic is not None:
            torch.use_deterministic_algorithms(bool(self.deterministic), warn_only=self.deterministic == "warn")
        if self.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


class AnomalyDetection:
    """Runs with autograd's anomaly detection, which names the operation that made a nan gradient."""

    def attach(self, runtime: Runtime) -> None:
        runtime.bus.around("run", self._detect, order=Order.PLACE)

    def _detect(self, event: Event, work: Callable[[], Any]) -> Any:
        with torch.autograd.set_detect_anomaly(True):
            return work()
