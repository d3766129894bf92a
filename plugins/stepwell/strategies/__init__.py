"""Where a run computes, and in which number format."""

from stepwell.strategies.base import Strategy
from stepwell.strategies.precision import MixedPrecision, Precision, TruePrecision
from stepwell.strategies.process import rank_zero_only, seed_everything
from stepwell.strategies.scaling import LossScaling
from stepwell.strategies.single import SingleDevice
from stepwell.strategies.tensors import move_to_device
from stepwell.strategies.votes import VoteEvent

__all__ = [
    "LossScaling",
    "MixedPrecision",
    "Precision",
    "SingleDevice",
    "Strategy",
    "TruePrecision",
    "VoteEvent",
    "move_to_device",
    "rank_zero_only",
    "seed_everything",
]
