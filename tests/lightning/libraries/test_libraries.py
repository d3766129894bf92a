"""Libraries that are built on Lightning, unedited, under `stepwell run` and under `python`.

`make test-libraries` installs them and runs this. A library that isn't installed is skipped.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SCRIPTS = Path(__file__).parent / "scripts"
STEPWELL = ("-m", "stepwell", "run")
#: Nothing may call home or download.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0", "DO_NOT_TRACK": "1"}


class Library(NamedTuple):
    name: str
    #: In the middle of a later epoch of the script's last fit. Each script's epochs have four updates or more.
    terminate_at: int
    #: Updates that are no part of a fit, and so are made by each start.
    repeated: int = 0
    arguments: tuple[str, ...] = ()


LIBRARIES = [
    Library("neuralforecast", 18),
    Library("darts", 18),
    Library("pytorch_forecasting", 10, repeated=4),
    Library("scvi", 19),
    Library("gluonts", 10),
    Library("chemprop", 10),
    Library("lightning_cli", 10, arguments=("fit", "--config", str(SCRIPTS / "lightning_cli.yaml"))),
]


def start(library, folder, launcher=(), **variables):
    command = [sys.executable, *launcher, str(SCRIPTS / f"with_{library.name}.py"), *library.arguments]
    environment = {**os.environ, **OFFLINE, "STEPWELL_STATE_DIR": str(folder / "state"), **variables}
    return subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)


def finish(library, folder, launcher=()):
    """The script's results, the updates of all starts in this folder, and what this one has said."""
    done = start(library, folder, launcher)
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "results.pt"), updates_in(folder), done.stderr


def updates_in(folder):
    return len((folder / "updates.txt").read_text())


def differing(results, expected):
    assert results.keys() == expected.keys()
    return [name for name in expected if not torch.equal(results[name], expected[name])]


@pytest.fixture(scope="module", params=LIBRARIES, ids=lambda each: each.name)
def library(request):
    if not find_spec(request.param.name.removesuffix("_cli")):
        pytest.skip(f"{request.param.name} isn't installed")
    return request.param


@pytest.fixture(scope="module")
def under_python(library, tmp_path_factory):
    return finish(library, tmp_path_factory.mktemp(library.name))


def test_it_trains_predicts_and_loads_its_files_as_under_python(library, under_python, tmp_path):
    expected, all_updates, _ = under_python
    results, updates, said = finish(library, tmp_path, STEPWELL)
    assert differing(results, expected) == []
    assert updates == all_updates
    assert "stepwell" not in said.replace(str(SCRIPTS), "").replace(sys.prefix, "").lower()


def test_after_sigterm_it_ends_on_the_same_bits_and_trains_nothing_twice(library, under_python, tmp_path):
    expected, all_updates, _ = under_python
    stopped = start(library, tmp_path, STEPWELL, TERMINATE_AT_UPDATE=str(library.terminate_at))
    assert updates_in(tmp_path) == library.terminate_at < all_updates, stopped.stderr
    assert not (tmp_path / "results.pt").exists()

    results, updates, said = finish(library, tmp_path, STEPWELL)
    assert differing(results, expected) == []
    assert updates == all_updates + library.repeated
    assert "Going on with an interrupted fit" in said
    assert "exact" not in said
