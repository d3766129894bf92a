"""The auto-save, and how `ckpt_path="auto"` and `"last"` choose."""

import logging
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.loggers import CSVLogger
from tests.models import Boom, Regressor, boom, fail_at, quiet_trainer


class Sized(Regressor):
    def __init__(self, rate=0.1, extra=1):
        super().__init__()
        self.save_hyperparameters("rate")
        self.extra = torch.nn.Parameter(torch.zeros(extra))


def crash(step, module=None, ckpt_path=None, **flags):
    with pytest.raises(Boom) as caught:
        fail_at(quiet_trainer(**flags), step).fit(module or Sized(), ckpt_path=ckpt_path)
    return caught.value


def auto_saves():
    return {path.name: sw.load_checkpoint(path)["global_step"] for path in Path().glob(".pl_auto_save*")}


def first_step(module=None, ckpt_path="auto", **flags):
    trainer, steps = quiet_trainer(max_epochs=9, auto_save=False, **flags), []
    trainer.on("train_batch.ready", lambda _: (steps.append(trainer.global_step), trainer.suspend()))
    trainer.fit(module or Sized(), ckpt_path=ckpt_path)
    return steps[0]


def damage(path):
    data = bytearray(Path(path).read_bytes())
    data[data.index(sw.load_checkpoint(path)["state_dict"]["layer.weight"].numpy().tobytes())] ^= 1
    Path(path).write_bytes(data)


def test_auto_says_whether_it_starts_afresh_or_continues(caplog):
    with caplog.at_level(logging.INFO, "stepwell"):
        crash(3, ckpt_path="auto")
        assert "Starting afresh" in caplog.text
        assert first_step() == 3
    assert f"Continuing from {Path('.pl_auto_save.ckpt').resolve()}: epoch 0, step 3" in caplog.text


def test_the_auto_save_that_a_run_continued_from_is_replaced():
    crash(1)
    crash(2, ckpt_path="auto")
    crash(3, ckpt_path=".pl_auto_save.ckpt")
    assert auto_saves() == {".pl_auto_save.ckpt": 3}


def test_another_runs_auto_save_is_kept_under_a_number_and_found_again():
    for step in (3, 1, 2):
        crash(step)
    assert auto_saves() == {".pl_auto_save.1.ckpt": 3, ".pl_auto_save.2.ckpt": 1, ".pl_auto_save.ckpt": 2}
    assert first_step() == 3


@pytest.mark.parametrize("other", [lambda: Sized(rate=0.2), lambda: Sized(extra=2), Regressor])
def test_auto_leaves_other_experiments_alone(other):
    crash(3)
    assert first_step(other()) == 0
    assert first_step() == 3


def test_auto_takes_the_furthest_of_all_kinds_and_log_versions():
    crash(2, logger=CSVLogger("."))
    trainer = quiet_trainer(logger=CSVLogger("."))
    trainer.fit(Sized())
    crash(5, logger=CSVLogger("."))
    assert first_step(logger=CSVLogger(".")) == 8
    trainer.fit_loop.max_epochs = 3
    trainer.fit(trainer.module)
    trainer.checkpoint_connector.hpc_save(".", None)
    assert first_step(logger=CSVLogger(".")) == 12


@pytest.mark.parametrize("wanted", ["auto", "last"])
@pytest.mark.parametrize("harm", [damage, lambda path: Path(path).write_bytes(Path(path).read_bytes()[:999])])
def test_a_damaged_file_is_passed_over_with_a_warning(wanted, harm):
    quiet_trainer(callbacks=ModelCheckpoint("kept", "{epoch}", save_top_k=-1)).fit(Sized())
    harm("kept/epoch=1.ckpt")
    with pytest.warns(UserWarning, match=r"passed over.*epoch=1\.ckpt is damaged"):
        assert first_step(ckpt_path=wanted, callbacks=ModelCheckpoint("kept", "{epoch}", save_top_k=-1)) == 4


