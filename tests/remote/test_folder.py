import os
import socket
import tempfile
from pathlib import Path

import pytest

from stepwell.remote import NoAnswer, RemoteError, ask, folder, live_runs
from stepwell.remote.text import printable


def own_folder():
    return Path(os.environ["STEPWELL_RUNTIME_DIR"])


def test_the_folder_is_chosen_by_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    assert folder.location() == str(own_folder())
    monkeypatch.delenv("STEPWELL_RUNTIME_DIR")
    assert folder.location() == str(tmp_path / "stepwell")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "gone"))
    assert folder.location() == f"{tempfile.gettempdir()}/stepwell-{os.geteuid()}"


def test_a_client_makes_no_folder_and_a_run_makes_a_private_one(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_RUNTIME_DIR", str(new := tmp_path / "new"))
    assert live_runs() == [] and not new.exists()
    folder.new_address()
    assert new.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("use", [live_runs, folder.new_address])
@pytest.mark.parametrize("flaw", ["symbolic link", "a file", "mode 770", "belongs to user"])
def test_a_folder_that_is_not_private_is_refused(use, flaw, tmp_path, monkeypatch):
    path, other = tmp_path / "sockets", os.geteuid() + 1
    if flaw == "symbolic link":
        path.symlink_to(own_folder())
    elif flaw == "a file":
        path.touch()
    else:
        path.mkdir(0o700)
        path.chmod(0o770) if flaw == "mode 770" else monkeypatch.setattr(os, "geteuid", lambda: other)
    monkeypatch.setenv("STEPWELL_RUNTIME_DIR", str(path))
    with pytest.raises(RemoteError, match=flaw):
        use()


@pytest.mark.parametrize("use", [live_runs, folder.new_address])
def test_only_stale_sockets_are_cleared(use):
    (own_folder() / "999999999-00.sock").write_text("not a socket")
    with socket.socket(socket.AF_UNIX) as stale, socket.socket(socket.AF_UNIX) as live:
        stale.bind(str(own_folder() / "999999999-01.sock"))
        live.bind(str(own_folder() / "999999999-02.sock"))
        live.listen()
        use()
    assert sorted(os.listdir(own_folder())) == ["999999999-00.sock", "999999999-02.sock"]


def test_a_full_queue_is_a_timeout_and_not_an_end():
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.bind((run := folder.new_address()).path)
        deaf.listen(0)
        for _ in range(3):
            with pytest.raises(NoAnswer, match="timed out"):
                ask(run, "snapshot", 0.05)
        assert live_runs() == [run]


def test_escape_codes_are_spelled_out():
    assert printable("é\x1b[2J\n\x9b\u202e") == "é\\x1b[2J\\n\\x9b\\u202e"
