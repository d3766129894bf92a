"""What the released code saved, at any signal, today's code resumes to the bits that the release would have had."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.marks import quick_one_in
from tests.recovery.pickled import train
from tests.recovery.release import COMMIT, SETUPS, run
from tests.recovery.runs import differences

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Runs Python with the released source."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs the project's git history")
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT, "runtime", "plugins"])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, [source / "runtime", source / "plugins", ROOT])),
    }

    def python(*arguments):
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return source

    return python


def resume_all(released, name, first, stride):
    source = released("-m", "tests.recovery.release", name, str(first), str(stride))
    package, expected = torch.load("unbroken.pt", weights_only=False)
    assert Path(package).is_relative_to(source)
    sound = [each for each in Path().glob("cut-*") if (each / ".pl_auto_save.ckpt").exists()]
    assert len(sound) > 130 // stride
    for folder in sound:
        assert differences(expected, run(SETUPS[name], folder, ckpt_path="auto")) == [], folder


@pytest.mark.parametrize("first", quick_one_in(4, range(4)))
def test_a_run_with_the_default_plugins_from_every_signal(released, first):
    resume_all(released, "default plugins", first, stride=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SETUPS][1:])
def test_other_kinds_of_runs_from_every_signal(released, name):
    resume_all(released, name, first=0, stride=1)


def test_modules_that_were_pickled_whole_load_and_train(released):
    source = released("-c", "from tests.recovery.pickled import main; main()")
    package, expected = torch.load("expected.pt")
    assert Path(package).is_relative_to(source) and len(expected) == 3
    for name, weights in expected.items():
        module = torch.load(f"{name}.pt", weights_only=False)
        assert module.hparams.lr == 0.1
        assert differences(weights, module.state_dict()) != [], name
        assert differences(weights, train(module).state_dict()) == [], name
