"""Keeping the ranks' copies of a model the same, through `DistributedDataParallel`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepwell.distributed.ddp.reentrant import hides_parameters
from stepwell.distributed.own_tensors import listed_for_torch, own_names
from stepwell.distributed.sync import receipts
from stepwell.distributed.sync.lockstep import broadcast, prepare, share_buffers, shared_buffers, update_together
from stepwell.orders import Slot
from stepwell.strategies import LossScaling
from stepwell_runtime.api import (
    BackwardEvent,
    Event,
    ForwardEvent,
    MisconfigurationException,
    Order,
    Runtime,
    TrainerFn,
    fixed_name,
)

if TYPE_CHECKING:
    from stepwell.distributed.ddp.strategy import DDP

_requires_grad = attrgetter("requires_grad")


class _Step(nn.Module):
    """Takes the module's place inside DDP for one call, since DDP calls only `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def __call__(self, work: Callable[[], Any]) -> Any:
        return work()

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        """Under the names by which DDP knows those to ignore."""
        return self.module.named_buffers(*args, **kwargs)


class DDPWrapper:
    """Lives for one run."""

    def __init__(
        self, runtime: Runtime, strategy: DDP, count_reduction: Callable[[], None], send_receipt: Callable[[], None]
    ) -> None:
        self._runtime, self._strategy = runtime, strategy
        self._count_reduction, self._send_receipt = count_reduction, send_receipt
        self._backend_blocks = receipts.backend_blocks()
        self._ddp: Any = None
        #: Those that the ranks share.
        self._parameters: list[Tensor] = []
        self._trained: list[bool] = []
        #: What to go backward from in place of a loss, if this rank's step has returned none.
        self._stand_in: Tensor | None = None
        self._syncing = False
        #: Whether DDP looks for unused parameters in each step's graph, and whether this step's would mislead it.
        self._searching = self._averaging_afterwards = False
        self._group, self._rewinds = strategy.group, 0
        self._on = on = partial(runtime.on, durable=True, this_run=True, order=Order.PLACE)
        on("place.processed", self._prepare)
        if runtime.state.fn is TrainerFn.FITTING:
            on("configure_optimizers.completed", self._begin_training)
            on("going_back", self._go_back, order=Slot.AFTER_REPORT)
            on("teardown.started", self._unwrap)
            if strategy.shares_buffers:
                on("validation.started", partial(share_buffers, strategy))
                on("train.processed", partial(share_buffers, strategy))

    def _prepare(self, event: Event) -> None:
        module, options = event.module, self._strategy.options
        prepare(module, self._strategy, own_names(module))
        if options.get("init_sync", True):
            with_buffers = self._strategy.shares_buffers or options.get("forward_sync_buffers") is not None
            broadcast([*_shared_parameters(module), *(shared_buffers(module) if with_buffers else ())])

    def _begin_training(self, event: Event) -> None:
        runtime, self._step = self._runtime, _Step(event.module)
        update_together(runtime, self._strategy, Slot.AGREE)
        self._parameters = _shared_parameters(event.module)
        self._warn_of_own_gradients()
        searching = self._strategy.find_unused_parameters
        if searching is None:
            searching = len(runtime.optimizers) > 1 or not event.module.automatic_optimization
        self._searching = searching
        self._wrap()
        around = partial(runtime.bus.around, order=Slot.CONVERT, this_run=True)
        self._on("train_epoch.started", self._look_for_new_layers, order=Order.REPORT)
        self._on("train_batch.started", self._follow_freezing, order=Order.REPORT, name_only=True)
        if event.module.automatic_optimization:
            around("forward", self._forward)
            self._on("closure.processed", self._finish_gradients, order=Slot.SYNC, name_only=True)
            if searching:
                around("backward", self._backward)
        else:
            around("forward", self._forward_manually)
            around("backward", self._backward_manually)

    def _warn_of_own_gradients(self) -> None:
        runtime = self._runtime
        own = own_names(runtime.module)
        trained = [name for name, each in runtime.module.named_parameters() if name in own and each.requires_grad]
        by_norm = runtime.gradient_clip_val and runtime.gradient_clip_algorithm != "value"
        if trained and (by_norm or runtime.find_plugin(LossScaling)) and self._strategy.is_global_zero:
            warnings.warn(
                f"Each rank has its own gradient of {trained[0]}, which DDP is told to ignore. Clipping by norm and "
                "the loss scale of precision=16 go by all gradients, so the ranks' shared weights can drift apart. "
                "Give gradient_clip_algorithm='value' and precision='bf16' or 32.",
                stacklevel=1,
            )

    # Wrapping.

    def _wrap(self) -> None:
        runtime, strategy = self._runtime, self._strategy
        self._unwrap()
        self._trained = list(map(_requires_grad, self._parameters))
        if not any(self._trained):
            return
        with listed_for_torch(runtime.module):
            # Without device_ids, DDP leaves the batch alone.
            runtime.model = self._ddp = DistributedDataParallel(
                runtime.module, find_unused_parameters=self._searching, **strategy.options
            )
        self._ddp.training = runtime.module.training
        if not (self._searching or strategy.options.get("static_graph")):
            self._settle_buckets()

    def _settle_buckets(self) -> None:
        """DDP reorders its buckets after the first step, which changes the sums. So that step is a throwaway."""
        gradients = [each.grad for each in self._parameters]
        for each in self._parameters:
            each.grad = None
        with torch.enable_grad():
            self._through_ddp(self._zero, True).backward()
        for each, gradient in zip(self._parameters, gradients, strict=True):
            each.grad = gradient

    def _unwrap(self, event: Event | None = None) -> None:
        ddp, self._ddp, self._runtime.model = self._ddp, None, self._runtime.module
        if ddp is not None:
            ddp._remove_autograd_hooks()  # A traceback may keep it alive.

    def _go_back(self, event: Event) -> None:
        self._stand_in, self._syncing, self._rewinds = None, False, self._rewinds + 1
        if self._group is not self._strategy.group:
            self._group = self._strategy.group
            self._wrap()
        elif self._ddp is not None:
            self._ddp.require_forward_param_sync = True  # As in a resume. It is off inside an accumulation window.

    @fixed_name("Replicas._look_for_new_layers")
    def _look_for_new_layers(self, event: Event) -> None:
        now = _shared_parameters(event.module)
        if list(map(id, now)) != list(map(id, self._parameters)):
            self._parameters = now
            self._wrap()

    @fixed_name("Replicas._follow_freezing")
    def _follow_freezing(self, event: Event) -> None:
        """DDP would never average the gradients of a parameter that was frozen when it was built."""
        if list(map(_requires_grad, self._parameters)) != self._trained:
            self._wrap()

    # A step.

    def _through_ddp(self, work: Callable[[], Any], sync: bool) -> Any:
        ddp = self._ddp
        attributes = vars(ddp)

        def step() -> Any:
            del attributes["module"]
            outputs = work()
            if sync and self._searching and not ddp.static_graph and hides_parameters(outputs):
                self._averaging_afterwards, attributes["require_backward_grad_sync"] = True, False
            return outputs

        self._averaging_afterwards = False
        before = ddp.require_backward_grad_sync
        attributes.update(module=self._step, require_backward_grad_sync=sync)
        try:
            return ddp(step)
        finally:
            attributes.pop("module", None)
            attributes["require_backward_grad_sync"] = before

    def _zero(self, parameters: list[Tensor] | None = None) -> Tensor:
        """A loss that gives a gradient of zero to `parameters`, by default to all, the last parameter first."""
        sparse = {id(each.weight) for each in self._step.modules() if getattr(each, "sparse", None) is True}
        total = torch.zeros((), device=self._strategy.root_device)
        for each in filter(_requires_grad, parameters or self._parameters):
            if id(each) in sparse:
                each = nn.functional.embedding(each.new_zeros(1, dtype=torch.long), each, sparse=True)
            total = total + each.flatten()[:0].sum().real
        return total

    def _forward(self, event: ForwardEvent, work: Callable[[], Any]) -> Any:
        if self._ddp is None or event.stage != "train" or event.optimizer is None:
            return work()
        self._syncing = syncing = event.updating
        self._count_reduction()  # Even a step that only accumulates may wait for rank 0's buffers.
        outputs = self._through_ddp(partial(self._or_stand_in, work) if syncing else work, syncing)
        if self._stand_in is None:
            return outputs
        self._stand_in = outputs
        return None

    def _or_stand_in(self, work: Callable[[], Any]) -> Any:
        outputs = work()
        self._stand_in = self._zero() if outputs is None else None
        return outputs if self._stand_in is None else self._stand_in

    def _backward(self, event: BackwardEvent, work: Callable[[], Any]) -> Any:
        result = work()
        if self._averaging_afterwards:
            # DDP has noted which parameters got a gradient, as in an accumulation window. Any one sets it off.
            having = [each for each in self._parameters if each.requires_grad and each.grad is not None]
            with torch.enable_grad():
                self._through_ddp(partial(self._zero, sorted(having, key=Tensor.numel)[:1]), True).backward()
        return result

    def _confirm_average(self) -> None:
        # A communication hook may return before its collective has ended, or keep a failure to itself.
        if not self._backend_blocks or self._ddp._comm_hooks:
            self._send_receipt()

    @fixed_name("Replicas._finish_gradients")
    def _finish_gradients(self, event: Event) -> None:
        syncing, self._syncing = self._syncing, False
        if self._stand_in is not None:
            stand_in, self._stand_in = self._stand_in, None
            self._skip_along(stand_in, self._runtime.fields.optimizer_idx)
        if syncing:
            try:
                self._ddp._check_reducer_finalized()  # DDP itself would notice only after the update.
            except RuntimeError as error:
                raise MisconfigurationException(
                    "Some parameters had no part in the loss, so DDP is still waiting for their gradients. Give "
                    "strategy='ddp_find_unused_parameters_true', or freeze them."
                ) from error
            self._confirm_average()

    def _skip_along(self, stand_in: Tensor, optimizer_idx: int) -> None:
        """Adds zeros to the others' gradients. If all ranks have skipped, there are none, as on one process."""
        group, empty = self._strategy.group, all(each.grad is None for each in filter(_requires_grad, self._parameters))
        assert group is not None
        fields, runtime = self._runtime.fields, self._runtime
        place = f"{runtime.current_epoch}/{runtime.global_step}/{fields.batch_idx}/{optimizer_idx}"
        key = f"{group.runs}/skipped/{self._rewinds}/{place}"
        group.store.add(key, empty)
        stand_in.backward()
        stand_in.item()  # On a GPU the average is only queued, and until it is done not all ranks have been counted.
        if group.store.add(key, 0) == group.size:
            for each in filter(_requires_grad, self._parameters):
                each.grad = None

    def _forward_manually(self, event: ForwardEvent, work: Callable[[], Any]) -> Any:
        if self._ddp is None or event.stage != "train":
            return work()
        # Only the backward passes know whether they sync, so DDP is armed there. Here it shares the buffers.
        self._ddp.require_forward_param_sync = True
        return self._through_ddp(work, False)

    def _backward_manually(self, event: BackwardEvent, work: Callable[[], Any]) -> Any:
        if self._ddp is None or self._runtime.optimization.local_gradients:
            return work()
        self._strategy.barrier(f"manual_backward in batch {event.batch_idx}")
        self._count_reduction()
        self._ddp.require_forward_param_sync = False  # The graph still needs the buffers as they are.
        self._runtime.fields.loss = self._through_ddp(lambda: event.loss, True)
        result = self._backward(event, work)
        self._confirm_average()
        return result


def _shared_parameters(module: nn.Module) -> list[Tensor]:
    own = own_names(module)
    return [each for name, each in module.named_parameters() if name not in own]
