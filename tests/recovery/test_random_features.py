"""Features drawn at random, interrupted at random: the weights, the logs and the kept files are an unbroken run's."""

import contextlib
import random
import shutil
import signal
from pathlib import Path

import pytest

import stepwell as sw
from stepwell.callbacks import LearningRateMonitor, ModelCheckpoint, WeightAveraging
from stepwell.loggers import CSVLogger
from tests.models import Boom
from tests.recovery.runs import DATA, Collecting, Manual, Net, Setup, differences

FLAGS = {
    "accumulate_grad_batches": [2, 3, {1: 2}],
    "gradient_clip_val": [0.1],
    "precision": [16, "bf16", 64],
    "val_check_interval": [2, 3],
    "limit_train_batches": [3, 4],
    "limit_val_batches": [1],
    "reload_dataloaders_every_n_epochs": [1, 2],
    "max_steps": [4, 7],
    "max_epochs": [3],
}
SAVERS = [
    {},
    {"monitor": "val0", "save_top_k": 2},
    {"monitor": "val0", "filename": "best", "save_last": True},
    {"every_n_train_steps": 2, "save_top_k": -1},
    {"every_n_train_steps": 2, "monitor": "step", "mode": "max", "save_top_k": 2},
]
WAYS = ["raise", "raise", "suspend", "sigterm", "kill"]
ORDERS = [sw.Order.PLACE + 1, sw.Order.USER + 1, sw.Order.DECIDE + 1, sw.Order.PERSIST + 1, sw.Order.REPORT + 1]


def draw_setup(draw):
    """A function that gives the same kind of run in any folder."""
    module = draw.choice([Net, Net, Collecting, Manual])
    flags = {name: draw.choice(values) for name, values in FLAGS.items() if draw.random() < 0.35}
    if module is Manual:
        flags.update(accumulate_grad_batches=None, gradient_clip_val=None)
    flags.update(enable_checkpointing=True, log_every_n_steps=draw.randint(1, 3), inspector=False, watchdog=False)
    others = [kind for kind in (WeightAveraging, LearningRateMonitor) if draw.random() < 0.3]
    saver, data, optimizers = (
        draw.choice(SAVERS),
        draw.choice(sorted(DATA)),
        1 if module is Manual else draw.randint(1, 2),
    )

    def callbacks():
        return [ModelCheckpoint(**saver), *(kind() for kind in others)]

    return lambda folder: Setup(module, optimizers, data, {**flags, "logger": CSVLogger(folder)}, callbacks)


def attempt(setup, folder, place=-1, way=None, order=sw.Order.USER):
    """The outcome, or `None` if the run was interrupted; and how many signals it sent."""
    trainer, fit = setup(folder).build(folder)
    heard = []

    def interrupt(event):
        if event.machine in ("checkpoint", "teardown", "run") or event.state in ("failed", "suspended"):
            return
        heard.append(event.name)
        if len(heard) != place + 1:
            return
        if way == "suspend":
            trainer.suspend()
        elif way == "sigterm":
            signal.raise_signal(signal.SIGTERM)
        else:
            if way == "kill":  # What is on the disk now is all that a SIGKILL would leave.
                trainer.checkpoint_connector.wait()
                shutil.copytree(folder, "disk")
            raise Boom

    trainer.on("restore.completed", lambda _: trainer.on("*", interrupt, durable=True, order=order))
    found = None
    with contextlib.suppress(Boom, SystemExit):
        found = fit(ckpt_path="auto")
    if Path("disk").exists():
        shutil.rmtree(folder)
        Path("disk").rename(folder)
    if found is None or not trainer.state.finished:
        return None, len(heard)
    saver = trainer.checkpoint_callback
    found["kept"] = {path.name: sw.load_checkpoint(path)["global_step"] for path in Path(saver.dirpath).glob("*.ckpt")}
    found["best"] = [Path(saver.best_model_path).name, saver.best_model_score]
    found["log"] = Path(trainer.log_dir, "metrics.csv").read_text().splitlines()
    return found, len(heard)


@pytest.mark.filterwarnings("ignore:Detected call of")  # `Manual` steps its scheduler after an overflow too.
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 400))])
def test_any_features_end_as_an_unbroken_run(seed):
    draw = random.Random(seed)
    setup = draw_setup(draw)
    Path("cut").mkdir()
    expected, signals = attempt(setup, "whole")
    found, cuts = None, draw.randint(1, 3)
    for _ in range(cuts):
        found = (
            found or attempt(setup, "cut", draw.randrange(signals // cuts), draw.choice(WAYS), draw.choice(ORDERS))[0]
        )
    assert differences(expected, found or attempt(setup, "cut")[0]) == []
