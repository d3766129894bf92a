"""What becomes of each of Lightning's callbacks: most run as they are, some are carried by ours, a few are refused."""

from __future__ import annotations

from functools import cache

from stepwell.hooks import Callback
from stepwell.hooks.rules import HookRules
from stepwell.hooks.table import REFUSED as REFUSED_HOOKS
from stepwell.interop import callback_patches, translated
from stepwell.interop.classes import Insertion, visiting_class
from stepwell.interop.kinds import lightning_bases
from stepwell_runtime.api import MisconfigurationException, Order, overridden

_REFUSED = {
    "LearningRateFinder": "Call stepwell.tuning.Tuner(trainer).lr_find(module) instead",
    "BatchSizeFinder": "Call stepwell.tuning.Tuner(trainer).scale_batch_size(module) instead",
    "DeviceStatsMonitor": "Log torch.cuda.memory_stats() from a hook instead",
    "ThroughputMonitor": "`stepwell inspect` shows a run's rates, and profiler='simple' where its time goes",
}
#: Ours does the work, so that the files, the state and the indices are those of an exact resume.
_TRANSLATED: dict[str, type] = {
    "ModelCheckpoint": translated.Checkpoints,
    "WeightAveraging": translated.Averaging,
    "BasePredictionWriter": translated.PredictionWriter,
}
#: Lightning's does the work, with a correction.
_PATCHES: dict[str, type] = {
    "EarlyStopping": callback_patches.Stopping,
    "GradientAccumulationScheduler": callback_patches.Accumulation,
    "LearningRateMonitor": callback_patches.RateMonitor,
    "ModelPruning": callback_patches.Pruning,
    "StochasticWeightAveraging": callback_patches.StochasticAveraging,
}


@cache
def class_for(own: type) -> type:
    bases = lightning_bases(own)
    for name in bases.keys() & _REFUSED.keys():
        raise MisconfigurationException(
            f"{own.__name__} can't run here, since Lightning's {name} works on the insides of Lightning's Trainer. "
            f"{_REFUSED[name]}."
        )
    insertions: list[Insertion] = [(_PATCHES[name], bases[name]) for name in bases if name in _PATCHES]
    name = next((name for name in bases if name in _TRANSLATED), "Callback")
    insertions.append((_TRANSLATED.get(name, Callback), bases[name]))
    if name in _TRANSLATED:
        _refuse_unheard_overrides(own, *insertions[-1])
    for insertion in insertions:
        _refuse_clashes(own, *insertion)
    # As in Lightning, these two hear of an epoch's end after the module has logged its values.
    late = "EarlyStopping" in bases or (name == "Callback" and "Checkpoint" in bases)
    order = Order.DECIDE if late else Order.USER
    not_hooks = REFUSED_HOOKS.keys() - dir(bases["Callback"])
    rules = HookRules(order=order, not_hooks=not_hooks, loads_after_weights=True)
    return visiting_class(own, insertions, rules._replace(loads_in_any_run=name not in _TRANSLATED))


def _refuse_clashes(own: type, ours: type, theirs: type) -> None:
    """The user's method would be called in place of ours, which it was never meant for."""
    for name in sorted(set(dir(own)) - {*dir(theirs), "attach", "log", "log_dict"}):
        if overridden(ours, name) and not name.startswith("__"):
            raise MisconfigurationException(
                f"{own.__name__}.{name} has the name of a method that Stepwell needs on this callback. Rename it."
            )


def _refuse_unheard_overrides(own: type, ours: type, theirs: type) -> None:
    for name, method in vars(theirs).items():
        unheard = not hasattr(ours, name) or name in getattr(ours, "UNHEARD", ())
        if callable(method) and unheard and getattr(own, name) is not getattr(theirs, name):
            raise MisconfigurationException(
                f"{own.__name__} overrides {name}, which would have no effect: Stepwell's {theirs.__name__} does "
                f"the work of Lightning's. Move that code to another callback, or subclass "
                f"stepwell.callbacks.{theirs.__name__}."
            )
