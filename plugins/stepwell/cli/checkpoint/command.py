"""`stepwell checkpoint show|verify|diff|export`. No code from a file is ever run."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from stepwell.remote.text import printable
from stepwell_runtime.api import MisconfigurationException


def add_parser(subparsers: Any) -> None:
    about = "describe, check, compare or export checkpoints"
    actions = subparsers.add_parser("checkpoint", help=about, description=about).add_subparsers(
        title="actions", metavar="ACTION", required=True
    )

    def add(name: str, run: Any, about: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = actions.add_parser(name, help=about, description=about)
        parser.set_defaults(run=run)
        return parser

    show = add("show", _show, "say where a checkpoint stood; exits with 1 if it isn't whole")
    show.add_argument("path", metavar="PATH")
    show.add_argument("--json", action="store_true", help="print it as JSON")
    verify = add("verify", _verify, "read all of each checkpoint; exits with 1 if one is damaged, torn or not finite")
    verify.add_argument("paths", metavar="PATH", nargs="+")
    diff = add("diff", _diff, "name what differs between two checkpoints; exits with 1 if anything does")
    diff.add_argument("first", metavar="A")
    diff.add_argument("second", metavar="B")
    diff.add_argument("--weights", action="store_true", help="compare only the weights")
    diff.add_argument("--all", action="store_true", help="list every difference, not only the first of each part")
    export = add("export", _export, "write a checkpoint's weights as safetensors")
    export.add_argument("path", metavar="PATH")
    export.add_argument("target", metavar="OUT.safetensors")
    export.add_argument("--prefix", default="", help="take only the weights of this submodule, under its own names")
    export.add_argument("--force", action="store_true", help="replace OUT if it exists")


def _show(args: argparse.Namespace) -> int:
    from stepwell.cli.checkpoint import summary

    found = summary.of(args.path)
    if args.json:
        print(json.dumps(found, indent=2, allow_nan=False))
    else:
        _print(summary.lines(found))
    return 1 if found["problems"] else 0


def _verify(args: argparse.Namespace) -> int:
    from stepwell.cli.checkpoint import summary

    status = 0
    for path in args.paths:
        try:
            found = summary.of(path)
        except MisconfigurationException as error:
            verdict = str(error)
            status = 2
        else:
            verdict = summary.verdict(found)
            status = max(status, bool(found["problems"]))
        _print([f"{path}: {verdict}"])
    return int(status)


def _diff(args: argparse.Namespace) -> int:
    from stepwell.cli.checkpoint import differences, summary

    first, second = summary.load(args.first), summary.load(args.second)
    lines = list(differences.lines(first.checkpoint, second.checkpoint, args.weights, args.all))
    skipped = [] if args.weights else list(dict.fromkeys([*first.left_out, *second.left_out]))
    _print(lines or [f"The {'weights' if args.weights else 'checkpoints'} are the same."])
    _print(f"Not compared, since loading it would run code: {each}" for each in skipped)
    return 1 if lines else 0


def _export(args: argparse.Namespace) -> int:
    if find_spec("safetensors") is None:
        raise MisconfigurationException("export needs safetensors. Install it with: pip install 'stepwell[cli]'")
    from stepwell.cli.checkpoint.export import export

    _print(export(args.path, args.target, args.prefix, args.force))
    return 0


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))