def test_auto_passes_over_weights_only_and_non_finite_checkpoints():
    crash(1)
    trainer = quiet_trainer(callbacks=ModelCheckpoint("kept", save_weights_only=True))
    trainer.fit(module := Sized())
    module.layer.bias.data.fill_(torch.inf)
    trainer.save_checkpoint("kept/spoilt.ckpt")
    with pytest.warns(UserWarning, match=r"layer\.bias holds nan or inf"):
        assert first_step(callbacks=ModelCheckpoint("kept")) == 1


def test_a_failing_auto_save_never_hides_the_exception_or_loses_the_earlier_one():
    crash(1)

    class Unsaveable(Sized):
        def on_save_checkpoint(self, checkpoint):
            raise OSError("no room")

    assert any("auto-save failed too: no room" in note for note in crash(2, Unsaveable()).__notes__)
    assert auto_saves() == {".pl_auto_save.ckpt": 1}


@pytest.mark.parametrize("signal", ["setup.ready", "place.completed", "load_data.started", "restore.processed"])
def test_a_failure_before_the_state_is_restored_leaves_the_auto_save_alone(signal):
    crash(3)
    trainer = quiet_trainer()
    trainer.on(signal, boom)
    with pytest.raises(Boom):
        trainer.fit(Sized(), ckpt_path="auto")
    assert auto_saves() == {".pl_auto_save.ckpt": 3}


@pytest.mark.parametrize("signal", ["teardown.processed", "run.processed"])
def test_a_failure_after_training_is_saved_too(signal):
    trainer = quiet_trainer()
    trainer.on(signal, boom)
    with pytest.raises(Boom):
        trainer.fit(Sized())
    assert auto_saves() == {".pl_auto_save.ckpt": 8}


@pytest.mark.parametrize(
    ("flags", "variable", "saved"),
    [
        ({"enable_checkpointing": False}, "0", False),
        ({"enable_checkpointing": False}, "1", True),
        ({"enable_checkpointing": False, "auto_save": True}, "0", True),
        ({"auto_save": False}, "0", False),
    ],
)
def test_auto_save_follows_enable_checkpointing_unless_told(flags, variable, saved, monkeypatch):
    monkeypatch.setenv("PL_FAULT_TOLERANT_TRAINING", variable)
    crash(1, **flags)
    assert bool(auto_saves()) == saved


def test_a_data_modules_state_is_back_before_its_loaders_are_asked_for():
    class Data(sw.DataModule):
        def __init__(self, split):
            super().__init__()
            self.split, self.used = split, []

        def train_dataloader(self):
            self.used.append(self.split)
            return Regressor().train_dataloader()

        def state_dict(self):
            return {"split": self.split}

        def load_state_dict(self, state):
            self.split = state["split"]

    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 1).fit(Regressor(), Data("first"))
    quiet_trainer().fit(Regressor(), data := Data("second"), ckpt_path="auto")
    assert data.used == ["first"]


def test_a_checkpoint_of_format_1_resumes_exactly():
    """The file was written in mid-window, between two optimizers. It must never be written again."""
    from tests.recovery.runs import Setup

    shutil.copy(Path(__file__).with_name("format_1.ckpt"), "old.ckpt")
    saved = sw.load_checkpoint("old.ckpt")
    assert saved["stepwell"]["format"] == 1
    setup = Setup(optimizers=2, flags={"accumulate_grad_batches": 2})
    trainer, fit = setup.build("run", seed=1)
    turns = []
    trainer.on("backward.ready", lambda event: turns.append((event.batch_idx, event.optimizer_idx)))
    with (
        pytest.warns(UserWarning)
        if saved["recovery"]["settings"]["the version of torch"] != torch.__version__
        else nullcontext()
    ):
        found = fit(ckpt_path="old.ckpt")
    assert turns == [(3, 1), (4, 0), (4, 1)]
    expected = setup.unbroken()[0]
    assert found["step"] == expected["step"]
    torch.manual_seed(0)
    torch.nn.functional.dropout(torch.ones(64))
    if torch.rand(()).item() != 0.32508331537246704:
        pytest.skip("the rest needs a torch whose dropout draws as that of the file's writer did")
    assert found["next draw"] == expected["next draw"]
    # Another processor rounds differently, so the file's bits need not be this machine's.
    torch.testing.assert_close(found["weights"]["head.weight"], expected["weights"]["head.weight"], atol=0.02, rtol=0)
