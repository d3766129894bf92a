"""The loops. Each drives a machine, and knows nothing of checkpoints, devices, loggers or callbacks."""

from stepwell_runtime.fsm.progress import BaseProgress
from stepwell_runtime.loops.batch import TrainingBatchLoop
from stepwell_runtime.loops.epoch import TrainingEpochLoop
from stepwell_runtime.loops.evaluation import EvaluationEpochLoop, EvaluationLoop
from stepwell_runtime.loops.fit import FitLoop
from stepwell_runtime.loops.loop import Loop
from stepwell_runtime.loops.manual import ManualOptimization
from stepwell_runtime.loops.optimizer import OptimizerLoop
from stepwell_runtime.loops.prediction import PredictionLoop
from stepwell_runtime.loops.result import ClosureResult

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
