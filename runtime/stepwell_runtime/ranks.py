"""What a plugin can ask of the processes of a run, with the answers for a run that has only one."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

_Value = TypeVar("_Value")


class Ranks:
    """`runtime.ranks`: this process among those of the run. A plugin that starts several assigns its own."""

    global_rank = local_rank = node_rank = 0

    @property
    def world_size(self) -> int:
        return 1

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def shards_weights(self) -> bool:
        """Whether each process holds only a slice of the weights."""
        return False

    def broadcast(self, value: _Value, src: int = 0) -> _Value:
        """The `value` of the process `src`."""
        return value

    def barrier(self, name: str | None = None) -> None:
        """Waits for all processes."""

    def exchange(self, value: _Value, label: str) -> list[_Value]:
        """Every process's `value`, by rank. Processes that come with different labels get an error, not a hang."""
        return [value]

    def sum(self, tensor: Tensor) -> Tensor:
        """`tensor`, added up in place over all processes. It waits for no device, and so checks nothing."""
        if self.world_size > 1:
            first, *others = self.exchange(tensor.cpu(), "a sum")
            tensor.copy_(sum(others, first))
        return tensor

    def call_meeting(self, standing: bool = False) -> None:
        """Has all processes hear "vote" and "voted" at one of the next batches, or if `standing` at every batch.

        Safe in any thread or signal handler. One process alone holds no meetings.
        """
