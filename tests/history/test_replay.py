import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepwell.history import find_runs

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    shutil.copy(Path(__file__).with_name("replayed.py"), tmp_path / "project" / "train.py")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("STEPWELL_STATE_DIR", str(tmp_path / "state"))


def python(*words, typed="", **variables):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 200}
    return subprocess.run([sys.executable, *words], input=typed, env={**os.environ, **variables}, **options)


def replay(*options, status=0, run=".", **more):
    """Its output. No file may change."""

    def files():
        return {each: each.is_file() and each.read_bytes() for each in Path.cwd().parent.rglob("*")}

    before, done = files(), python("-m", "stepwell", "replay", run, *options, **more)
    assert done.returncode == status, done.stdout
    assert files() == before
    return done.stdout


def test_the_failed_step_comes_again_under_the_debugger():
    python("train.py", "--fault", "raise")
    shown = replay("--pdb", "--from-start", typed="p 'step', self.global_step, batch[0].shape\nc\np fault\nq\n")
    assert "train.py --fault raise" in shown
    assert "training_step()" in shown
    assert "('step', 9, torch.Size([2, 4]))" in shown
    assert "matches the record in the samples, generators and loss of 9 batch" in shown
    assert "Step 9 raised ValueError, as the run did." in shown
    assert "(Pdb) 'raise'" in shown


@slow
def test_it_starts_from_the_nearest_state_also_after_a_move(tmp_path, monkeypatch):
    python("train.py", "--fault", "raise")
    (tmp_path / "project").rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved")
    assert "state at step 9" in replay()
    shown = replay("--step", "7")
    assert "state at step 6" in shown
    assert "loss of 2 batch" in shown
    assert "Changed" not in shown
    Path("train.py").write_text(Path("train.py").read_text() + "# edited")
    shown = replay("--step", "2")
    assert "loss of 3 batch" in shown
    assert "Changed since the run: script checksum." in shown
    assert "Give --step from 0 to 9" in replay("--step", "10", status=1)


@slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("forward", "In step 9, the first NaN was made by sqrt in the module body.2 (Root) at train.py:"),
        ("backward", "inf was made by SqrtBackward0, in the backward pass of an operation in the module body.2"),
        ("batch", "held NaN already"),
    ],
)
def test_it_names_what_made_the_nan(fault, said):
    python("train.py", "--fault", fault)
    shown = replay()
    assert said in shown
    assert "matches the record" in shown
    assert "masked_fill" not in shown


@slow
def test_it_says_where_it_parts_from_the_record():
    python("-m", "train", "--fault", "outside", "--accumulate", "2")
    assert "Give --step" in replay(status=1)
    assert "parts from the record at step 9: torch's generator" in replay("--step", "11", status=1, DRAWS="5")


@slow
def test_it_repeats_what_was_done_from_outside():
    done = python("train.py", "--steer", "yes", STEER="1")
    assert done.returncode == 0, done.stdout
    assert "loss of 8 batch" in replay("--step", "7")


@slow
def test_it_finds_the_second_fit_of_a_script():
    python("train.py", "--first-fit", "yes")
    run = max(find_runs("."), key=lambda each: each.global_step)
    assert "loss of 4 batch" in replay("--step", "3", run=run.id)


@slow
@pytest.mark.parametrize("options", [(), ("--lightning", "yes")])
def test_it_replays_what_the_launcher_ran(options):
    python("-m", "stepwell", "run", "train.py", "--fault", "raise", *options)
    shown = replay("--pdb", typed="p 'step', self.global_step\nc\nq\n")
    assert f"state at step 9, in {os.environ['STEPWELL_STATE_DIR']}" in shown
    assert "('step', 9)" in shown
    assert "as the run did" in shown
    assert "loss of 9 batch" in replay("--from-start")


@slow
def test_it_replays_a_finished_fit_of_the_command_line():
    Path("models.py").write_text("import stepwell, train\nclass Model(train.make(stepwell.Module)): pass\n")
    done = python("-m", "stepwell", "fit", "--model", "models.Model", "--trainer.max_steps", "14")
    assert done.returncode == 0, done.stdout
    assert "loss of 9 batch" in replay("--step", "8")


@slow
def test_a_masked_argument_has_to_be_given_again():
    python("train.py", "--token", "hunter2-hunter2")
    assert "-- --token '***'" in replay("--step", "1", status=1)
    assert "loss of 2 batch" in replay("--step", "1", "--", "--token", "hunter2-hunter2")


@slow
def test_another_users_command_needs_consent():
    python("train.py", "--fault", "raise", LOGNAME="somebody-else")
    shown = replay(status=1, typed="y\n")
    assert "add --yes" in shown
    assert "Starting" not in shown
    assert "as the run did" in replay("--yes")


@slow
def test_it_follows_an_overflow_in_a_wrapped_model_whose_script_uses_its_logger_early():
    Path("wrapped.py").write_text("""
import torch, stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.loggers import CSVLogger
logger = CSVLogger("logs")
logger.save()
def own_step(model, batch):
    return model(batch).square().mean()
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
saver = ModelCheckpoint("kept", every_n_train_steps=1, save_top_k=-1, save_last=True)
trainer = sw.Trainer(max_epochs=3, logger=logger, terminate_on_nan=True, callbacks=[saver])
data = torch.utils.data.DataLoader(torch.randn(16, 3), 2, num_workers=1)
trainer.fit(sw.wrap(model, own_step, torch.optim.SGD(model.parameters(), lr=1e6)), data)
""")
    python("wrapped.py")
    shown = replay("--pdb", typed="c\nq\n")
    assert "Starting from the state" in shown
    assert "wrapped.py(8)own_step()" in shown
    assert "the first inf was made by pow at wrapped.py:8 in own_step" in shown
