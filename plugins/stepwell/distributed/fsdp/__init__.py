"""Sharding a model over the ranks. Only `strategy` may be imported early: the others import torch's slow FSDP."""

from stepwell.distributed.fsdp.strategy import FSDP

__all__ = ["FSDP"]
