"""Walking the tree of stages that a stream consists of."""

from __future__ import annotations

from typing import Any


def inputs_of(stage: Any) -> list[Any]:
    return [stage.ex_iterable] if hasattr(stage, "ex_iterable") else list(getattr(stage, "ex_iterables", ()))


def stages_of(stage: Any) -> list[Any]:
    return [stage, *(each for source in inputs_of(stage) for each in stages_of(source))]
