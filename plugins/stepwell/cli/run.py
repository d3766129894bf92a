"""`stepwell run`: stands where `python` stood, and has the script's fits go on after an interruption."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from stepwell_runtime.api import MisconfigurationException

_ABOUT = "run a script as python would, and go on from where the same command was interrupted"
_USAGE = "stepwell run [--restarts N] [--heal] [--fresh | --accept-changes] (SCRIPT | -m MODULE) [ARGS...]"


def add_parser(subparsers: Any) -> None:
    """Only for the list of commands, since the entry point calls `main` before it parses anything."""
    _add_options(subparsers.add_parser("run", help=_ABOUT))


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--restarts", type=int, default=0, metavar="N", help="start it again up to N times after a crash or a hang"
    )
    parser.add_argument("--watchdog", type=float, metavar="SECONDS", help="the time that any step may take (60)")
    parser.add_argument("--heal", action="store_true", help="give every trainer heal=True")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--fresh", action="store_true", help="drop this command's saved state, and start afresh")
    either.add_argument(
        "--accept-changes", action="store_true", help="go on although the script, its arguments or its data changed"
    )
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as python -m does")
    parser.add_argument("script", nargs="?", metavar="SCRIPT", help="all that follows it is the script's")


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, tuple[str, ...]]:
    """The launcher's options, and the script's arguments."""
    parser = argparse.ArgumentParser("stepwell run", _USAGE, _ABOUT, allow_abbrev=False)
    _add_options(parser)
    count = _count_own(parser, argv)
    args = parser.parse_args(argv[:count])
    if not (args.module or args.script):
        parser.error("give a script, or -m and a module")
    if args.restarts < 0:
        parser.error(f"--restarts {args.restarts} is no number of times. Give one from 0")
    if args.watchdog is not None and not 0 < args.watchdog < 1e9:
        parser.error(f"--watchdog {args.watchdog} is no time to wait. Give seconds above 0")
    return args, tuple(argv[count:])


def main(argv: Sequence[str]) -> int:
    from stepwell.launcher.restarts import needs_supervisor, supervise
    from stepwell.launcher.script import Command
    from stepwell.launcher.start import Start

    args, arguments = parse(argv)
    try:
        command = Command(args.module or args.script, bool(args.module), arguments)
        start = Start(
            command,
            fresh=args.fresh,
            accept_changes=args.accept_changes,
            heal=args.heal,
            restarts=args.restarts,
            watchdog=args.watchdog,
        )
        if needs_supervisor(args.restarts):
            return supervise(list(argv), args.restarts, start.store)
        start.prepare()
    except MisconfigurationException as error:
        print(f"stepwell: {error}", file=sys.stderr)
        return 2
    start.run()
    return 0


def _count_own(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """How many arguments come before the script's. argparse would take options and "--" from among those too."""
    for count in range(1, len(argv) + 1):
        action = parser._option_string_actions.get(argv[count - 1])
        if action is None or action.nargs == 0:  # Otherwise its value is yet to come.
            args, _ = parser.parse_known_args(argv[:count])
            if args.module or args.script:
                return count
    return len(argv)
