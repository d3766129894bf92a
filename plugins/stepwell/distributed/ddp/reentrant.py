"""Recognizing reentrant activation checkpointing, whose parameters DDP's search takes for unused ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.autograd.function import BackwardCFunction


def hides_parameters(outputs: Any) -> bool:
    """Whether the graph of a step's loss has a node that builds its own part only in the backward pass.

    Libraries have copies of torch's `CheckpointFunction`, which share nothing with it but the word.
    """
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    first = getattr(loss, "grad_fn", None)
    seen, waiting = {None, first}, [] if first is None else [first]
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction) and "checkpoint" in type(node).__name__.lower():
            return True
        for each, _ in node.next_functions:
            if each not in seen:
                seen.add(each)
                waiting.append(each)
    return False
