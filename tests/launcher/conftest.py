import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from stepwell.launcher.plugin import Launcher
from stepwell.launcher.script import Command
from stepwell.launcher.start import Start
from stepwell.trainer import extensions


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    """The folder of the launcher's state."""
    monkeypatch.setenv("STEPWELL_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def started():
    """Inside, trainers are made as under `stepwell run train.py`. That start counts as dead afterwards."""
    Path("train.py").touch()

    @contextmanager
    def start(*arguments, **options):
        own = Start(Command("train.py", arguments=arguments), **options)
        extensions.registered.append(lambda runtime: runtime.add_plugin(Launcher(own)))
        try:
            yield own
        finally:
            extensions.registered.pop()

    return start


def _call(prefix, words, status, cwd=None, stdin="", **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, *prefix, *words]
    done = subprocess.run(command, env=environment, cwd=cwd, input=stdin, text=True, capture_output=True, timeout=200)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def python():
    return lambda *words, status=0, **options: _call([], words, status, **options)


@pytest.fixture
def run():
    return lambda *words, status=0, **options: _call(["-m", "stepwell", "run"], words, status, **options)
