"""`stepwell compare A B`: what differs in two runs' settings, and from which step they differ."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from stepwell.cli.history import text
from stepwell.remote.text import printable

if TYPE_CHECKING:
    from stepwell.history.comparison import Difference


def add_parser(subparsers: Any) -> None:
    parser = text.add_command(subparsers, "compare", "find where two runs parted", _run)
    parser.add_argument("first", metavar="A", help=text.RUN_HELP)
    parser.add_argument("second", metavar="B")
    parser.add_argument("--json", action="store_true", help="print one object")


def _run(args: argparse.Namespace) -> int:
    from stepwell.history import HistoryError, comparison, read_run

    records = read_run(args.first, args.dir), read_run(args.second, args.dir)
    settings, steps = comparison.differing_settings(records), comparison.shared_steps(*records)
    first = comparison.first_difference(*records)
    in_loss = first and comparison.first_difference(*records, only="loss")
    if problems := [problem for each in records for problem in each.problems]:
        if first is not None:  # It may be the damage that differs.
            raise HistoryError(f"The runs can't be compared. {' '.join(problems)}")
        print(f"stepwell: {printable(' '.join(problems))}", file=sys.stderr)
    if args.json:
        found = {
            "runs": [vars(each.summary) for each in records],
            "settings": settings,
            "compared_steps": [steps[0], steps[-1]] if steps else None,
            "first_difference": _as_data(first),
            "first_loss_difference": _as_data(in_loss),
        }
        # Python writes NaN and the infinities as bare words, which aren't JSON.
        print(json.dumps(json.loads(json.dumps(found), parse_constant=str)))
        return 0
    rows = [("", *(each.summary.id for each in records))]
    rows.append(("outcome", *(f"{each.summary.outcome} at step {each.summary.global_step}" for each in records)))
    text.print_table([*rows, *((name, *map(str, values)) for name, values in settings.items())])
    print("\n" + "The settings are the same. " * (not settings), end="")
    if not steps:
        print("The runs have no step in common.")
    elif first is None:
        print(f"Steps {steps[0]} to {steps[-1]} are the same in their samples, generators and losses.")
    else:
        print(f"They first differ at {first}.")
        if in_loss is None:
            print(f"No loss differs, up to step {steps[-1]}.")
        elif in_loss[:4] != first[:4]:  # Not the losses, since NaN isn't equal to itself.
            print(f"The losses first differ at {in_loss}.")
        elif first.what == ["loss"]:
            print("So the weights or the samples' contents differ, or the arithmetic isn't deterministic.")
    return 0


def _as_data(difference: Difference | None) -> dict[str, Any] | None:
    return None if difference is None else {**difference._asdict(), "text": str(difference)}
