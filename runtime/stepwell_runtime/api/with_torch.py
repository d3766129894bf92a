"""The part of the core's face that is slow to import. Import these names from `stepwell_runtime.api`."""

from stepwell_runtime.bus.bus import Bus
from stepwell_runtime.datamodule import DataModule
from stepwell_runtime.fsm.machine import Machine
from stepwell_runtime.fsm.specs import BATCH_ENDS, STEP_ENDS, STEPS
from stepwell_runtime.loops import (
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
from stepwell_runtime.memory import free_failed_step, is_out_of_memory
from stepwell_runtime.module import Module
from stepwell_runtime.optim.config import SchedulerConfig
from stepwell_runtime.optim.tracked import TrackedOptimizer
from stepwell_runtime.ranks import Ranks
from stepwell_runtime.resume.generators import Generators, GeneratorStates, same_state
from stepwell_runtime.resume.state import FIRST_UNIT, Position
from stepwell_runtime.run import STAGES, Run
from stepwell_runtime.runtime import LOOPS, Plugin, Runtime

# isort: split
# Helpers.
from stepwell_runtime.bus.background import host_loop, running_loop
from stepwell_runtime.data import hidden_state, lengths, sampling, workers
from stepwell_runtime.data.digests import digest
from stepwell_runtime.data.own_generators import own_generators
from stepwell_runtime.data.position import LoaderPosition
from stepwell_runtime.data.reader import END, Failure
from stepwell_runtime.data.resumable_loader import ResumableLoader
from stepwell_runtime.data.run_data import RunData
from stepwell_runtime.data.structure import flatten, is_stateful, length_of
from stepwell_runtime.data.workers import with_sampler
from stepwell_runtime.modes import modes_kept, set_modes
from stepwell_runtime.optim.gradients import with_real_gradient
from stepwell_runtime.optim.optimization import Optimization
from stepwell_runtime.optim.tracked import TORN_UPDATE, Veto, clear_gradients
from stepwell_runtime.optim.weighting import loss_weight_of
from stepwell_runtime.signatures import never_compiled, overridden, placeholder, positional_names
from stepwell_runtime.tensors import map_tensors
