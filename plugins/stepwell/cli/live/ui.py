"""`stepwell ui`: serves the page that shows live and ended runs."""

from __future__ import annotations

import argparse
import os
import sys
from importlib.util import find_spec
from typing import Any


def add_parser(subparsers: Any) -> None:
    about = "serve a page that controls live runs, and shows and compares ended ones too"
    parser = subparsers.add_parser("ui", help=about, description=about)
    parser.add_argument("pid", nargs="?", type=int, metavar="PID", help="the process whose run is shown first")
    parser.add_argument("--port", type=_port, default=0, help="the port on 127.0.0.1; by default, any free one")
    parser.add_argument("--dir", default=".", help="the folder below which ended runs are found; by default, this one")
    parser.set_defaults(run=run)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port. Give a number up to 65535, or 0 for any free one.")
    return int(text)


def run(args: argparse.Namespace) -> int:
    if find_spec("aiohttp") is None:
        return _fail("The page needs aiohttp. Install it with: pip install 'stepwell[ui]'")
    from stepwell import storage
    from stepwell.remote import live_runs
    from stepwell.ui.server import listen, serve

    folder = storage.normalize(args.dir)
    if storage.is_local(folder) and not os.path.isdir(folder):
        return _fail(f"There is no folder {args.dir!r}. Give --dir one that holds runs, such as a default_root_dir.")
    if args.pid is not None and all(each.pid != args.pid for each in live_runs()):
        return _fail(f"Process {args.pid} has no live run. `stepwell ps` lists them; without a PID, the page waits.")
    try:
        listener = listen(args.port)
    except OSError as error:
        return _fail(f"Can't listen on port {args.port}: {error.strerror}. Leave out --port to take any free one.")
    serve(listener, args.pid, folder, lambda url: print(f"Open {url}\nPress Ctrl-C to stop serving it.", flush=True))
    return 0


def _fail(message: str) -> int:
    print(f"stepwell: {message}", file=sys.stderr)
    return 1
