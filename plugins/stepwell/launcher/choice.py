"""Which saved fit a call of `fit` goes on from, and what to tell the user if it is none."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from typing import TYPE_CHECKING

from stepwell.launcher import sources
from stepwell.launcher.store import Fit, new_id

if TYPE_CHECKING:
    from stepwell.launcher.start import Start

#: No checkpoint can be loaded into a fit that differs in these.
_MODEL = ("the module's class", "the module's shapes", "the rank")
_MOST_NAMED = 4


def tell(message: str) -> None:
    """Not a warning or a log record, since libraries silence those wholesale."""
    print(f"stepwell run: {message}", file=sys.stderr, flush=True)


def choose(start: Start, thread: str, settings: dict[str, str], seed: int, inputs: dict[str, str]) -> Fit:
    """A saved fit, which is now this start's, or else a new one."""
    fits, live = start.store.fits(), start.store.live_starts(start.id)
    saved = [each for each in fits if each.step is not None]
    before = next((each for each in reversed(saved) if each.start == start.id and each.thread == thread), None)
    code, inputs = sources.imported(start.began), {**start.inputs, **inputs}
    after = before.id if before else None
    new = Fit(new_id(), start.id, thread, after, time.time(), start.described, code, inputs, settings, seed)
    free = [each for each in saved if each.start not in live and _may_follow(each, before) and not start.fresh]
    changes = {each.id: _changes(each, new) for each in free}
    progress = {each.start: sum(other.step or 0 for other in free if other.start == each.start) for each in free}

    def nearness(fit: Fit) -> tuple[object, ...]:
        other_command, other_settings = fit.command != new.command, fit.settings != settings
        return other_command, other_settings, fit.after != new.after, -progress[fit.start], fit.seed != seed

    free.sort(key=nearness)
    if start.accept_changes and free and not changes[free[0].id]:
        # A start that began afresh has been stopped as the message advised, which was about this other fit.
        meant = free[0].passed_over
        free.sort(key=lambda fit: fit.id != meant)
    for fit in free:
        same_model = all(fit.settings.get(name) == settings.get(name) for name in _MODEL)
        wanted = not changes[fit.id] or (start.accept_changes and same_model)
        if wanted and (own := start.store.take_over(fit, start.id)) is not None:
            if changes[fit.id]:
                tell(f"Going on although {_listed(changes[fit.id])} changed, as --accept-changes asks.")
                # A start that began afresh because of this change is dropped with this one, at its end.
                own.formerly[:0] = {each.start for each in free if not changes[each.id]}
            else:  # A file that wasn't there the first time is one that the script has written.
                new.inputs = own.inputs
            return dataclasses.replace(new, id=own.id, formerly=own.formerly, step=own.step, loaders=own.loaders)
    if before is None or before.formerly:
        other = [each for each in free if changes[each.id]]
        new.passed_over = other[0].id if other else None
        _explain(start, other, changes, saved, live)
    return new


def _may_follow(fit: Fit, before: Fit | None) -> bool:
    """A fit may depend on all before it. So once one has been trained anew, what was saved after it is out of date."""
    return before is None or fit.after == before.id or fit.start in before.formerly[-1:]


def _changes(saved: Fit, new: Fit) -> list[str]:
    files = [*sources.edited(saved.code), *sources.changed(saved.inputs)]
    return [
        *(f"the {name}" for name in new.command if saved.command.get(name) != new.command[name]),
        *(path.removeprefix(os.path.join(new.command["working folder"], "")) for path in files),
        *(name for name in {**saved.settings, **new.settings} if saved.settings.get(name) != new.settings.get(name)),
    ]


def _explain(start: Start, free: list[Fit], changes: dict[str, list[str]], saved: list[Fit], live: set[str]) -> None:
    if free:
        tell(
            f"This fit starts afresh, since {_listed(changes[free[0].id])} changed after an earlier run was "
            f"interrupted. That run's state, at step {free[0].step}, is kept in {start.store.path_of(free[0])}. "
            "To go on from it all the same, stop this run and add --accept-changes before the script's name. "
            "To drop it, run its command with --fresh."
        )
    elif any(each.start in live - {start.id} and each.command == start.described for each in saved):
        tell("The same command is running already. This one starts afresh, and keeps a state of its own.")


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
