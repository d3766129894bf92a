"""A checkpoint names the listeners that had yet to hear its last signal. This finds those that a resume can't reach."""

from __future__ import annotations

from stepwell_runtime.api import Position, Runtime

_SAVING = "_after_batch _after_epoch _after_training _after_validation _copy_scored _narrow_scored _wait"
_METHODS = {
    "Averaging": "_after_batch _use_average _use_trained",
    "BasePredictionWriter": "_after_all _after_batch _begin",
    "Checkpoints": _SAVING,
    "Clock": "_call_meeting _exchange",
    "EMAWeightAveraging": "_after_batch _use_average _use_trained",
    "EarlyStopping": "_after_epoch _after_validation _begin",
    "EvaluationOutputs": "_begin _drop _keep",
    "GradientAccumulationScheduler": "_apply",
    "History": "_begin_batch _end_batch _end_update _note_skip",
    "Incidents": "_log _share",
    "Insides": "_count",
    "Journal": "record",
    "KeepPredictions": "_add _begin _save",
    "Launcher": "_after_step",
    "LearningRateMonitor": "_before_batch _before_epoch _begin",
    "Logging": "_write_epoch _write_evaluation_step _write_step",
    "LossScaling": "_decide _forget _scale_loss _update_scale",
    "ManualGradients": "_forget _keep _used",
    "Meetings": "_after_batch _after_work _at_a_turn _count_batches _fall_into_step",
    "Metrics": "_begin_pass _begin_training _end_pass _feed_scheduler _park _unpark",
    "ModelCheckpoint": _SAVING,
    "NanWarning": "_check",
    "Points": "_forget_validation _keep_schedulers _sample_weights",
    "ProgressBar": "_advance _begin_pass _end_pass _end_validation",
    "Reentry": "_keep _put_back",
    "Replicas": "_finish_gradients _follow_freezing _look_for_new_layers",
    "RollBack": "_after_batch _begin_training _check _end_training _note_gradients _note_loss _take_first_point "
    "_take_point",
    "Session": "_at_gate _before_evaluation _break",
    "Sharding": "_end_together _even_out _take_part",
    "SingleDevice": "transfer",
    "Switches": "_begin _note _settle",
    "SyncedSteps": "_begin_batch _end_batch _end_step",
    "Timer": "_begin _check _end _start",
    "Training": "_after_update _before_backward _check_reduced _settle",
    "TrainingOutputs": "_begin _end _keep _note_skip",
    "TruePrecision": "_convert_batch",
    "WeightAveraging": "_after_batch _use_average _use_trained",
    **dict.fromkeys(("SimpleProfiler", "AdvancedProfiler", "PyTorchProfiler"), "_begin_pass _end_pass"),
}
_FUNCTIONS = (
    "_check_loss _check_parameters _keep_prediction_on_cpu "
    "_refuse_unread_changes _say_masks_are_lost _share_veto _tell check_resume clip_gradients share_buffers"
)

#: The built-in listeners to the loops' signals. They are part of the checkpoint format, so a name is never taken out.
#: One of these that is absent belongs to a feature that the user has turned off, such as the progress bar.
BUILT_IN = frozenset(
    [*_FUNCTIONS.split(), *(f"{owner}.{name}" for owner, names in _METHODS.items() for name in names.split())]
)


def unknown_listeners(runtime: Runtime, position: Position) -> list[str]:
    """Those who had yet to hear the signal at `position`, and are neither subscribed now nor built in."""
    last = position["open"][-1] if position["open"] else None
    # A pass whose work wasn't done is repeated for whoever listens now.
    if last is None or not last["missed"] or last["reached"] not in ("processed", "completed"):
        return []
    missed = list(last["missed"])
    failed = position["machines"][last["machine"]]["state"] == "failed"
    if last.get("raised_by", missed[0] if failed else None) == missed[0]:
        del missed[0]  # Taking out the handler that raised is how a run is mended.
    present = {each.name for each in runtime.bus.subscribers(f"{last['machine']}.{last['reached']}")}
    names = dict.fromkeys(numbered.rpartition("#")[0] for numbered in missed)
    # A lambda shares its name with any other beside it, so a missing one can't be told from a new one.
    return [name for name in names if not (name in present or name in BUILT_IN or name.endswith("<lambda>"))]
