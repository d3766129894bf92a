"""The values that a fit has reported to Optuna. Its pruner needs them, and a study in memory begins empty."""

from __future__ import annotations

from typing import Any

from stepwell_runtime.api import Runtime


def _trial_of(runtime: Runtime) -> Any:
    owners = (runtime.module, *getattr(runtime, "callbacks", ()))
    held = (each for owner in owners for each in getattr(owner, "__dict__", {}).values())
    return next((each for each in held if _is_a_trial(type(each))), None)


def _is_a_trial(kind: type) -> bool:
    return kind.__name__ == "Trial" and kind.__module__.startswith("optuna.")


def reported(runtime: Runtime) -> dict[int, float]:
    """By step, for the trial that the module or a callback holds."""
    if (trial := _trial_of(runtime)) is None:
        return {}
    return dict(trial.study.get_trials(deepcopy=False)[trial.number].intermediate_values)


def report_again(runtime: Runtime, values: dict[int, float]) -> None:
    if values and (trial := _trial_of(runtime)) is not None:
        for step in sorted(values.keys() - reported(runtime).keys()):
            trial.report(values[step], step)
