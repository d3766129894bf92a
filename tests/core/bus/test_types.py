"""Type checkers know each signal's event, and the options of `on`."""

import ast
import inspect
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stepwell as sw
from stepwell.events import BatchEvent

ROOT = Path(__file__).parents[3]
SOURCES = [str(ROOT / "runtime"), str(ROOT / "plugins")]
PLANTED = Path(__file__).with_name("planted_mistakes.py")
WRONG = {number for number, line in enumerate(PLANTED.read_text().splitlines(), 1) if line.endswith("# wrong")}


def check(folder, *command, **environment):
    shutil.copy(PLANTED, folder)
    command = [sys.executable, "-m", *command, PLANTED.name]
    done = subprocess.run(command, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True)
    found = re.findall(rf"{PLANTED.name}:(\d+):(?:\d+ -)? error", done.stdout)
    assert set(map(int, found)) == WRONG, done.stdout + done.stderr


def test_pyright_finds_the_planted_mistakes_and_no_others(tmp_path):
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": SOURCES}))
    # Without the variable, its launcher asks PyPI for a newer version.
    check(tmp_path, "pyright", "--pythonpath", sys.executable, PYRIGHT_PYTHON_IGNORE_WARNINGS="1")


@pytest.mark.slow
def test_mypy_finds_the_planted_mistakes_and_no_others(tmp_path):
    # Reading torch and Lightning would take a minute.
    flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    check(tmp_path, "mypy", *flags, MYPYPATH=os.pathsep.join(SOURCES), PYTHONPATH="")


def test_the_overloads_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "overloads.py"))["files"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python docs/generate.py`."


def test_the_typed_options_are_those_that_the_bus_takes():
    parameters = inspect.signature(sw.Runtime().bus.on).parameters
    typed = ast.parse((ROOT / "runtime/stepwell_runtime/bus/typed.py").read_text())
    options = next(each for each in typed.body if getattr(each, "name", "") == "Options")
    assert {each.target.id for each in options.body[1:]} == set(parameters) - {"pattern", "handler"}


def test_an_annotation_that_names_the_trainer_can_be_evaluated():
    assert BatchEvent[sw.Trainer].__origin__ is BatchEvent
