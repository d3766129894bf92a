"""`stepwell why RUN`: how a run ended, and how it goes on."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from stepwell.cli.history import text
from stepwell.remote.text import printable

if TYPE_CHECKING:
    from stepwell.history import RunRecord
    from stepwell.history.reader import Ending

_LAST_NOTES = 8
_LAST_FRAMES = 12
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
    if len(fits := [each for each in attempts if each.fn == "fit"]) > 1:
        yield "attempts", f"{len(fits)}, from steps {', '.join(str(each.step) for each in fits[-20:])}"
    if ending is not None:
        yield from _of_the_ending(ending, run.world_size)
    if (diverged := record.first_non_finite()) is not None:
        rank, batch = diverged
        place = f"epoch {batch.epoch}, batch {batch.batch_idx}{f', rank {rank}' * (run.world_size > 1)}"
        yield "loss", f"{batch.loss} from step {batch.step} on ({place})"
    notes = [each for each in record.notes if each.kind in ("incident", "command")]
    for note in notes[-_LAST_NOTES:]:
        yield note.kind, note.text if note.kind == "incident" else f"{note.text} (at step {note.step})"
    if (stalls := [each for each in record.notes if each.kind == "stall"]) and stalls[-1].step == run.global_step:
        yield "stall", stalls[-1].text
    for problem in record.problems:
        yield "damage", problem
    if run.outcome == "running":
        yield "look", f"stepwell inspect {run.pid}"
    elif run.outcome != "finished" and attempts:
        yield from _ways_on(record, diverged is not None)


def _of_the_ending(ending: Ending, world_size: int) -> Iterator[tuple[str, str]]:
    if world_size > 1 and ending.outcome in ("failed", "killed") and (ending.where or ending.outcome == "killed"):
        yield "rank", f"rank {ending.rank} of {world_size} {'failed' if ending.outcome == 'failed' else 'died'} first"
    for label, value in (("where", ending.where), ("samples", ending.sample_indices), ("your line", ending.line)):
        if value:
            yield label, value
    if ending.exception:
        frames = [each for each in ending.stack[:-1] if not each["internal"]] + list(ending.stack[-1:])
        lines = ("{file}:{line} in {function}\n  {code}".format_map(each) for each in frames[-_LAST_FRAMES:])
        yield "stack", "\n".join(lines)
        yield "raised", ending.exception


def _ways_on(record: RunRecord, diverged: bool) -> Iterator[tuple[str, str]]:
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
    if diverged:
        yield "", "Trainer(heal=True) or `stepwell run --heal` would get past the bad batch."
    if run.outcome != "stopped" and attempt.fn == "fit":
        yield "replay", f"stepwell replay {shlex.quote(text.short_path(run.path))} --pdb"
