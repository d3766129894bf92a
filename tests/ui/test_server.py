import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from stepwell.cli.main import main

JSON = {"Content-Type": "application/json"}


def request(server, path, body=None, headers=None):
    address = urlsplit(server.url)
    connection = http.client.HTTPConnection(address.netloc, timeout=20)
    target = path if path.startswith("/") else address.path + path
    connection.request("GET" if body is None else "POST", target, body, headers or {})
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


@pytest.mark.parametrize("path", ["", "main.js", "api/state", "api/command"])
def test_nothing_is_served_without_the_token(idle_server, path):
    token = urlsplit(idle_server.url).path.strip("/")
    body = '{"command": "stop"}' if path == "api/command" else None
    for prefix in ("/", "/wrong/", f"/{token[:-1]}/", f"/{token}x/", "/%C3%A9/"):
        response = request(idle_server, prefix + path, body, JSON)
        assert response.status == 403
        assert token not in response.text
    assert request(idle_server, path, body, JSON).status == (404 if body else 200)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "other.invalid"}, 403),
        ({"Host": "localhost.other.invalid:80"}, 403),
        ({"Host": "other.invalid", "Origin": "http://other.invalid"}, 403),
        ({"Origin": "http://other.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
    ],
)
def test_host_and_origin_are_checked_and_a_tunnel_passes(idle_server, headers, status):
    assert request(idle_server, "api/state", headers=headers).status == status


@pytest.mark.parametrize("path", ["", "/wrong/", "missing.js"])
def test_every_response_carries_the_policy(idle_server, path):
    policy = request(idle_server, path).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_only_the_pages_own_files_are_served(idle_server):
    assert [request(idle_server, path).status for path in ("../server.py", "..%2Fserver.py")] == [404, 404]


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ('{"command": "pause"}', {"Content-Type": "text/plain"}, 415),
        (json.dumps({"command": "pause", "padding": "x" * 5000}), JSON, 413),
        (b"\xff{", JSON, 400),
        ("[" * 4000, JSON, 400),
        ("[]", JSON, 400),
        ('{"command": "eval"}', JSON, 400),
        *((f'{{"command": "set", "value": {value}}}', JSON, 400) for value in ("NaN", "-1", "true", '"1"', "9" * 400)),
    ],
    ids=lambda value: str(value)[:32],
)
def test_a_bad_command_is_refused(idle_server, body, headers, status):
    assert request(idle_server, "api/command", body, headers).status == status


def test_each_server_has_its_own_token_and_ends_cleanly(idle_server, server):
    assert urlsplit(server.url).path != urlsplit(idle_server.url).path
    server.send_signal(signal.SIGINT)
    assert server.wait(20) == 0


def test_it_listens_on_loopback_and_never_imports_torch():
    code = "import sys, stepwell.ui.server as s; print(s.listen(0).getsockname()[0], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["127.0.0.1", "False"]


def test_a_missing_aiohttp_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    assert main(["ui"]) == 1
    assert "stepwell[ui]" in capsys.readouterr().err


def test_a_taken_port_and_a_process_without_a_run_are_explained(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["ui", "--port", str(taken.getsockname()[1])]) == 1
    assert "Leave out --port" in capsys.readouterr().err
    assert main(["ui", str(os.getpid())]) == 1
    assert "has no live run" in capsys.readouterr().err
    assert main(["ui", "--dir", "missing"]) == 1
    assert "There is no folder 'missing'" in capsys.readouterr().err
