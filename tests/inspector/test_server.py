"""Clients that misbehave, each against a run of the test's own."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgpack
import pytest
import torch

from stepwell.inspector import server
from stepwell.remote import RemoteError, ask, folder
from tests.inspector.live import paused, trainer_for
from tests.models import Regressor


def connect(run):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(10)
    connection.connect(run.path)
    return connection


def framed(body):
    return len(body).to_bytes(4, "big") + body


def reply_to(run, *pieces):
    with connect(run) as connection:
        for piece in pieces:
            connection.sendall(piece)
        return msgpack.unpackb(connection.recv(2**20)[4:])


def test_garbage_gets_an_error_and_training_is_unchanged():
    torch.manual_seed(0)
    trainer_for().fit(plain := Regressor())
    torch.manual_seed(0)
    with paused(module := Regressor()) as (handle, run):
        for message, expected in [
            ((2**20 + 1).to_bytes(4, "big"), "1 MiB"),
            (b"GET / HTTP/1.1\r\n\r\n", "1 MiB"),
            (framed(b""), "can't be read"),
            (framed(b"\xc1\xff"), "can't be read"),
            (framed(b"\x81\xa1a" * 5000 + b"\x01"), "can't be read"),
            (framed(msgpack.packb(7)), "must be a map"),
            (framed(msgpack.packb({"version": 2, "command": "stop"})), "version 2"),
            (framed(msgpack.packb({"version": 1, "command": 5})), "needs a command"),
        ]:
            assert expected in reply_to(run, message)["error"]
        handle.resume()
        handle.wait(20)
    assert torch.equal(module.layer.weight, plain.layer.weight)


def test_a_request_may_arrive_byte_by_byte():
    request = framed(msgpack.packb({"version": 1, "command": "pause"}))
    with paused() as (_, run):
        assert reply_to(run, *(bytes([each]) for each in request))["result"]["done"]


def test_a_silent_client_is_dropped(monkeypatch):
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.05)
    with paused() as (_, run), connect(run) as silent:
        assert silent.recv(1) == b""


def test_many_silent_clients_take_few_descriptors_and_lock_nobody_out():
    with paused() as (_, run), ExitStack() as stack:
        before = len(os.listdir("/dev/fd"))
        for _ in range(150):
            stack.enter_context(connect(run))
        assert ask(run, "snapshot", 4)["paused"]
        assert len(os.listdir("/dev/fd")) - before - 150 <= server.MAX_CLIENTS


def test_a_hundred_clients_at_once_are_all_answered():
    with paused() as (_, run), ThreadPoolExecutor(100) as pool:
        assert list(pool.map(lambda _: ask(run, "snapshot", 20)["id"], range(100))) == [run.id] * 100


def test_both_ends_refuse_another_user(monkeypatch):
    with paused() as (_, run), monkeypatch.context() as patch:
        other = os.geteuid() + 1
        patch.setattr(os, "geteuid", lambda: other)
        with connect(run) as connection:
            assert connection.recv(1) == b""
        patch.setattr(folder, "check", lambda _: None)
        with pytest.raises(RemoteError, match="Another user's process"):
            ask(run, "stop")
