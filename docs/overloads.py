"""Writes the overloads of `on` from the signals that a runtime and a trainer have. `generate.py` runs it."""

import textwrap
from pathlib import Path

import stepwell as sw

ROOT = Path(__file__).parents[1]

HEAD = '''\
"""The event of each signal, for type checkers, which alone import this file. `python docs/generate.py` writes it."""

# fmt: off
# ruff: noqa: E501, I001
# mypy: disable-error-code="overload-overlap, performance-limit"
# pyright: reportOverlappingOverload=false

from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, overload

from typing_extensions import Unpack

{imports}

_Sender = TypeVar("_Sender")
_Owner = TypeVar("_Owner")
_Handler = TypeVar("_Handler", bound=Callable[..., Any])

{names}


class On(Protocol[_Sender]):
    """Calls `handler(event)` at each signal that matches the glob `pattern`. Without a handler, a decorator."""

'''
OVERLOADS = """\
    @overload
    def __call__(self, pattern: {names}, handler: None = None, **options: Unpack[Options[{event}]]) -> Decorator[{event}]: ...
    @overload
    def __call__(self, pattern: {names}, handler: Callable[[{event}], object], **options: Unpack[Options[{event}]]) -> Subscription: ...
    @overload
    def __call__(self, pattern: {names}, handler: Callable[[Any], object] = ..., **options: Unpack[Options[Any]]) -> Mismatch[{event}]: ...
"""  # noqa: E501
TAIL = """\
    @overload
    def __call__(self, pattern: str, handler: None = None, **options: Unpack[Options[Any]]) -> Callable[[_Handler], _Handler]: ...
    @overload
    def __call__(self, pattern: str, handler: Callable[[Any], object], **options: Unpack[Options[Any]]) -> Subscription: ...


class OnMethod(Protocol):
    def __get__(self, runtime: _Owner, owner: Any = None, /) -> On[_Owner]: ...
"""  # noqa: E501
PARTS = ("Decorator", "Mismatch", "Options")


def source(bus, home):
    """`home(module)` is where this file may import that module's names from."""
    patterns = {}
    for name, signal in bus.namespace.items():
        patterns.setdefault(signal.event_type, set()).update([name, f"{signal.machine}.*" if signal.state else name])
    imported = [(kind.__module__, kind.__name__) for kind in patterns]
    imported += [("stepwell_runtime.bus.typed", name) for name in PARTS]
    imported += [("stepwell_runtime.bus.subscription", "Subscription")]
    names, overloads = [], []
    for kind, heard in sorted(patterns.items(), key=lambda item: item[0].__name__):
        alias = f"_{kind.__name__}Signal"
        listed = textwrap.fill(", ".join(f'"{each}"' for each in sorted(heard)), 116)
        names.append(f"{alias}: TypeAlias = Literal[\n{textwrap.indent(listed, '    ')}\n]")
        generic = "__orig_bases__" in vars(kind)
        overloads.append(OVERLOADS.format(names=alias, event=kind.__name__ + "[_Sender]" * generic))
    imports = sorted(f"from {home(module)} import {name}" for module, name in imported)
    return HEAD.format(imports="\n".join(imports), names="\n".join(names)) + "".join(overloads) + TAIL


def files():
    """The core can't name the plugins' events, so the trainers have a file of their own."""
    return {
        ROOT / "runtime/stepwell_runtime/bus/overloads.py": source(sw.Runtime().bus, lambda module: module),
        ROOT / "plugins/stepwell/trainer/overloads.py": source(
            sw.Trainer(heal=True).bus,
            lambda module: "stepwell_runtime.api" if module.startswith("stepwell_runtime") else module,
        ),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
