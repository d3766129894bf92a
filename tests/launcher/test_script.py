"""A script can't tell `stepwell run` from `python`."""

import os
import shutil
from pathlib import Path

import pytest

SEEN = """
import sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
print(sorted(globals()), sys.modules["__main__"].__dict__ is globals(), repr(sys.stdin.read()), sys.stdout.errors)
def annotated(x: int): pass
print(annotated.__annotations__, [name for name in ("torch", "lightning", "numpy") if name in sys.modules])
"""
ARGUMENTS = ["--", "--fresh", "-m", "", "-h", "two words"]


def same(first, second):
    assert (first.returncode, first.stdout, first.stderr) == (second.returncode, second.stdout, second.stderr)


@pytest.mark.parametrize("target", [["job/__main__.py"], ["-m", "job"], ["job"], ["link.py"]], ids=" ".join)
def test_a_script_sees_what_it_sees_under_python(python, run, state, target):
    Path("job").mkdir()
    Path("job/__main__.py").write_text(SEEN)
    os.symlink("job/__main__.py", "link.py")
    same(run(*target, *ARGUMENTS, stdin="typed"), python(*target, *ARGUMENTS, stdin="typed"))
    assert not list(state.iterdir())


@pytest.mark.parametrize(
    "code",
    [
        "def f():\n    raise KeyError(1)\ntry:\n    f()\nfinally:\n    1 / 0",
        "raise SystemExit('no')",
        "raise KeyboardInterrupt",
        pytest.param("def broken(:", marks=pytest.mark.slow),
        pytest.param("import os; os.kill(os.getpid(), 15)", marks=pytest.mark.slow),
        pytest.param("import sys; sys.excepthook = lambda *a: print(a[2].tb_lineno); 1 / 0", marks=pytest.mark.slow),
    ],
)
def test_a_script_ends_as_under_python(python, run, code):
    Path("train.py").write_text(code)
    same(run("train.py", status=None), python("train.py", status=None))


@pytest.mark.slow
def test_the_scripts_classes_travel_to_spawned_workers_and_back(run):
    Path("train.py").write_text(
        "import multiprocessing\n"
        "class Answer: pass\n"
        "def work(given): return Answer()\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        assert type(pool.apply(work, [Answer()])) is Answer\n"
    )
    assert run("train.py").stderr == ""


def test_bad_input_is_refused_before_the_script_begins(run):
    Path("train.py").write_text("print('begun')")
    assert "There is no file 'missing.py'" in run("missing.py", status=2).stderr
    assert "STEPWELL_SAVE_EVERY=soon" in run("train.py", status=2, STEPWELL_SAVE_EVERY="soon").stderr
    assert "can't be kept in" in run("train.py", status=2, STEPWELL_STATE_DIR="train.py/state").stderr


def test_a_folder_that_others_can_write_to_is_refused(run, state):
    Path("train.py").write_text("import os; os._exit(1)")
    run("train.py", status=1)
    (folder,) = state.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o770)
    assert "has mode 770" in run("train.py", status=2).stderr
    shutil.move(folder, "elsewhere")
    folder.symlink_to(Path("elsewhere").absolute())
    assert "symbolic link" in run("train.py", status=2).stderr


def test_the_state_goes_where_xdg_says(run, tmp_path):
    Path("train.py").write_text("import os; os._exit(1)")
    run("train.py", status=1, STEPWELL_STATE_DIR="", XDG_STATE_HOME=tmp_path / "xdg")
    assert len(list(Path("xdg/stepwell").glob("train.py-*"))) == 1
