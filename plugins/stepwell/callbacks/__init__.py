"""The built-in callbacks."""

from stepwell.callbacks.accumulation import GradientAccumulationScheduler
from stepwell.callbacks.early_stopping import EarlyStopping
from stepwell.callbacks.lambda_callback import LambdaCallback
from stepwell.callbacks.lr_monitor import LearningRateMonitor
from stepwell.callbacks.prediction_writer import BasePredictionWriter
from stepwell.callbacks.throughput import Throughput
from stepwell.callbacks.timer import Timer
from stepwell.callbacks.weight_averaging import EMAWeightAveraging, WeightAveraging
from stepwell.checkpoints.model_checkpoint.callback import ModelCheckpoint
from stepwell.display import ModelSummary, ProgressBar
from stepwell.hooks import Callback

__all__ = [
    "BasePredictionWriter",
    "Callback",
    "EMAWeightAveraging",
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LambdaCallback",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "ProgressBar",
    "Throughput",
    "Timer",
    "WeightAveraging",
]
