import json
import os
import subprocess
import sys

SCRIPT = """
import gc, importlib.util, json, logging, multiprocessing, os, random, signal, sys, threading, warnings
import numpy, torch

# What torch does by itself, on the first use of an optimizer, is not ours.
torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
# Nor are the warning filters that boto3 adds. TensorBoard imports it wherever it is installed.
if importlib.util.find_spec("boto3"):
    import boto3

def state():
    root = logging.getLogger()
    return {name: repr(value) for name, value in {
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "path": sys.path,
        "root logger": (root.level, root.handlers, logging.getLoggerClass(), root.manager.disable),
        "our logger": [getattr(logging.getLogger("stepwell"), name) for name in ("level", "handlers", "propagate")],
        "warnings": (warnings.filters, warnings.showwarning),
        "streams": [id(each) for each in (sys.stdout, sys.stderr, sys.excepthook, threading.excepthook)],
        "signals": [signal.getsignal(each) for each in sorted(signal.valid_signals())],
        "threads": threading.enumerate(),
        "children": multiprocessing.active_children(),
        "generators": (random.getstate(), numpy.random.get_state()[1:], torch.get_rng_state().tolist()),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "torch": (
            torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(), torch.is_grad_enabled(),
            torch.is_anomaly_enabled(), torch.is_autocast_enabled("cpu"), torch.backends.cudnn.benchmark,
            torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(),
        ),
    }.items()}

before, changed = state(), {}

def compare(moment):
    changed[moment] = [name for name, value in state().items() if value != before[name]]

import stepwell as sw

class Point(sw.Module):
    def __init__(self):
        super().__init__()
        self.place = torch.nn.Parameter(torch.zeros(2))

    def training_step(self, batch, batch_idx):
        loss = (self.place - batch).square().sum()
        self.log("loss", loss, prog_bar=True)
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer, data = sw.Trainer(max_epochs=2, log_every_n_steps=1, accelerator="cpu"), [torch.ones(2)] * 3
unused = {"rich", "fsspec", "yaml", "tensorboard", "torchmetrics", "omegaconf", "aiohttp"}
unused |= {f"stepwell.{name}" for name in ("distributed", "profilers", "tuning", "journal", "ui", "cli", "testing")}
heavy = sorted(unused & set(sys.modules))
compare("building")
trainer.fit(Point(), data, data)
trainer.validate(dataloaders=data, ckpt_path="best")
compare("running")
trainer = sw.Trainer(max_epochs=1, precision=64, detect_anomaly=True, profiler="simple", accelerator="cpu")
trainer.on("forward.processed", lambda event: 1 / 0, every=2)
try:
    trainer.fit(Point(), data)
except ZeroDivisionError:
    compare("failing")
print(json.dumps({"changed": changed, "heavy": heavy}))
"""


def test_importing_and_running_changes_nothing_process_wide():
    environment = {**os.environ, "PYTHONWARNINGS": ""}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report == {"changed": {"building": [], "running": [], "failing": []}, "heavy": []}
