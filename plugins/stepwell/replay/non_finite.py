"""Following each NaN and inf back to the operation that made it.

The first one in a step is often harmless, as in an attention mask. So each tensor that holds one remembers where that
came from, and the loss, the gradients and the weights are asked afterwards.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepwell.remote.stack import is_users


class Source(NamedTuple):
    value: str
    text: str


class Tracer(TorchDispatchMode):
    """Enter it for the length of a batch, after `begin`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._module, self._step = module, 0
        self._names = {id(each): name for name, each in module.named_modules() if name}
        self._inside: list[nn.Module] = []
        #: By the address of a tensor's storage, and by the number of a node in the autograd graph.
        self._sources: dict[int, Source] = {}
        self._places: dict[int, str] = {}
        self._first_nan: Source | None = None
        # Hooks on the modules themselves would change which of their paths run.
        nn.modules.module.register_module_forward_pre_hook(lambda each, _: self._inside.append(each))
        nn.modules.module.register_module_forward_hook(self._leave, always_call=True)

    def _leave(self, *_: Any) -> None:
        del self._inside[-1:]

    def begin(self, step: int, batch: Any) -> None:
        self._step = step
        for tensor, value in _spoilt(dict(batch) if hasattr(batch, "keys") else batch):
            self._sources[_address(tensor)] = Source(value, f"The batch of step {step} held {value} already")
        for name, each in (*self._module.named_parameters(), *self._module.named_buffers()):
            for tensor, value in _spoilt(each):
                text = f"{name} held {value} before step {step} began"
                self._sources.setdefault(_address(tensor), Source(value, text))

    def verdict(self, loss: Any, failed: bool) -> str | None:
        """Where the NaN or inf in the loss, the gradients or the weights came from."""
        weights = list(self._module.parameters())
        for tensor, _ in _spoilt([loss, [each.grad for each in weights], weights]):
            if (source := self._sources.get(_address(tensor))) is not None:
                return f"{source.text}."
        return f"{self._first_nan.text}." if failed and self._first_nan else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        node = torch._C._current_autograd_node()
        if node is None:  # Autograd has just numbered this operation's node.
            self._places.setdefault(torch._C._autograd._get_sequence_nr() - 1, self._place())
        # What these overwrite, or take only the shape of, may be memory that was never set.
        inputs = args[1:] if name in ("copy_", "fill_", "zero_") or name.endswith("_like") else args
        given = [(value, self._sources.get(_address(tensor))) for tensor, value in _spoilt(inputs)]
        result = func(*args, **kwargs)
        for tensor, value in _spoilt(args[:1] if result is None else result) if "empty" not in name else ():
            same = [source for held, source in given if held == value or value == "inf"]
            source = next(filter(None, same), None)
            if source is None:
                source = self._describe(name, value, node, bool(same), [each for _, each in given if each])
                self._first_nan = self._first_nan or (source if value == "NaN" else None)
            self._sources[_address(tensor)] = source
        return result

    def _describe(self, name: str, value: str, node: Any, inherited: bool, earlier: list[Source]) -> Source:
        if node is None:
            what = f"{name}{self._place()}"
        else:
            what = f"{node.name()}, in the backward pass of an operation{self._places.get(node._sequence_nr(), '')}"
        if inherited:
            return Source(value, f"In step {self._step}, a tensor that held {value} already was given to {what}")
        cause = f". Its input held {earlier[0].value}: {earlier[0].text}" if earlier else ""
        return Source(value, f"In step {self._step}, the first {value} was made by {what}{cause}")

    def _place(self) -> str:
        inside = next((each for each in reversed(self._inside) if id(each) in self._names), None)
        text = "" if inside is None else f" in the module {self._names[id(inside)]} ({type(inside).__name__})"
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            code, module = frame.f_code, str(frame.f_globals.get("__name__"))
            if is_users(code.co_filename, module):
                return f"{text} at {os.path.basename(code.co_filename)}:{line} in {code.co_name}"
            if module.startswith("torch.optim."):
                return " in the optimizer's update"
        return text


def _spoilt(tree: Any) -> Iterator[tuple[Tensor, str]]:
    for each in tree_leaves(tree):
        if isinstance(each, Tensor) and (each.is_floating_point() or each.is_complex()) and _address(each):
            with suppress(RuntimeError):  # Some types have no such test.
                if not (values := each.detach()).isfinite().all():
                    yield each, "NaN" if values.isnan().any() else "inf"


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # A sparse tensor has no storage.
        return 0
