"""`stepwell why RUN`: how a run ended, and how it goes on."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from stepwell.cli.history import text
from stepwell.remote.text import printable

if TYPE_CHECKING:
    from stepwell.history import RunRecord
    from stepwell.history.reader import Ending, Note

_LAST_NOTES = 8
_LAST_FRAMES = 12
_INNERMOST_FRAMES = 3
_KILLED = "That is what SIGKILL, the out-of-memory killer, a crash in native code or a power cut leaves."


def add_parser(subparsers: Any) -> None:
    parser = text.add_command(subparsers, "why", "tell how a run ended, and how to go on", _run)
    parser.add_argument("name", metavar="RUN", help=text.RUN_HELP)


def _run(args: argparse.Namespace) -> int:
    from stepwell.history import read_run

    record = read_run(args.name, args.dir)
    run, ending = record.summary, record.ending
    verb = {"running": "is running,", "killed": "was killed", "stopped": "was stopped"}.get(run.outcome, run.outcome)
    step = run.global_step if ending is None else ending.step
    print(printable(f"Run {run.id} of {run.module} {verb} at step {step}{f': {run.reason}' * bool(run.reason)}"))
    for label, lines in _facts(record, ending):
        for line in lines.split("\n") if label in ("raised", "stall", "stack") else [lines]:
            print(f"  {label:<10}{printable(line)}".rstrip())
            label = ""
    return 0


def _facts(record: RunRecord, ending: Ending | None) -> Iterator[tuple[str, str]]:
    run, attempts = record.summary, record.attempts
    if run.outcome == "killed":
        yield "", _KILLED
    yield "when", f"{text.clock(run.updated_at)}, in {run.fn}, as pid {run.pid} on {run.host}"
    yield "folder", text.folder_of(run.path)
    if run.log_folder:
        yield "logs", text.short_path(run.log_folder)
    if len(fits := [each for each in attempts if each.fn == "fit"]) > 1:
        yield "attempts", str(len(fits))
        for each in fits[-_LAST_NOTES - 1 : -1]:
            end = each.ending
            how = f"{end.outcome} at step {end.step}{f': {end.reason}' * bool(end.reason)}" if end else "killed"
            yield "", f"from step {each.step}, {how}"
        yield "", f"from step {fits[-1].step}, the latest"
    if ending is not None:
        yield from _of_the_ending(ending, run.world_size)
    if (diverged := record.first_non_finite()) is not None:
        rank, batch = diverged
        place = f"epoch {batch.epoch}, batch {batch.batch_idx}{f', rank {rank}' * (run.world_size > 1)}"
        yield "loss", f"{batch.loss} from step {batch.step} on ({place})"
    notes = _incidents_and_commands(record)
    if len(notes) > _LAST_NOTES:
        yield "earlier", f"{len(notes) - _LAST_NOTES} more incident(s) and command(s), which `stepwell ui` lists"
    for note in notes[-_LAST_NOTES:]:
        yield note.kind, note.text if note.kind == "incident" else f"{note.text} (at step {note.step})"
    if (stalls := [each for each in record.notes if each.kind == "stall"]) and stalls[-1].step == run.global_step:
        yield "stall", stalls[-1].text
    saves = [each for each in record.notes if each.kind in ("saved", "save failed")]
    if saves and saves[-1].kind == "save failed":
        before = next((f"step {each.step}" for each in reversed(saves) if each.kind == "saved"), None)
        yield "not saved", f"The save at step {saves[-1].step} failed: {saves[-1].text}"
        yield "", f"The last good one was at {before}." if before else "There was none before it."
    for problem in record.problems:
        yield "damage", problem
    if run.outcome == "running":
        yield "look", f"stepwell inspect {run.pid}"
    elif run.outcome != "finished" and attempts:
        # Weights that ended non-finite leave nothing to go on from.
        if run.outcome != "failed" or ending is None or ending.exception:
            yield from _ways_on(record)
        if diverged is not None:
            yield "try", "If a bad batch was the cause, Trainer(heal=True) or `stepwell run --heal` leaves it out."
            yield "", "If the loss had been growing, lower the learning rate or clip the gradients."
        if run.outcome != "stopped" and attempts[-1].fn == "fit" and run.world_size == 1:
            yield "replay", f"stepwell replay {shlex.quote(text.short_path(run.path))} --pdb"


def _incidents_and_commands(record: RunRecord) -> list[Note]:
    """An incident is noted again when its action changes. Its text begins with its place and ends with its kind."""
    latest: dict[Any, Note] = {}
    for at, note in enumerate(record.notes):
        if note.kind == "incident":
            latest[note.text.partition(":")[0], note.text.rpartition("(")[2].partition(":")[0]] = note
        elif note.kind == "command":
            latest[at] = note
    return list(latest.values())


def _of_the_ending(ending: Ending, world_size: int) -> Iterator[tuple[str, str]]:
    if world_size > 1 and ending.outcome in ("failed", "killed") and (ending.where or ending.outcome == "killed"):
        yield "rank", f"rank {ending.rank} of {world_size} {'failed' if ending.outcome == 'failed' else 'died'} first"
    for label, value in (("where", ending.where), ("samples", ending.sample_indices), ("your line", ending.line)):
        if value:
            yield label, value
    if ending.exception:
        yield "stack", "\n".join(_stack(ending))
        yield "raised", ending.exception


def _stack(ending: Ending) -> Iterator[str]:
    """The user's own calls and the innermost few, since a library's model may put dozens between them."""
    from stepwell.remote.stack import is_users_frame

    frames = [each for each in ending.stack[:-1] if not each["internal"]] + list(ending.stack[-1:])
    own = [at for at, each in enumerate(frames) if is_users_frame(each)][-_LAST_FRAMES:]
    # A script that is an installed package has no call that looks like the user's.
    innermost = range(len(frames))[-(_INNERMOST_FRAMES if own else _LAST_FRAMES) :]
    for before, at in pairwise([-1, *sorted({*own, *innermost})]):
        if before >= 0 and at > before + 1:
            yield f"… {at - before - 1} call(s) in libraries"
        yield "{file}:{line} in {function}\n  {code}".format_map(frames[at])


def _ways_on(record: RunRecord) -> Iterator[tuple[str, str]]:
    from stepwell.history.secrets import MASK

    attempt, run = record.attempts[-1], record.summary
    command = f"cd {shlex.quote(attempt.working_folder)} && {shlex.join(attempt.command)}"
    saves = [each for each in record.notes if each.kind == "saved"]
    if attempt.resumes_itself or attempt.fn != "fit":
        yield "go on", command
    elif saves:
        yield "go on", command
        yield "", f'with fit(..., ckpt_path="auto"). The last save was at step {saves[-1].step}.'
    else:
        yield "go on", "Nothing was saved. Under `stepwell run`, a script goes on by itself. To start over:"
        yield "", command
    if MASK in command:
        yield "", f"Put the secrets back where {MASK} stands."
    then, now = attempt.folder, os.path.dirname(run.path)
    comparable = os.path.isabs(then) and then.isprintable() and MASK not in then
    if comparable and os.path.realpath(then) != os.path.realpath(now):
        yield "", f"The run has been moved or copied from {then}. Give the script its new folder."
