"""The HTTP server: the page's files, what the watcher knows, and a fixed set of commands."""

from __future__ import annotations

import asyncio
import json
import math
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

from aiohttp import web

from stepwell.history.comparison import differing_settings
from stepwell.remote import NoAnswer, RemoteError
from stepwell.ui.guard import add_headers, guard
from stepwell.ui.records import Recorded, Records, key_of, listed
from stepwell.ui.watched import WatchedRun
from stepwell.ui.watcher import Watcher

MAX_REQUEST_BYTES = 4096
MAX_COMPARED = 5
#: How long to wait for a command. Most wait for the batch in hand, and stand if that takes longer.
COMMAND_SECONDS = 3.0
COMMANDS = ("pause", "step", "resume", "stop", "save", "set")
# Not `mimetypes`, whose answer for .js depends on the machine; a browser refuses a module of the wrong type.
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class _Site:
    def __init__(self, pid: int | None, folder: str) -> None:
        self.pid = pid
        self.records = Records(folder)
        self.watcher = Watcher(self.records)
        self.files = {
            each.name: (each.read_bytes(), _TYPES[suffix])
            for each in (files("stepwell.ui") / "static").iterdir()
            if (suffix := each.name.rpartition(".")[2]) in _TYPES
        }

    async def watching(self, app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self.watcher.watch())
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in self.files:
            raise web.HTTPNotFound
        body, content_type = self.files[name]
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    async def to_page(self, request: web.Request) -> web.Response:
        raise web.HTTPFound(f"{request.path}/")

    async def state(self, request: web.Request) -> web.Response:
        """`run` is the one that was asked for and never another, so that no command goes to the wrong one."""
        watcher = self.watcher
        self.records.searching.nudge()
        runs = sorted(watcher.runs.values(), key=lambda run: (run.ended, run.rank or 0, -run.started_at * run.ended))
        first = min(runs, key=lambda run: run.address.pid != self.pid, default=None)
        key = request.query.get("run") or (first.address.id if first else next(iter(self.records.found), ""))
        shown: dict[str, Any] = {"run": None, "job": None, "next": None}
        if (run := watcher.runs.get(key)) is not None:
            watcher.show(run)
            successor = watcher.successor(run)
            shown = {"run": run.describe(), "job": watcher.job_of(run), "next": successor and successor.address.id}
        elif (summary := self.records.found.get(key)) is not None:
            shown["run"] = self.records.get(summary.path).describe(summary)
        return _json({"runs": [each.summary() for each in runs], **shown, "problem": watcher.problem})

    async def recorded_runs(self, request: web.Request) -> web.Response:
        """Those that `state` doesn't list."""
        records = self.records
        records.searching.nudge()
        found, watched = records.found, [run for run in self.watcher.runs.values() if run.record]
        pairs = ((run, key_of(str(run.record))) for run in watched)
        known = {key for run, key in pairs if key in found and run.is_last_in(found[key])}
        runs = [listed(each) for key, each in found.items() if key not in known]
        return _json({"runs": runs, "problems": [*filter(None, [records.searching.problem]), *records.problems]})

    async def curves(self, request: web.Request) -> web.Response:
        key = request.query.get("run", "")
        if (curves := self._curves(key)) is None:
            raise web.HTTPNotFound(text="There is no such run.")
        compared = request.query.getall("with", [])[:MAX_COMPARED]
        others = [{"id": each, **found} for each in compared if (found := self._curves(each)) is not None]
        recorded = {each: self._recorded(each) for each in (key, *compared)}
        records = {each: found.record for each, found in recorded.items() if found and found.record}
        settings = {"runs": list(records), "values": differing_settings(list(records.values()))}
        return _json({**curves, "others": others, "settings": settings})

    def _recorded(self, key: str) -> Recorded | None:
        run, summary = self.watcher.runs.get(key), self.records.found.get(key)
        path = run.record if run else summary.path if summary else None
        return self.records.get(path) if path else None

    def _curves(self, key: str) -> dict[str, Any] | None:
        if (recorded := self._recorded(key)) is not None:
            problems = [recorded.reading.problem, *(recorded.record.problems if recorded.record else ())]
            return {**recorded.curves, "rates": [], "problems": list(filter(None, problems))[:3]}
        if (run := self.watcher.runs.get(key)) is not None:
            return {**run.curves.describe(), "rates": run.rates.describe()["curves"], "problems": []}
        return None

    async def command(self, request: web.Request) -> web.Response:
        command, arguments = await _read_command(request)
        run = self._run(request)
        if run.ended:
            raise web.HTTPConflict(text="This run has ended.")
        try:
            reply = await self.watcher.ask(run, command, timeout=COMMAND_SECONDS, **arguments)
        except NoAnswer as error:
            raise web.HTTPGatewayTimeout(text=_encodable(error)) from None
        except RemoteError as error:
            raise web.HTTPConflict(text=_encodable(error)) from None
        await self.watcher.refresh(run)
        return _json(reply)

    def _run(self, request: web.Request) -> WatchedRun:
        run = self.watcher.runs.get(request.query.get("run", ""))
        if run is None:
            raise web.HTTPNotFound(text="There is no such run.")
        return run


async def _read_command(request: web.Request) -> tuple[str, dict[str, Any]]:
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="A command is sent as application/json.")
    try:
        body = json.loads(await request.read(), parse_int=float)
    except (ValueError, RecursionError):
        raise web.HTTPBadRequest(text="The command is not JSON.") from None
    if not isinstance(body, dict) or body.get("command") not in COMMANDS:
        raise web.HTTPBadRequest(text=f'"command" must be one of {", ".join(COMMANDS)}.')
    if body["command"] != "set":
        return body["command"], {}
    value = body.get("value")
    if not (isinstance(value, float) and 0 <= value < math.inf):
        raise web.HTTPBadRequest(text=f"{value!r} is not a learning rate. Give a number from 0 up, such as 1e-4.")
    return "set", {"name": "lr", "value": value}


def _encodable(error: Exception) -> str:
    return str(error).encode(errors="replace").decode()


def _json(value: Any) -> web.Response:
    # Python writes NaN and the infinities as bare words, which a browser can't parse.
    return web.json_response(json.loads(json.dumps(value, default=str), parse_constant=str))


def make_app(token: str, pid: int | None = None, folder: str = ".") -> web.Application:
    site = _Site(pid, folder)
    app = web.Application(middlewares=[guard(token)], client_max_size=MAX_REQUEST_BYTES)
    app.on_response_prepare.append(add_headers)
    app.cleanup_ctx.append(site.watching)
    app.router.add_get(f"/{token}", site.to_page)
    app.router.add_get(f"/{token}/", site.file)
    app.router.add_get(f"/{token}/{{name}}", site.file)
    app.router.add_get(f"/{token}/api/state", site.state)
    app.router.add_get(f"/{token}/api/records", site.recorded_runs)
    app.router.add_get(f"/{token}/api/curves", site.curves)
    app.router.add_post(f"/{token}/api/command", site.command)
    return app


def listen(port: int) -> socket.socket:
    return socket.create_server(("127.0.0.1", port))


def serve(listener: socket.socket, pid: int | None, folder: str, announce: Callable[[str], None]) -> None:
    """Serves until SIGINT or SIGTERM. `announce` gets the page's address once it can be opened."""

    async def main() -> None:
        token = secrets.token_urlsafe(24)
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        runner = web.AppRunner(make_app(token, pid, folder), access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            announce(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
            await stopping.wait()
        finally:
            await runner.cleanup()

    asyncio.run(main())
