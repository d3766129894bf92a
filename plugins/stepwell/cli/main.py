"""The entry point, which gathers the subcommands and turns errors into exit codes."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from stepwell.cli import run
from stepwell.remote import NoAnswer, RemoteError
from stepwell.remote.text import printable
from stepwell_runtime.api import MisconfigurationException, __version__


def make_parser() -> argparse.ArgumentParser:
    # Not at the top, since a script under `run` should find as little imported as under `python`.
    from stepwell.cli.checkpoint import command as checkpoint
    from stepwell.cli.history import compare, journal, replay, runs, why
    from stepwell.cli.live import inspect, steer, ui
    from stepwell.cli.train import commands as train

    parser = argparse.ArgumentParser(
        prog="stepwell", description="Train from a config, and look into runs and checkpoints."
    )
    parser.add_argument("--version", action="version", version=f"stepwell {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (run, train, checkpoint, inspect, steer, ui, runs, why, compare, replay, journal):
        module.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "run":
        return run.main(argv[1:])  # The script's exceptions and streams are its own.
    parser = make_parser()
    if argv and argv[0] == "replay" and "--" in argv:  # argparse can't leave all that follows to a script.
        args = parser.parse_args(argv[: argv.index("--")])
        args.arguments = argv[argv.index("--") + 1 :]
    else:
        args = parser.parse_args(argv)
    if not hasattr(args, "run"):
        parser.print_help()
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except RemoteError as error:
        print(f"stepwell: {printable(error)}", file=sys.stderr)
        return 3 if isinstance(error, NoAnswer) else 1
    except MisconfigurationException as error:
        print("stepwell:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As after `| head`. Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
