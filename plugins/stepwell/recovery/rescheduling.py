"""Taking up the script's optimizers or schedules in the middle of a run, for `reset_on_resume`."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from stepwell.recovery.optimizer_settings import Settings, changed
from stepwell_runtime.api import MisconfigurationException, Runtime, SchedulerConfig

_PARAMETERS = ("params", "param_names")
#: The options that schedulers set.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum")
#: What a plateau scheduler has learned. Its steps can't be repeated, since the scores are gone.
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Rescheduling:
    """Edits a checkpoint before it is loaded, and afterwards moves the script's schedules to the step it has reached.

    `saved` and `present` are the settings of the two runs' optimizers. A checkpoint may have none.
    """

    def __init__(self, runtime: Runtime, parts: set[str], saved: list[Settings], present: list[Settings]) -> None:
        self._runtime = runtime
        self._parts = parts
        self._saved = saved
        self._present = present
        #: The schedulers that have to catch up, with the steps that each has to take if the checkpoint tells.
        self._behind: list[tuple[SchedulerConfig, int | None]] = []

    def edit(self, checkpoint: dict[str, Any], kinds: list[str] | None) -> None:
        """`kinds` are the names of the saved optimizers' classes, if those are known."""
        runtime = self._runtime
        states = list(checkpoint["optimizer_states"])
        if not states:
            return
        old_schedulers = checkpoint.get("lr_schedulers", [])
        schedulers = [config.scheduler.state_dict() for config in runtime.lr_scheduler_configs]
        if "optimizers" in self._parts:
            states = [*states, *[None] * len(runtime.optimizers)][: len(runtime.optimizers)]
        for index, (optimizer, state) in enumerate(zip(runtime.optimizers, states, strict=False)):
            fresh = optimizer.state_dict()
            alike = state is not None and (kinds is None or kinds[index : index + 1] == [type(optimizer).__name__])
            if not alike and "optimizers" not in self._parts:
                raise MisconfigurationException(
                    f"The checkpoint's optimizers are {kinds}, and their state is of no use to a "
                    f"{type(optimizer).__name__}. Add 'optimizers' to reset_on_resume."
                )
            if "param_groups" not in fresh:
                raise MisconfigurationException(
                    f"The state of {type(optimizer).__name__} has no 'param_groups', so reset_on_resume can't tell its "
                    "settings from the rest. Take only the weights, with load_from_checkpoint."
                )
            if "optimizers" in self._parts:
                alike = alike and len(state["param_groups"]) == len(fresh["param_groups"])
                groups = state["param_groups"] if alike else fresh["param_groups"]
                pairs = zip(groups, fresh["param_groups"], strict=True)
                groups = [{**old, **{key: new[key] for key in _PARAMETERS if key in new}} for old, new in pairs]
                state = states[index] = {**fresh, "state": {}, "param_groups": groups}
            keys = self._changes(index, state["param_groups"]) if alike else None
            anew = self._take_up_schedulers(index, keys, old_schedulers, schedulers)
            self._take_up_options(index, keys, anew, state["param_groups"], fresh["param_groups"])
        checkpoint["optimizer_states"], checkpoint["lr_schedulers"] = states, schedulers

    def _changes(self, index: int, groups: list[dict[str, Any]]) -> list[tuple[Any, ...]] | None:
        """The keys of the settings that have changed, come or gone. `None` if any may have."""
        if index >= len(self._saved):
            return None
        saved = self._saved[index]
        present = self._present[index]
        come_or_gone = [key for key in saved.keys() ^ present.keys() if key[-1] == "timing"]
        return [*changed(saved, present, groups), *come_or_gone]

    def _take_up_schedulers(self, index: int, keys: list[Any] | None, old: list[Any], new: list[Any]) -> bool:
        """Puts what is kept of the `old` states into `new`, and returns whether the rate starts from the script's."""
        configs = self._runtime.lr_scheduler_configs
        own = {number: config for number, config in enumerate(configs) if config.optimizer_idx == index}
        if "lr_schedulers" in self._parts:
            return True

        def moves_rate(key: tuple[Any, ...]) -> bool:
            if key[0] == "group":
                return key[2] in _SCHEDULED and any(not each.reduce_on_plateau for each in own.values())
            return key[1] not in own or not own[key[1]].reduce_on_plateau

        anew = keys is None or any(map(moves_rate, keys))
        for number, config in own.items():
            before = old[number] if number < len(old) else None
            differing = [key[3] for key in keys or () if key[:2] == ("scheduler", number)]
            if not (anew or differing) and before is not None:
                new[number] = before
            elif config.reduce_on_plateau:
                if isinstance(before, dict) and not {"timing", "mode"}.intersection(differing):
                    new[number].update({key: before[key] for key in _PLATEAU_PROGRESS if key in before})
            else:
                self._behind.append((config, self._steps_of(index, number, before, new[number])))
        return anew

    def _steps_of(self, index: int, number: int, before: Any, fresh: Any) -> int | None:
        def timing(settings: list[Settings]) -> set[str]:
            found = (each.items() for each in settings[index : index + 1])
            return {text for items in found for key, text in items if (key[1], key[-1]) == (number, "timing")}

        counted = all(isinstance(each, dict) and type(each.get("last_epoch")) is int for each in (before, fresh))
        if counted and (not self._saved or timing(self._saved) == timing(self._present)):
            return int(before["last_epoch"] - fresh["last_epoch"])
        return None

    def _take_up_options(
        self, index: int, keys: list[Any] | None, anew: bool, groups: list[dict[str, Any]], fresh: list[dict[str, Any]]
    ) -> None:
        # Groups that training has added aren't the script's, and stay as they are.
        made = {key[1] for key in self._present[index] if key[0] == "group"}
        for number, (group, new) in enumerate(zip(groups, fresh, strict=False)):
            if number in made:
                names = set(new) if keys is None else {key[2] for key in keys if key[:2] == ("group", number)}
                for name in names.union(_SCHEDULED if anew else ["initial_lr"] * ("lr" in names)) - {*_PARAMETERS}:
                    if name in new:
                        group[name] = copy.copy(new[name])
                    else:
                        group.pop(name, None)

    def catch_up(self) -> None:
        """Steps each new schedule as often as it would have been if the run had had it from the start."""
        runtime = self._runtime
        for config, steps in self._behind:
            groups = runtime.optimizers[config.optimizer_idx].param_groups
            made = {key[1] for key in self._present[config.optimizer_idx] if key[0] == "group"}
            added, groups[len(made) :] = groups[len(made) :], []
            count = self._steps_by_counters(config) if steps is None else steps
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", message=r".*lr_scheduler\.step\(\)")
                    for _ in range(count):
                        runtime.optimization.calls.scheduler_step(config.scheduler, config.optimizer_idx, None)
            except ValueError as error:
                raise MisconfigurationException(
                    f"The script's {type(config.scheduler).__name__} can't take the {count} steps that the run has "
                    f"done: {error}. Make it longer, or begin it anew with reset_on_resume='lr_schedulers'."
                ) from error
            finally:
                groups += added

    def _steps_by_counters(self, config: SchedulerConfig) -> int:
        runtime = self._runtime
        if config.interval == "step":
            return runtime.global_step // config.frequency
        loop = runtime.training_loop
        cut_short = getattr(loop.epoch_loop, "cut_short", False)
        return int(loop.epoch_progress.current.processed - cut_short) // config.frequency
