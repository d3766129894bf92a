"""A module under `fully_shard`, and the gathering of the weights that belong to none of its units."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from stepwell.distributed.fsdp import units
from stepwell.distributed.sync.lockstep import broadcast, prepare, shared_buffers
from stepwell_runtime.api import MisconfigurationException, map_tensors

if TYPE_CHECKING:
    from stepwell.distributed.fsdp.strategy import FSDP

_Result = TypeVar("_Result")

#: The index of the root among the units.
ROOT = 0
_KEPT_AS = "_sharded_model"


class _Root(nn.Module):
    """Holds the module, so that FSDP's root spans a whole step, and the module keeps its class."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], _Result]) -> _Result:
        return work()


def _call(work: Callable[[], _Result]) -> _Result:
    return work()


def _cast_inputs(dtype: torch.dtype, layer: nn.Module, *inputs: Any) -> Any:
    return map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, inputs)


def _is_sharded(layer: nn.Module) -> bool:
    return isinstance(layer, FSDPModule)


class ShardedModel:
    """Shards `module` for good. The root's weights are gathered whenever a step begins or a layer needs them."""

    def __init__(self, module: nn.Module, strategy: FSDP) -> None:
        self._group = strategy.group
        self._mesh, self._device = strategy.mesh, strategy.root_device
        options: dict[str, Any] = {"reshard_after_forward": strategy.reshard_after_forward}
        if strategy.mp_policy is not None:
            options["mp_policy"] = strategy.mp_policy
        #: Called with a unit's index before it's gathered, and after its `forward`.
        self.on_enter: Callable[[int], None] | None = None
        self.on_leave: Callable[[int], None] | None = None
        #: Whether the root stays gathered between calls of its layers.
        self.holding = False
        self._gathered_for: nn.Module | None = None
        for layer in units.choose(module, strategy.shard, _is_sharded):
            self._shard(layer, options)
        root: Any = module
        if _is_sharded(module):
            vars(module)["_within_root"] = _call
            register_fsdp_forward_method(module, "_within_root")
            self._within_root = root._within_root
            # With its own hooks, the root would reduce and free its weights as soon as the backward pass leaves
            # `forward`, though the step may have used them before calling that.
            root._get_fsdp_state()._pre_forward_hook_handle.remove()
            root._get_fsdp_state()._post_forward_hook_handle.remove()
        else:
            root = self._within_root = self._shard(_Root(module), {**options, "reshard_after_forward": False})
        if hasattr(root, "set_reshard_after_forward"):  # Before torch 2.8, a root never reshards after forward.
            root.set_reshard_after_forward(False, recurse=False)
        policy = root._get_fsdp_state()._mp_policy
        if policy.param_dtype is not None and policy.cast_forward_inputs:
            module.register_forward_pre_hook(partial(_cast_inputs, policy.param_dtype), with_kwargs=True)
        self.units: list[Any] = [root, *(each for each in module.modules() if _is_sharded(each) and each is not root)]
        loose = list(_outside_units(module))
        self._root_weights = [
            (layer, name, weight) for layer in loose for name, weight in layer.named_parameters(recurse=False)
        ]
        self._listen(loose)
        vars(module)[_KEPT_AS] = self
        module._witness = module._witness.to(self._device)
        broadcast(shared_buffers(module))
        self.gather_root()  # FSDP takes the first unit that runs for the root.

    @classmethod
    def of(cls, module: nn.Module, strategy: FSDP) -> ShardedModel:
        """Shards `module`, unless an earlier run has."""
        found: ShardedModel | None = vars(module).get(_KEPT_AS)
        if found is None:
            prepare(module, strategy)
            units.check_shardable(module)
            found = cls(module, strategy)
        elif found._group is not strategy.group:
            raise MisconfigurationException(
                f"This {type(module).__name__} is sharded over the processes of an earlier run, whose connections "
                "are closed. Build the module anew, and pass ckpt_path to give it its weights."
            )
        found.settle()
        if whole := [name for name, each in module.named_parameters() if not isinstance(each, DTensor)]:
            raise MisconfigurationException(
                f"The parameter {whole[0]} isn't sharded, so each rank would train its own. Build all layers before "
                "the module's first run, or once only in setup or configure_model, and give no ignored_params."
            )
        return found

    def reconnect(self, group: Any) -> None:
        """After the ranks have rejoined. A mesh finds its groups by name, but FSDP has kept the old ones."""
        if group is not self._group:
            self._group = group
            for weights in filter(None, (unit._get_fsdp_state()._fsdp_param_group for unit in self.units)):
                info = weights.mesh_info
                info.shard_process_group = info.mesh.get_group(info.shard_mesh_dim)

    def _shard(self, layer: nn.Module, options: dict[str, Any]) -> Any:
        # Each rank keeps a slice of its own copy, so the copies have to be the same.
        whole = [each for each in layer.parameters() if not isinstance(each, DTensor)]
        for weight in whole:
            weight.data = weight.data.to(self._device).contiguous()
        broadcast(whole)
        return fully_shard(layer, mesh=self._mesh, **options)

    def _listen(self, loose: list[nn.Module]) -> None:
        for layer in loose:
            layer.register_forward_pre_hook(self._before_loose_layer, prepend=True)
            layer.register_forward_hook(self._after_loose_layer)
        for index, unit in enumerate(self.units[1:], 1):
            unit.register_forward_pre_hook(partial(self._enter, index), prepend=True)
            unit.register_forward_hook(partial(self._leave, index), always_call=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, index: int, *_: Any) -> None:
        if self.on_enter is not None:
            self.on_enter(index)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _leave(self, index: int, *_: Any) -> None:
        if self.on_leave is not None:
            self.on_leave(index)

    def _before_loose_layer(self, layer: nn.Module, args: Any) -> None:
        if not self.root_is_gathered:
            self.gather_root()
            self._gathered_for = layer

    def _after_loose_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self._gathered_for is layer:
            self._gathered_for = None
            if not (self.holding or torch.is_grad_enabled()):
                self.units[ROOT].reshard()

    @property
    def root_is_gathered(self) -> bool:
        return all(getattr(layer, name) is not shard for layer, name, shard in self._root_weights[:1])

    def gather_root(self) -> None:
        if not self.root_is_gathered:
            self._enter(ROOT)
            self._leave(ROOT)
        self._within_root(lambda: None)

    def continue_forward(self) -> None:
        """Has the units that follow count as one forward pass of the root, until a backward pass or an update.

        On a GPU, whichever unit begins a pass makes its gathering wait for all computing so far, which may have been
        an update. The others gather while the unit before them computes.
        """
        if torch._C._current_graph_task_id() == -1:  # Otherwise activation checkpointing is repeating a unit.
            root = self.units[ROOT]
            root._get_fsdp_state()._root_pre_forward(root, (None,), {})

    def ready_for_backward(self, loss: Tensor) -> Tensor:
        """`loss`, with the hook that has the root's gradients reduced even if no unit took part in it."""
        hooked: Tensor = self._within_root(loss.clone)
        for layer, name, shard in self._root_weights:
            if not shard.requires_grad:  # toggle_optimizer may have switched it off since it was gathered.
                getattr(layer, name).requires_grad_(False)
        return hooked

    def has_unreduced_gradients(self) -> bool:
        weights = self._root_weights if self.root_is_gathered else ()
        return any(getattr(layer, name).grad is not None for layer, name, _ in weights)

    def reshard(self) -> None:
        """Frees the gathered weights, which an update of the shards would leave stale."""
        for unit in self.units:
            unit.reshard()
        self.units[ROOT]._get_fsdp_state()._state_ctx.iter_forward_root = None

    def settle(self) -> None:
        """Also forgets the order of past forward passes: the next backward pass would prefetch by it."""
        root = self.units[ROOT]
        if hasattr(root, "reset_iter_state"):
            root.reset_iter_state()
        else:
            self.reshard()
            root._get_fsdp_state()._comm_ctx.post_forward_order.clear()


def _outside_units(layer: nn.Module) -> Iterator[nn.Module]:
    yield layer
    for child in layer.children():
        if not _is_sharded(child):
            yield from _outside_units(child)
