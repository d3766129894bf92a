"""`make bench` runs, and its contenders do the same work: it exits with an error if their weights differ."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

BENCH = Path(__file__).parent.parent / "benchmarks" / "bench.py"


@pytest.mark.slow
def test_every_target_gets_a_verdict(tmp_path):
    alone = [] if all(map(find_spec, ("lightning", "ignite", "accelerate"))) else ["--alone"]
    command = [sys.executable, BENCH, "--smoke", "--rounds", "1", *alone]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    judged = [line for line in done.stdout.splitlines() if line.endswith((": met", ": MISSED"))]
    assert len(judged) == (26 if sys.platform == "linux" else 21) + (not alone)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_bytecodes_of_a_step_are_counted_by_part():
    done = subprocess.run([sys.executable, BENCH.with_name("instructions.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    by_hand, bare, default = done.stdout.strip().split("\n\n")[:3]
    assert "loops" not in by_hand and "loops" in bare and "the record" not in bare and "the record" in default


@pytest.mark.slow
def test_the_row_for_a_gpu_does_the_same_work_as_its_hand_written_loop_on_any_device(tmp_path):
    command = [sys.executable, BENCH, "gpu", "--device", "cpu", "--smoke", "--rounds", "1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert sum(line.endswith((": met", ": MISSED")) for line in done.stdout.splitlines()) == 4
