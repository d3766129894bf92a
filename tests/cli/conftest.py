import shutil
import sys
from pathlib import Path

import pytest

from stepwell.cli.main import main

CONFIG = """\
model:
  class_path: project.Net
  init_args: {lr: 1e-2}
data: project.Data
trainer:
  max_epochs: 3
  enable_progress_bar: false
  enable_model_summary: false
  logger: {class_path: CSVLogger, init_args: {save_dir: ., name: logs}}
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: age, filename: best, save_last: true}
"""


@pytest.fixture
def stepwell(capsys):
    """Runs a command, checks its exit code, and returns what it printed."""

    def call(*words, status=0):
        capsys.readouterr()
        found = main([str(each) for word in words for each in (word.split(" ") if isinstance(word, str) else [word])])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return call


@pytest.fixture
def project():
    shutil.copy(Path(__file__).with_name("project.py"), "project.py")
    Path("run.yaml").write_text(CONFIG)
    yield
    sys.modules.pop("project", None)
