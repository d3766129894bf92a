"""A checkpoint file is whole or absent, is checked when it's read, and runs no code."""

import argparse
import collections
import datetime
import errno
import fractions
import io
import os
import resource
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints import CheckpointError, storable
from tests.models import Regressor, quiet_trainer


class Carrying(Regressor):
    extra = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.extra


@pytest.fixture
def trainer():
    trainer = quiet_trainer(enable_checkpointing=False, max_epochs=1)
    trainer.fit(Carrying())
    return trainer


@contextmanager
def room_for(size):
    """Makes the system refuse to grow any file past `size`, as a full disk would."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_checkpoint_is_one_ordinary_torch_file(trainer):
    trainer.save_checkpoint(Path("deep/down/one.ckpt"))
    checkpoint = torch.load("deep/down/one.ckpt", weights_only=True)
    assert os.listdir("deep/down") == ["one.ckpt"]
    assert {"epoch", "global_step", "state_dict", "loops", "optimizer_states", "lr_schedulers", "callbacks"} < {
        *checkpoint
    }
    assert set(checkpoint["loops"]) == {"fit_loop", "validate_loop", "test_loop", "predict_loop"}
    assert (checkpoint["stepwell"]["format"], checkpoint["global_step"]) == (1, 4)


def test_weights_only_leaves_out_the_training_state_and_cannot_be_resumed(trainer):
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert not {"loops", "optimizer_states", "lr_schedulers", "callbacks", "position"} & {*torch.load("weights.ckpt")}
    with pytest.raises(KeyError, match="only the weights"):
        quiet_trainer().fit(Carrying(), ckpt_path="weights.ckpt")


def test_no_flipped_byte_gives_wrong_data(trainer):
    trainer.save_checkpoint("small.ckpt", weights_only=True)
    whole, expected = Path("small.ckpt").read_bytes(), sw.load_checkpoint("small.ckpt")
    weights, refused = expected.pop("state_dict"), 0
    for place in range(len(whole)):
        try:
            found = sw.load_checkpoint(io.BytesIO(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :]))
        except CheckpointError:
            refused += 1
        else:  # It was padding, or a date.
            torch.testing.assert_close(found.pop("state_dict"), weights, rtol=0, atol=0)
            assert found == expected
    assert refused > len(whole) / 3


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_text("epoch,loss\n"), "not a checkpoint"),
        (lambda path: path.mkdir(), "is a folder"),
        (lambda path: torch.save(Regressor().state_dict(), path), "no 'state_dict'"),
        (lambda path: torch.save({"state_dict": {}, "stepwell": {"format": 2}}, path), "format 2, which is newer"),
        (lambda path: torch.save({"state_dict": {}, "x": fractions.Fraction(1)}, path), "weights_only=False"),
    ],
)
def test_what_is_no_checkpoint_is_refused_with_the_reason(write, reason):
    write(Path("odd.ckpt"))
    with pytest.raises(sw.MisconfigurationException, match=reason):
        quiet_trainer().fit(Regressor(), ckpt_path="odd.ckpt")


def test_another_models_checkpoint_is_refused_and_changes_no_weight(trainer):
    trainer.save_checkpoint("other.ckpt")
    module = Regressor()
    module.layer = torch.nn.Linear(3, 2)
    bias = module.layer.bias.clone()
    with pytest.raises(CheckpointError, match=r"another model.*layer.weight has the shape \(2, 4\), not \(2, 3\)"):
        quiet_trainer().fit(module, ckpt_path="other.ckpt")
    assert torch.equal(module.layer.bias, bias)


@pytest.mark.parametrize(
    "value",
    [
        Path("a/b"),
        argparse.Namespace(rate=np.float32(0.5), where=Path()),
        np.arange(6, dtype=np.uint16).reshape(2, 3).T,
        np.array(["a", "bc"]),
        np.zeros((0, 2)),
        np.bool_(True),
        b"",
        b"\x00\xff",
        frozenset({1}),
        {Path("key"): 1, (1, "a"): {2}},
        {"__stepwell__": "pickle", "value": 1},
        collections.deque([1, 2], 3),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        datetime.timedelta(seconds=1.5),
        OmegaConf.create({"a": {"b": [1, 2]}}),
        range(3),
        1 << 3000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_that_torch_rejects_come_back_as_they_were(trainer, value):
    trainer.module.extra = value
    trainer.save_checkpoint("with.ckpt")
    torch.load("with.ckpt", weights_only=True)
    found = sw.load_checkpoint("with.ckpt")["extra"]
    assert storable(value) and type(found) is type(value) and repr(found) == repr(value)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_code_in_a_file_runs_only_with_weights_only_false(trainer):
    trainer.module.extra = Trap()
    with pytest.warns(UserWarning, match=r"checkpoint\['extra'\] \(Trap\)"):
        trainer.save_checkpoint("trap.ckpt")
    with pytest.warns(UserWarning, match="weights_only=False"):
        assert "extra" not in sw.load_checkpoint("trap.ckpt")
    assert not Path("sprung").exists()
    sw.load_checkpoint("trap.ckpt", weights_only=False)
    assert Path("sprung").exists()


def test_a_full_disk_is_a_clear_error_that_keeps_the_earlier_file(trainer):
    trainer.save_checkpoint("one.ckpt")
    before = Path("one.ckpt").read_bytes()
    trainer.module.extra = torch.zeros(100_000)
    with room_for(100_000), pytest.raises(OSError, match=r"one\.ckpt could not be written: File too large") as caught:
        trainer.save_checkpoint("one.ckpt")
    assert (caught.value.errno, os.listdir(), Path("one.ckpt").read_bytes()) == (errno.EFBIG, ["one.ckpt"], before)


def test_a_folder_that_cannot_be_written_to_is_a_clear_error(trainer):
    with pytest.raises(OSError, match=r"/proc/one\.ckpt could not be written"):
        trainer.save_checkpoint("/proc/one.ckpt")  # Even root can't write there.


def test_a_failed_background_write_fails_the_run_and_prunes_nothing():
    trainer = quiet_trainer(callbacks=ModelCheckpoint("kept"), max_epochs=50, auto_save=False)
    trainer.on("train_epoch.ready", lambda event: setattr(event.module, "extra", torch.zeros(100_000)), every=2)
    with room_for(100_000), pytest.raises(OSError, match="could not be written"):
        trainer.fit(Carrying())
    assert (os.listdir("kept"), trainer.current_epoch <= 2) == (["epoch=0-step=3.ckpt"], True)


def test_training_goes_on_during_a_write_which_holds_the_state_at_its_start(monkeypatch):
    trained_on, flush, weights = threading.Event(), os.fsync, []

    def slow_disk(descriptor):
        assert trained_on.wait(60)
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", slow_disk)
    trainer = quiet_trainer(callbacks=ModelCheckpoint("kept", "{epoch}", save_top_k=-1))
    trainer.on("train_epoch.processed", lambda event: weights.append(event.module.layer.weight.clone()))
    trainer.on("train_batch.completed", lambda _: trained_on.set(), every=7)
    trainer.fit(Regressor())
    for epoch in range(2):
        assert torch.equal(torch.load(f"kept/epoch={epoch}.ckpt")["state_dict"]["layer.weight"], weights[epoch])


KILLED_WRITER = """
from stepwell import storage
storage.write("kept/one.ckpt", lambda file: (file.write(b"half"), file.flush(), print(flush=True), input()))
"""


def test_a_killed_writers_file_is_cleared_and_a_living_ones_is_not(trainer):
    command = [sys.executable, "-c", KILLED_WRITER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        trainer.save_checkpoint("kept/two.ckpt")
        assert len(os.listdir("kept")) == 2
        writer.kill()
    quiet_trainer(callbacks=ModelCheckpoint("kept", "three")).fit(Regressor())
    assert sorted(os.listdir("kept")) == ["three.ckpt", "two.ckpt"]
