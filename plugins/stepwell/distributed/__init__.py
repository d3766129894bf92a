"""Strategies for several processes, on one machine or many."""

from stepwell.checkpoints import merge_checkpoint
from stepwell.distributed.ddp.strategy import DDP
from stepwell.distributed.fsdp import FSDP

__all__ = ["DDP", "FSDP", "merge_checkpoint"]
