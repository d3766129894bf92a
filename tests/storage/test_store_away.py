"""A read that fails is tried again, and then raised. It never makes a run begin afresh, or go back to an older file."""

import errno
import io
import os
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import stepwell as sw
from stepwell import storage
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints import CheckpointError, search
from stepwell.loggers import CSVLogger
from stepwell.storage import retries
from tests.models import Regressor, quiet_trainer

FIXTURES = Path(__file__).parents[1] / "distributed" / "format_1"


class Dropped(Exception):
    """The clients of stores have errors of their own, which are no OSError."""


class Store(fsspec.AbstractFileSystem):
    """The local disk behind a connection, whose reading calls fail as `fails(call, path)` says."""

    protocol = "store"
    root_marker = "/"
    disk = LocalFileSystem(auto_mkdir=True)
    fails = None

    def _ask(self, call, path):
        if Store.fails is not None and Store.fails(call, path):
            raise Dropped(f"no answer to {call}")
        return self._strip_protocol(path)

    def ls(self, path, detail=True, **options):
        return self.disk.ls(self._ask("ls", path), detail)

    def info(self, path, **options):
        return self.disk.info(self._ask("info", path))

    def _open(self, path, mode="rb", **options):
        if mode != "rb":
            return self.disk.open(path, mode)
        ask = self._ask

        class File(io.BytesIO):
            def read(self, size=-1):
                ask("read", path)
                return super().read(size)

            def readinto(self, buffer):
                ask("read", path)
                return super().readinto(buffer)

        return File(self.disk.cat_file(ask("open", path)))

    def makedirs(self, path, exist_ok=False):
        self.disk.makedirs(path, exist_ok)

    def mv(self, path, target, **options):
        self.disk.mv(path, target)

    def cp_file(self, path, target, **options):
        self.disk.cp_file(path, target)

    def rm_file(self, path):
        self.disk.rm_file(path)

    def rmdir(self, path):
        self.disk.rmdir(path)


@pytest.fixture(autouse=True)
def store(monkeypatch):
    fsspec.register_implementation("store", Store, clobber=True)
    monkeypatch.setattr(retries, "WAIT_SECONDS", (0, 0))
    monkeypatch.setattr(Store, "fails", None)


def url(name):
    return f"store://{Path(name).resolve()}"


def failing(kind, first, times):
    """From the `first` call of this kind on, that file or folder fails it so many `times`."""
    calls, failed = count(), []

    def fails(call, path):
        if call == kind and (next(calls) == first or (0 < len(failed) < times and path == failed[0])):
            failed.append(path)
            return True
        return False

    Store.fails = fails
    return failed


def trainer(root, **flags):
    logger = CSVLogger(root)
    return quiet_trainer(default_root_dir=root, logger=logger, callbacks=ModelCheckpoint(save_top_k=-1), **flags)


def resumed_at(root):
    run, found = trainer(root, max_epochs=3, auto_save=False), []
    run.on("train.started", lambda _: (found.append((run.global_step, run.logger.version)), run.suspend()))
    run.fit(Regressor(), ckpt_path="auto")
    return found[0]


@pytest.mark.parametrize("kind", ["ls", "info", "open", "read"])
@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_auto_continues_from_the_furthest_file_or_raises(kind, every):
    trainer(url("run")).fit(Regressor())
    for first in count(0, every * (8 if kind == "read" else 1)):
        failed = failing(kind, first, times=1)
        assert resumed_at(url("run")) == (8, 0), failed
        if not failed:
            break
        failing(kind, first, times=1000)
        with suppress(OSError):
            assert resumed_at(url("run")) == (8, 0), failed
        for spare in Path("run/lightning_logs").glob("version_[1-9]*"):
            shutil.rmtree(spare)
    assert first > 0


def test_the_error_names_the_file_and_is_no_damage():
    trainer(url("run")).fit(Regressor())
    Store.fails = lambda call, path: call == "read" and "epoch=1" in path
    with pytest.raises(OSError, match=r"epoch=1-step=7.ckpt could not be read.*no answer to read.*no sign of damage"):
        resumed_at(url("run"))


@pytest.mark.parametrize("kind", ["info", "open", "read"])
def test_the_folders_of_several_ranks_are_read_whole_or_not_at_all(kind):
    shutil.copytree(FIXTURES, "saves")
    heads = [*Path("saves").rglob("index.pt"), *Path("saves").rglob("*.shared.ckpt")]
    assert len(heads) == 2
    for folder in (each.parent for each in heads):
        whole = search.load(str(folder), True).checkpoint["state_dict"]
        for ending in (".pt", ".distcp", ".part", ".ckpt"):
            asked = []
            Store.fails = lambda call, path: call == kind and path.endswith(ending) and not asked.append(path)  # noqa: B023
            try:
                search.load(url(folder), True)
            except OSError as error:
                assert asked and "could not be read" in str(error)
            else:
                assert not asked
        failing(kind, 0, times=2)
        found = search.load(url(folder), True).checkpoint["state_dict"]
        assert all(torch.equal(found[key], whole[key]) for key in whole)


def test_a_file_that_may_not_be_read_is_raised_and_a_strangers_folder_is_passed_by(monkeypatch):
    trainer("run").fit(Regressor())
    os.mkdir("run/lost+found")
    stat, refused = os.stat, ["lost+found/"]

    def guarded(path, **options):  # The tests may run as root, whom no mode keeps out.
        if any(each in str(path) for each in refused):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", guarded)
    assert resumed_at("run") == (8, 0)
    refused.append("epoch=1")
    with pytest.raises(PermissionError, match="epoch=1"):
        resumed_at("run")


def test_a_listed_file_that_is_missing_for_a_moment_is_not_passed_over():
    trainer(url("run")).fit(Regressor())
    missed = []

    def fails(call, path):
        if call == "open" and "epoch=1" in path and not missed:
            missed.append(path)
            raise FileNotFoundError(path)

    Store.fails = fails
    assert resumed_at(url("run")) == (8, 0) and missed


def test_an_open_file_that_fails_or_ends_early_is_not_called_damaged():
    trainer("run").fit(Regressor())
    data = next(Path("run").rglob("*.ckpt")).read_bytes()

    class EndsEarly(io.BytesIO):
        def read(self, size=-1):
            return b"" if self.tell() > 100 else super().read(size)

    with pytest.raises(OSError, match="transfer ended"):
        sw.load_checkpoint(EndsEarly(data))
    with pytest.raises(CheckpointError, match="damaged"):
        sw.load_checkpoint(io.BytesIO(data[:100]))


def test_a_download_that_breaks_off_or_is_turned_away_is_tried_again():
    trainer("run").fit(Regressor())
    data, answers = next(Path("run").rglob("epoch=1*")).read_bytes(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answers.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}/model.ckpt"
        try:
            answers += [(200, data[:500]), (503, b""), (200, data)]
            assert sw.load_checkpoint(address)["global_step"] == 8
            answers += [(200, data[:500])] * 3
            with pytest.raises(OSError, match="broke off"):
                sw.load_checkpoint(address)
        finally:
            server.shutdown()


def test_a_logger_never_takes_a_used_version_for_a_free_one():
    trainer(url("run")).fit(Regressor())
    for kind in ("ls", "info"):
        Store.fails = lambda call, path: call == kind  # noqa: B023
        with pytest.raises(OSError, match="could not be read"):
            CSVLogger(url("run")).save()
    with pytest.raises(OSError, match="could not be read"):
        storage.exists(url("run"))
