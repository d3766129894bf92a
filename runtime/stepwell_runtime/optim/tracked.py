"""The optimizer as a module sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from stepwell_runtime.signatures import never_compiled

if TYPE_CHECKING:
    from stepwell_runtime.runtime import Runtime

_TORCHS_ZERO_GRAD = Optimizer.zero_grad

TORN_UPDATE = "an optimizer was in the middle of its update"


class Veto(BaseException):
    """Leaves `optimizer.step` from its closure, and so before the update."""


def clear_gradients(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()`. torch's own spends most of its time on a profiler's label, so its work is done here."""
    if getattr(optimizer.zero_grad, "__func__", None) is not _TORCHS_ZERO_GRAD:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


class TrackedOptimizer(Optimizer):
    """Stands in for the user's `optimizer`, so that its steps are counted and signalled under manual optimization."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime | None = None, index: int = 0) -> None:
        # Optimizer.__init__ is left out: all of its state is the real optimizer's.
        self.__dict__.update(optimizer=optimizer, _runtime=runtime, _index=index)

    optimizer: Optimizer
    _runtime: Runtime | None
    _index: int

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        runtime = self._runtime
        if runtime is None or runtime.bus.machines["optimizer_step"].state == "started":
            return self.optimizer.step(closure=closure, **kwargs) if kwargs else self.optimizer.step(closure=closure)
        machine = runtime.bus.machines["optimizer_step"]
        self._introduce(runtime)
        result = machine.begin(self._step_manually, runtime, closure, kwargs)
        if not runtime.fields.skip_update:
            runtime.global_step += 1
            runtime.optimization.note_own_step()
        machine.finish()
        return result

    @never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        runtime = self._runtime
        if runtime is None or runtime.bus.machines["zero_grad"].is_open:
            self.optimizer.zero_grad(*args, **kwargs)
        else:
            self._introduce(runtime)
            runtime.bus.machines["zero_grad"].run(lambda: self.optimizer.zero_grad(*args, **kwargs))

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """Inside, only this optimizer's parameters get gradients. Without `sync_grad`, they stay on this process."""
        assert self._runtime is not None
        optimization = self._runtime.optimization
        self._runtime.module.toggle_optimizer(self)
        before, optimization.local_gradients = optimization.local_gradients, not sync_grad
        try:
            yield
        finally:
            optimization.local_gradients = before
            self._runtime.module.untoggle_optimizer(self)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def _introduce(self, runtime: Runtime) -> None:
        fields = runtime.fields
        fields.optimizer, fields.optimizer_idx, fields.updating = self.optimizer, self._index, True

    def _step_manually(self, runtime: Runtime, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        machine, fields = runtime.bus.machines["closure"], runtime.fields

        def tracked_closure() -> Any:
            fields.skip_update = False
            loss = machine.begin(closure or (lambda: None))
            self._introduce(runtime)
            machine.finish()
            if fields.skip_update:
                raise Veto
            runtime.bus.resume_state.torn = TORN_UPDATE
            return loss

        try:
            if closure is not None:
                # The optimizer's step may run under `no_grad`, which the caller didn't mean for the closure.
                given = torch.enable_grad()(tracked_closure) if torch.is_grad_enabled() else tracked_closure
                return self.optimizer.step(closure=given, **kwargs)
            tracked_closure()
            return self.optimizer.step(**kwargs)
        except Veto:
            return None

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A scheduler that is built on this wrapper patches its `step`, which must not reach the real one.
        if name == "step":
            self.__dict__[name] = value
        else:
            setattr(self.optimizer, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return TrackedOptimizer, (self.optimizer,)

    def __repr__(self) -> str:
        return f"TrackedOptimizer({self.optimizer!r})"
