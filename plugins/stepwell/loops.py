"""The loops, for replacing, subclassing or writing your own."""

from stepwell_runtime.api import (
    BaseProgress,
    ClosureResult,
    EvaluationEpochLoop,
    EvaluationLoop,
    FitLoop,
    Loop,
    ManualOptimization,
    OptimizerLoop,
    PredictionLoop,
    TrainingBatchLoop,
    TrainingEpochLoop,
)

__all__ = [
    "BaseProgress",
    "ClosureResult",
    "EvaluationEpochLoop",
    "EvaluationLoop",
    "FitLoop",
    "Loop",
    "ManualOptimization",
    "OptimizerLoop",
    "PredictionLoop",
    "TrainingBatchLoop",
    "TrainingEpochLoop",
]
