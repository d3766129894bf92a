"""`stepwell replay RUN`: runs the recorded command again, up to one step."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stepwell.cli import run
from stepwell.cli.history import text

if TYPE_CHECKING:
    from stepwell.launcher.script import Command
    from stepwell.replay.plan import Plan
    from stepwell.replay.request import Request


def add_parser(subparsers: Any) -> None:
    parser = text.add_command(subparsers, "replay", "run a recorded command again, up to one of its steps", _run)
    parser.epilog = "What follows -- takes the place of the script's recorded arguments."
    parser.add_argument("name", metavar="RUN", help=text.RUN_HELP)
    parser.add_argument("--step", type=int, metavar="N", help="the step that begins at global_step N; the failed one")
    parser.add_argument("--pdb", action="store_true", help="stop in training_step, with the batch")
    parser.add_argument("--from-start", action="store_true", help="use no saved state, and so check every batch")
    parser.add_argument("--yes", action="store_true", help="don't ask before running another user's command")
    parser.set_defaults(arguments=None)


def _run(args: argparse.Namespace) -> int:
    from stepwell.history import HistoryError, read_run
    from stepwell.history.secrets import MASK
    from stepwell.launcher.script import Command
    from stepwell.launcher.store import Store
    from stepwell.replay.plan import Plan
    from stepwell.replay.request import Request, tell

    plan = Plan(read_run(args.name, args.dir), args.step)
    flags, command = _after_python(plan.attempt.command[1:])
    launcher: list[str] = []
    if os.path.basename(command.target) == "stepwell" and command.arguments[:1] == ("run",):
        options, arguments = run.parse(command.arguments[1:])
        launcher = ["-m", "stepwell", "run", *["--heal"] * options.heal]
        command = Command(options.module or options.script, bool(options.module), arguments)
    target, *rest = (_present(plan, each) for each in (command.target, *command.arguments))
    command = Command(target, command.is_module, tuple(rest if args.arguments is None else args.arguments))
    folder = _working_folder(plan, command)
    python = [plan.attempt.command[0] if os.path.isfile(plan.attempt.command[0]) else sys.executable, *flags]
    words = [*python, *launcher, *["-m"] * command.is_module, target, *command.arguments]
    tell(f"Step {plan.step} of run {plan.record.summary.id}. In {folder}, this runs:")
    tell(f"  {shlex.join(words)}")
    if args.arguments is None and any(MASK in each for each in rest):
        raise HistoryError(
            f"The record has {MASK} in the place of a secret. Give the script's real arguments at the end: "
            f"stepwell replay {shlex.quote(args.name)} -- {shlex.join(rest)}"
        )
    if not (args.yes or _is_own(plan) or _agrees()):
        raise HistoryError(
            "This record may be another user's, and its command would run as you. If you trust it, add --yes."
        )
    tell("Checkpoints and logs go to a temporary folder. What the script's own code writes, it writes again.")
    store = Store(command).folder if launcher else None
    path = plan.record.summary.path
    return _start(
        python, folder, Request(path, args.step, args.pdb, args.from_start, command, store, "--heal" in launcher)
    )


def _after_python(words: Sequence[str]) -> tuple[list[str], Command]:
    """The interpreter's options, and what it ran."""
    from stepwell.history import HistoryError
    from stepwell.launcher.script import Command

    at = 0
    while at < len(words) and words[at].startswith("-") and words[at][:2] not in ("-m", "-c", "-"):
        at += 2 if words[at] in ("-W", "-X", "--check-hash-based-pycs") else 1
    first, *rest = words[at:] or ["-"]
    if first.startswith("-m") and (named := [first[2:], *rest] if first[2:] else rest):
        if "ipykernel" not in named[0]:
            return list(words[:at]), Command(named[0], True, tuple(named[1:]))
    elif not first.startswith("-"):
        return list(words[:at]), Command(first, False, tuple(rest))
    raise HistoryError("This run was started from a notebook, a prompt or `python -c`. Only a script can be replayed.")


def _present(plan: Plan, argument: str) -> str:
    """Follows a path that has moved along with the record."""
    name, equals, value = argument.rpartition("=")
    if not os.path.isabs(value) or os.path.exists(value):
        return argument
    return name + equals + next(filter(os.path.exists, plan.places_of(value)), value)


def _working_folder(plan: Plan, command: Command) -> str:
    from stepwell.history import HistoryError

    places = plan.places_of(plan.attempt.working_folder)
    for place in places[::-1] if command.is_module else places:
        if os.path.isdir(place) and (command.is_module or os.path.exists(os.path.join(place, command.target))):
            return place
    if not command.is_module and os.path.exists(command.target):
        return os.getcwd()
    raise HistoryError(f"{command.target!r} was run in {places[-1]!r}, and isn't there now. Replay from its folder.")


def _is_own(plan: Plan) -> bool:
    """By who owns the files, since anybody can write any name into one. An object store doesn't say."""
    from stepwell import storage
    from stepwell.history.files import files_of

    paths = [path for each in files_of(plan.record.summary.path).values() for path in each]
    owned = all(storage.is_local(each) and os.stat(each).st_uid == os.geteuid() for each in paths)
    return owned and plan.attempt.user in (_user(), "")  # A copy of somebody's record belongs to who copied it.


def _user() -> str:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return ""


def _agrees() -> bool:
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    print("This record may be another user's. Run its command as you? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _start(python: list[str], folder: str, request: Request) -> int:
    import pickle
    import signal
    import subprocess
    import tempfile

    from stepwell.remote.tie import describe_end
    from stepwell.replay.request import tell

    with tempfile.TemporaryDirectory(prefix="replay-", ignore_cleanup_errors=True) as scratch:
        with open(os.path.join(scratch, "request"), "wb") as file:
            pickle.dump(request, file)
        quiet = {"STEPWELL_RUNTIME_DIR": scratch, "PYTHONDONTWRITEBYTECODE": "1", "WANDB_MODE": "disabled"}
        child = subprocess.Popen([*python, "-m", "stepwell.replay", scratch], cwd=folder, env={**os.environ, **quiet})
        handlers = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # The terminal sends it to the child too.
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.kill()),
        }
        try:
            code = child.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    if code < 0:
        tell(f"The script {describe_end(code)}.")
    return code if code >= 0 else 128 - code
