"""Scripts that start their other ranks themselves."""

import json
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from stepwell.distributed.launching import processes

ROOT = str(Path(__file__).parents[2])

TWO_TRAINERS = """
import json, os, sys
os.chdir("elsewhere")
environment = dict(os.environ)
import torch
import stepwell as sw
from tests.distributed.job import Net, bits

first = sw.rank_zero_only(lambda: True, False)
before, module = first(), Net()
trainer = sw.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True)
trainer.fit(module)
result = sw.Trainer(accelerator="cpu", strategy="ddp", barebones=True).test(module, verbose=False)
changed = [name for name, _ in os.environ.items() ^ environment.items() if not name.startswith("TORCHINDUCTOR")]
seen = [bits(module), result, sys.argv[1:], sys.flags.dont_write_bytecode, torch.get_num_threads(), changed]
unclosed = open(f"seen.{trainer.global_rank}", "w")
json.dump([before, first(), seen], unclosed)
sys.exit(3 * trainer.global_rank)
"""

FIT = """
import stepwell as sw
from tests.models import Regressor
trainer = sw.Trainer(accelerator="cpu", devices=2, strategy={!r}, max_steps=1, barebones=True)
trainer.fit(Regressor())
"""


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env={**environment, "PYTHONPATH": ROOT}, capture_output=True, text=True, timeout=240)


def test_a_module_is_run_again_for_several_runs_and_a_childs_failure_is_the_parents():
    os.mkdir("elsewhere")
    Path("script.py").write_text(TWO_TRAINERS)
    done = python("-B", "-m", "script", "an argument")
    assert done.returncode == 3 and "Rank 1 exited with code 3" in done.stderr, done.stderr
    parent, child = (json.loads(Path(f"elsewhere/seen.{rank}").read_text()) for rank in (0, 1))
    assert (parent[:2], child[:2]) == ([True, True], [False, False])
    assert parent[2] == child[2] and parent[2][2:] == [["an argument"], 1, 1, []]


@pytest.mark.slow
def test_a_child_that_dies_before_joining_is_named():
    Path("script.py").write_text("import os\nif 'RANK' in os.environ: os._exit(4)\nos.chdir('/')" + FIT.format("ddp"))
    done = python("script.py")
    assert done.returncode == 1 and "Rank 1 exited with code 4 before it had joined" in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("call", ["trainer.strategy.barrier()", "trainer.test(Regressor())"])
def test_a_child_does_not_wait_for_a_parent_whose_script_has_ended(call):
    Path("script.py").write_text(FIT.format("ddp") + f"if trainer.global_rank: {call}")
    done = python("script.py")
    assert done.returncode == 1 and "Rank 1 exited with code 1" in done.stderr, done.stderr


@pytest.mark.slow
def test_a_spawning_script_without_a_guard_is_told_so():
    Path("script.py").write_text(FIT.format("ddp_spawn"))
    done = python("script.py")
    assert done.returncode == 1 and "under `if __name__" in done.stderr, done.stderr


@pytest.mark.slow
def test_spawned_workers_find_the_scripts_own_classes():
    Path("script.py").write_text(
        "import stepwell as sw\n"
        "from tests.models import Regressor\n"
        "class Own(Exception): pass\n"
        "class Failing(Regressor):\n"
        "    def on_train_start(self): raise Own('alike')\n"
        "trainer = sw.Trainer(num_processes=2, barebones=True)\n"
        "if __name__ == '__main__':\n"
        "    try: trainer.fit(Failing())\n"
        "    except Own as error: print(error)\n"
    )
    done = python("script.py")
    assert (done.returncode, done.stdout) == (0, "alike\n"), done.stderr


PARENT = """
import runpy, sys, threading, time
start = runpy.run_path(sys.argv[1])["start"]
child = "import time; time.sleep(0.3); print('alive', flush=True); time.sleep(60)"
threading.Thread(target=start, args=([sys.executable, "-c", child], {})).start()
time.sleep(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a child watches its parent only once it has joined")
def test_a_child_outlives_the_thread_that_started_it_but_not_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT, processes.__file__], stdout=subprocess.PIPE) as parent:
        try:
            assert select.select([parent.stdout], [], [], 30)[0] and parent.stdout.readline() == b"alive\n"
        finally:
            parent.kill()
        # The child holds the pipe for as long as it lives.
        assert select.select([parent.stdout], [], [], 30)[0] and parent.stdout.read() == b""
