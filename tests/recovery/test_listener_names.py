"""Checkpoints name who had yet to hear a signal, so those names are fixed, and one that is gone is reported."""

import warnings

import pytest
import torch

import stepwell as sw
from stepwell import callbacks
from stepwell.recovery.listeners import BUILT_IN
from stepwell_runtime.bus.subscription import name_of
from tests.models import Boom
from tests.recovery.runs import Manual, Net, Setup

DEFAULTS = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"))


def built_in_listeners(setup):
    """The subscriptions to each signal that a checkpoint can be cut in, other than the test's own."""
    trainer, fit = setup.build(".")
    found = {}

    def look(event):
        for name, machine in trainer.bus.machines.items():
            for state in ("ready", "started", "processed", "completed") if machine.resumable else ():
                for each in trainer.bus.subscribers(f"{name}.{state}"):
                    if not each.name.startswith(("module.", "Tally.", "test")):
                        found.setdefault(f"{name}.{state}", {})[each.name] = each

    trainer.on("train.started", look, name="test")
    fit()
    return found


def test_the_names_that_decide_and_save_are_those_of_the_first_release():
    found = built_in_listeners(Setup(flags={**DEFAULTS, "max_epochs": 1}))
    for signal, names in {
        "train_batch.completed": ["ModelCheckpoint._after_batch", "Logging._write_step", "ProgressBar._advance"],
        "validation.completed": ["Metrics._end_pass", "EarlyStopping._after_validation"],
        "train_epoch.processed": ["Metrics._park", "Metrics._end_pass"],
        "train_epoch.completed": ["EarlyStopping._after_epoch", "ModelCheckpoint._after_epoch"],
        "train.completed": ["ModelCheckpoint._after_training"],
    }.items():
        assert set(names) <= found[signal].keys(), signal
    assert "ModelCheckpoint._after_validation" in found["validation.completed"]


@pytest.mark.parametrize(("module", "precision"), [(Net, 16), (Manual, 64)])
def test_every_built_in_listener_has_a_fixed_name_from_the_list(module, precision):
    def more():
        return [callbacks.WeightAveraging(), callbacks.LearningRateMonitor(), callbacks.Timer("01:00:00:00")]

    flags = {**DEFAULTS, "max_epochs": 1, "precision": precision, "profiler": "simple", "terminate_on_nan": True}
    listeners = [
        each for found in built_in_listeners(Setup(module, 1, "list", flags, more)).values() for each in found.values()
    ]
    assert len(listeners) > 50
    assert {each.name for each in listeners} <= BUILT_IN
    for each in listeners:
        handler = getattr(each.handler, "func", each.handler)
        assert hasattr(handler, "fixed_name") or each.name != name_of(handler), each


def test_a_subclass_is_named_in_the_place_of_the_built_in_class():
    class Patient(callbacks.EarlyStopping):
        pass

    found = built_in_listeners(Setup(flags={"max_epochs": 1}, callbacks=lambda: [Patient("loss_epoch")]))
    assert "Patient._after_epoch" in found["train_epoch.completed"]


def fit(*names, fail=False, **flags):
    trainer, fit = Setup(flags={"max_epochs": 1, **flags}).build(".")

    def boom(event):
        raise Boom

    if fail:
        trainer.on("train_batch.completed", boom)
    for name in names:
        trainer.on("train_batch.completed", lambda event: None, name=name)
    return fit(ckpt_path="auto")


def test_a_listener_that_is_gone_makes_the_resume_inexact():
    with pytest.raises(Boom):
        fit("upload", fail=True)
    with pytest.raises(sw.MisconfigurationException, match=r"same bits.*upload had yet to hear"):
        fit("send", resume="strict")
    with pytest.warns(UserWarning, match=r"same bits.*upload had yet to hear"):
        fit("send")


def test_a_built_in_name_that_this_version_lacks_makes_the_resume_inexact():
    with pytest.raises(Boom):
        fit(fail=True)
    saved = torch.load(".pl_auto_save.ckpt")
    saved["position"]["open"][-1]["missed"] = ["ModelCheckpoint._renamed#0"]
    torch.save(saved, ".pl_auto_save.ckpt")
    with pytest.warns(UserWarning, match="ModelCheckpoint._renamed had yet to hear"):
        fit()


def test_the_handler_that_raised_and_the_progress_bar_can_be_left_out():
    with pytest.raises(Boom):
        fit("upload", fail=True, enable_progress_bar=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fit("upload", resume="strict")["step"] == (0, 5)
