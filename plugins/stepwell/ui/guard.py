"""Lets a request through only if it comes from the page that the owner opened."""

from __future__ import annotations

import re
from secrets import compare_digest

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

# Any port, since an SSH tunnel may end on another one. It is the name that gives DNS rebinding away.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def guard(token: str) -> Middleware:
    """The token is the first part of every path. A cookie would also go to other users' ports on this host."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            raise web.HTTPForbidden(text="This page is served only under the names 127.0.0.1 and localhost.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="Requests from other pages are refused.")
        given = request.rel_url.raw_path.removeprefix("/").partition("/")[0]
        if not (given.isascii() and compare_digest(given, token)):
            raise web.HTTPForbidden(text="The token is missing or wrong. Open the address that `stepwell ui` printed.")
        return await handler(request)

    return check


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
