"""Strategies for several processes, on one machine or many."""

from stepwell.distributed.ddp import DDP

__all__ = ["DDP"]
