import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.remote import live_runs
from tests.control.parts import WAIT, bits, resumed, trained, trainer_for
from tests.models import Regressor, quiet_trainer
from tests.torch_versions import SIMULATES


def test_two_runs_dont_hear_each_other():
    modules = [Regressor() for _ in range(3)]
    modules[2].load_state_dict(modules[1].state_dict())
    first, second = (trainer_for(default_root_dir=str(n)).start(modules[n], paused=True) for n in range(2))
    streams = [run.events("train_batch.completed") for run in (first, second)]
    first.break_at("backward.ready", when=lambda event: event.batch_idx == 2)
    first.resume()
    second.step(5, WAIT)
    assert first.wait_for_pause(WAIT)
    first.stop()
    first.wait(WAIT)
    assert (first.status, second.status) == ("stopped", "paused")
    second.resume()
    assert [[each["global_step"] for each in stream] for stream in streams] == [[1, 2, 3], list(range(1, 9))]
    sw.Runtime(max_epochs=2).fit(modules[2])
    assert bits(modules[1]) == bits(modules[2])


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_200_runs_leave_nothing_behind():
    def one_run(number):
        trainer = reused if number % 2 else quiet_trainer(**flags)
        run = trainer.start(module := Regressor(), paused=True, fn="fit" if number % 4 < 3 else "predict")
        events = run.events()
        run.break_at("teardown.failed")
        if run.pause(WAIT):
            sockets.append(len(live_runs()))
            run.call(lambda trainer: trainer.snapshot()).result(WAIT)
        run.stop() if number % 3 == 0 else run.resume()
        run.wait(WAIT)
        return [weakref.ref(each) for each in (run, events, module, trainer)]

    def census():
        gc.collect()
        return {
            "threads": set(threading.enumerate()),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "sockets": os.listdir(os.environ["STEPWELL_RUNTIME_DIR"]),
            "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
            "loggers": [list(logging.getLogger(name).handlers) for name in (None, "stepwell")],
            "subscribers": {name: len(reused.bus.subscribers(name)) for name in reused.bus.namespace},
        }

    flags = {"max_epochs": 1, "limit_val_batches": 0, "enable_checkpointing": False, "inspector": True}
    reused, sockets = quiet_trainer(**flags), []
    for number in range(12):
        one_run(number)
    before, objects = census(), len(gc.get_objects())
    alive = [each for number in range(200) for each in one_run(number)]
    assert census() == before
    assert {each() for each in alive} == {None, reused, reused.module}
    del alive
    assert len(gc.get_objects()) - objects < 200
    assert len(sockets) > 150 and set(sockets) == {1}


def test_signals_reach_a_paused_fit_and_the_hosts_exit_saves():
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tests.control.host"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100, check=False)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    reads = [0, 1, "float"] if SIMULATES else None
    assert seen == {"SIGINT": "KeyboardInterrupt()", "SIGTERM": "SystemExit(143)", "reads": reads}
    for folder in ("SIGINT", "SIGTERM", "paused"):
        assert resumed(default_root_dir=folder) == (trained(), 5)
    assert torch.load("live/.pl_auto_save.ckpt")["global_step"] >= 5
