"""Installs Stepwell as a user would, in new environments that hold its required dependencies and nothing else."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

SCRIPT = """
import importlib.util, pathlib, sys
import torch
import stepwell as sw, stepwell_runtime

for package in (sw, stepwell_runtime):
    folder = pathlib.Path(package.__file__).parent
    assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists(), folder
for name in ("runtime", "plugins", "tests", "numpy", "tensorboard"):
    assert importlib.util.find_spec(name) is None, name

class Line(sw.Module):
    def __init__(self, lr=0.25):
        super().__init__()
        self.save_hyperparameters()
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = (self.slope * batch - 3 * batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

sw.seed_everything(0)
trainer = sw.Trainer(max_epochs=2, accelerator="cpu", log_every_n_steps=5)
trainer.fit(Line(), [torch.ones(2)] * 10)
print(f"slope {Line.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).slope.item():.3f}")
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path, pytestconfig):
    """A copy of what a build reads, so that it leaves nothing in the checkout."""
    root, copy = pytestconfig.rootpath, tmp_path / "source"
    for folder in ("runtime", "plugins"):
        shutil.copytree(root / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(root / name, copy)
    return copy


def dependencies(name, extras=(), found=None):
    """The installed distributions that `name` requires, directly or not."""
    found = {} if found is None else found
    for requirement in map(Requirement, distribution(name).requires or ()):
        marker = requirement.marker
        applies = marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (requirement.name not in found or requirement.extras):
            found[requirement.name] = distribution(requirement.name)
            dependencies(requirement.name, requirement.extras, found)
    return found


def install_and_train(what, folder):
    venv.create(folder / "environment", symlinks=True)
    python = folder / "environment" / "bin" / "python"
    # Linked, since installing torch again would take minutes. setuptools is what builds from a git URL.
    links = folder / "dependencies"
    links.mkdir()
    for each in (*dependencies("stepwell").values(), distribution("setuptools")):
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (links / top).exists():
                (links / top).symlink_to(each.locate_file(top))
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder).strip())
    (site / "dependencies.pth").write_text(f"{links}\n")
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-index", "--no-build-isolation", "--no-compile", what, cwd=folder)

    project = folder / "project"
    project.mkdir()
    assert run(python, "-c", SCRIPT, cwd=project).splitlines()[-1] == "slope 3.000"
    assert (project / "lightning_logs" / "version_0" / "metrics.csv").exists()


def test_the_wheel_that_is_built_from_the_sdist_trains(source, tmp_path):
    # Given neither --sdist nor --wheel, `build` makes the sdist, and then the wheel from that.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=source)
    shutil.rmtree(source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    install_and_train(wheel, tmp_path)


@pytest.mark.slow
def test_an_install_from_a_git_url_trains(source, tmp_path):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        run("git", *command, cwd=source)
    install_and_train(f"git+{source.as_uri()}", tmp_path)
