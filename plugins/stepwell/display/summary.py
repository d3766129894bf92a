"""A table of the module's layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stepwell.display.text import table, write
from stepwell.hooks import Callback
from stepwell_runtime.api import Event, Order, Runtime, TrainerFn, limits, map_tensors, modes_kept


class ModelSummary(Callback):
    """Prints the layers and their parameters before training, with sizes if the module has an `example_input_array`.

    Args:
        max_depth: how many levels of submodules to list. -1 lists all, and 0 prints nothing.
    """

    def __init__(self, max_depth: int = 1) -> None:
        self.max_depth = limits.whole_number("max_depth", max_depth, -1)

    def subscribe(self, trainer: Runtime) -> None:
        if self.max_depth and trainer.state.fn is TrainerFn.FITTING:
            trainer.on("restore.completed", self._print, order=Order.REPORT, once=True, durable=True, this_run=True)

    def _print(self, event: Event) -> None:
        with event.trainer.generators.untouched():
            text = self.summarize(event.module)
        if event.trainer.is_global_zero:
            write(text)

    def summarize(self, module: nn.Module) -> str:
        """The table, as text."""
        layers = {
            name: layer
            for name, layer in module.named_modules()
            if name and (self.max_depth == -1 or name.count(".") < self.max_depth)
        }
        sizes = _trace_sizes(module, layers)
        rows = [["Name", "Type", "Mode", "Parameters", *["In", "Out"] * bool(sizes)]]
        for name, layer in layers.items():
            row = [name, type(layer).__name__, "train" if layer.training else "eval", _count(layer.parameters())]
            rows.append([*row, *(sizes.get(name, ("?", "?")) if sizes else ())])
        parameters = list(module.parameters())
        trainable = _count(each for each in parameters if each.requires_grad)
        frozen = _count(each for each in parameters if not each.requires_grad)
        megabytes = sum(each.numel() * each.element_size() for each in parameters if not is_lazy(each)) / 1e6
        totals = f"{_count(parameters)} parameters: {trainable} trainable, {frozen} frozen, {megabytes:,.2f} MB"
        return f"{table(rows, left=3)}\n{totals}" if layers else totals


def _count(parameters: Iterable[nn.Parameter]) -> str:
    """With a "+" if some have no size yet."""
    sizes = [None if is_lazy(each) else each.numel() for each in parameters]
    return f"{sum(filter(None, sizes)):,}{'+' * (None in sizes)}"


def _trace_sizes(module: nn.Module, layers: dict[str, nn.Module]) -> dict[str, tuple[str, str]]:
    example = getattr(module, "example_input_array", None)
    # A pass would initialize lazy layers, from other random numbers than training does.
    if example is None or any(map(is_lazy, module.parameters())):
        return {}
    sizes: dict[str, tuple[str, str]] = {}

    def note(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        sizes.setdefault(name, (_shapes(inputs[0] if len(inputs) == 1 else inputs), _shapes(output)))

    def placed(tensor: Tensor) -> Tensor:
        dtype = getattr(module, "dtype", None) if tensor.is_floating_point() else None
        return tensor.to(device=getattr(module, "device", None), dtype=dtype)

    example = map_tensors(placed, example)
    with ExitStack() as stack, modes_kept(module), torch.no_grad():
        for name, layer in layers.items():
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(partial(note, name)))
        module.eval()
        if isinstance(example, Mapping):
            module(**example)
        else:
            module(*(example if isinstance(example, list | tuple) else [example]))
    return sizes


def _shapes(value: Any) -> str:
    if isinstance(value, Tensor):
        return str(list(value.shape))
    return f"({', '.join(map(_shapes, value))})" if isinstance(value, list | tuple) else "?"
