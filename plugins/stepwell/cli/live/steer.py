"""`stepwell pause`, `step`, `resume`, `stop`, `save` and `set`."""

from __future__ import annotations

import argparse
import os
import re
from contextlib import suppress
from functools import partial
from typing import Any

from stepwell.cli.live import render, selection
from stepwell.remote import RemoteError, ask, live_runs
from stepwell.remote.jobs import jobs_of
from stepwell.remote.text import printable

#: The exit status of a command that the run has taken, and not yet carried out.
NOT_YET = 4

_HELP = {
    "pause": "hold a run after its present batch",
    "step": "let a run do one batch, or -n of them, and hold it",
    "resume": "let a paused run go on",
    "stop": "end a run after its present batch, with an auto-save to resume from",
    "save": "write a checkpoint after the present batch",
    "set": "change the learning rate, as in: set lr 1e-4",
}
#: What to say when it's done, and when it isn't yet.
_WORDS = {
    "pause": ("Paused at step {global_step}.", "Asked to pause, not yet held."),
    "step": ("Stepped, and paused at step {global_step}.", "Asked to step, not yet held again."),
    "resume": ("Running.", "Asked to resume."),
    "stop": ("Stopped at step {global_step}.", "Asked to stop, not yet stopped."),
    "save": ("Saved {path}", "Asked to save {path}, not yet written."),
    "set": ("Set lr: {rates}.", "Asked to set lr, not yet set."),
}


def add_parser(subparsers: Any) -> None:
    parsers = {name: subparsers.add_parser(name, help=text, description=text) for name, text in _HELP.items()}
    for name, parser in parsers.items():
        selection.add_run(parser)
        parser.set_defaults(run=partial(_send, name))
    parsers["step"].add_argument("-n", type=int, default=1, help="the number of batches")
    parsers["step"].set_defaults(run=lambda args: _send("step", args, n=args.n))
    parsers["save"].add_argument("path", nargs="?", metavar="PATH", help="default: a new file in the run's root folder")
    parsers["save"].add_argument("--force", action="store_true", help="replace the file if it exists")
    parsers["save"].set_defaults(run=_save)
    parsers["set"].add_argument("name", choices=["lr"])
    parsers["set"].add_argument("value", type=float)
    parsers["set"].add_argument("--optimizer", type=int, metavar="INDEX", help="default: all of them")
    parsers["set"].set_defaults(run=_set)


def _set(args: argparse.Namespace) -> int:
    return _send("set", args, name=args.name, value=args.value, optimizer=args.optimizer)


def _save(args: argparse.Namespace) -> int:
    path = args.path
    if path is None and args.pid is not None and not _is_a_run(args.pid):
        args.pid, path = None, args.pid
    if path and "://" not in path:
        path = os.path.abspath(os.path.expanduser(path))  # The run has another working folder.
        if os.path.isdir(path):
            raise RemoteError(f"{path} is a folder. Give the path of a file, such as {os.path.join(path, 'now.ckpt')}.")
        if os.path.lexists(path) and not args.force:
            raise RemoteError(f"{path} exists. Give another path, or --force to replace it.")
    return _send("save", args, path=path)


def _is_a_run(word: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+(-[0-9a-f]{6})?", word)) or any(job.id == word for job in jobs_of(live_runs()))


def _send(command: str, args: argparse.Namespace, **arguments: Any) -> int:
    job, named = selection.choose(args.pid)
    run = named or job.first  # Any rank passes a command on to all.
    reply = ask(run, command, args.timeout, **arguments)
    done, not_yet = _WORDS[command]
    if reply.get("unsaved"):
        print("This run has auto_save off, so stopping it saves nothing.")
    if reply["done"]:
        rates = ", ".join(f"{name} {rate:g}" for name, rate in reply.get("rates", {}).items())
        print(printable(done.format_map({**reply, "rates": rates})))
        return 0
    print(printable(not_yet.format(**reply)), "The request stands.")
    with suppress(RemoteError):
        print(render.headline(ask(run, "snapshot", 0.2)))
    return NOT_YET
