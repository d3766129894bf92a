"""The auto-save when memory or threads have run out, and what failure after failure leaves behind."""

import os
import resource
import signal
import sys
import threading
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

import optuna
import pytest
import torch
from torch.utils._pytree import tree_leaves

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints.format.host_memory import HostMemory
from stepwell.loggers import CSVLogger
from tests.distributed.ranks import be_impatient, ddp_flags, rank, results_of
from tests.models import Boom, Regressor, boom, fail_at, quiet_trainer
from tests.recovery.test_signals import refuse_thread, saved_step
from tests.recovery.test_workers import in_a_job
from tests.torch_versions import needs_simulated_device


def auto_saves():
    return sorted(path.name for path in Path().glob(".pl_auto_save*"))


def unbroken():
    torch.manual_seed(0)
    quiet_trainer(enable_checkpointing=False).fit(module := Regressor())
    return module.layer.weight


def resumed():
    quiet_trainer().fit(module := Regressor(), ckpt_path=".pl_auto_save.ckpt")
    return module.layer.weight


def test_saves_need_no_thread(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", refuse_thread)
    with pytest.raises(Boom):
        fail_at(quiet_trainer(callbacks=ModelCheckpoint("kept", "{step}", every_n_train_steps=2)), 5).fit(Regressor())
    assert (os.listdir("kept"), saved_step()) == (["step=3.ckpt"], 5)


@pytest.mark.parametrize("started", [False, True])
def test_a_ctrl_c_as_the_writer_starts_loses_neither_save(started, monkeypatch):
    start = threading.Thread.start

    def interrupted(thread):
        if started or thread.name != "stepwell-checkpoints":
            start(thread)
        if thread.name == "stepwell-checkpoints":
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with suppress(KeyboardInterrupt):
        quiet_trainer(callbacks=ModelCheckpoint("kept", "{step}")).fit(Regressor())
    assert sw.load_checkpoint("kept/step=3.ckpt")["global_step"] == saved_step() == 4


def on_a_full_device(for_good):
    """Nothing at all can be allocated while the failed step's activations live, or `for_good`."""
    from stepwell.strategies import choice
    from tests import simulated_device

    dispatch, hogs, kept = simulated_device.OnDevice.__torch_dispatch__.__func__, [], []

    def refusing(kind, operator, types, args=(), kwargs=None):
        result = dispatch(kind, operator, types, args, kwargs)
        given, made = (
            {each.host.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, kind)}
            for values in (args, result)
        )
        if made - given and any(hog() is not None for hog in hogs):
            raise torch.OutOfMemoryError(f"no room for {operator}")
        return result

    class Greedy(Regressor):
        def training_step(self, batch, batch_idx):
            if self.global_step == 5:
                hogs.append(weakref.ref(activations := batch[0] + 1))
                kept.extend([activations] * for_good)
            return super().training_step(batch, batch_idx)

        def on_save_checkpoint(self, checkpoint):
            if not for_good:
                checkpoint["doubled"] = self.layer.weight * 2

    simulated_device.OnDevice.__torch_dispatch__ = classmethod(refusing)
    choice.count_devices = lambda kind: int(kind == "sim")
    with pytest.raises(torch.OutOfMemoryError) as caught:
        quiet_trainer(accelerator="sim").fit(Greedy())
    return caught.value.__notes__


@needs_simulated_device
@pytest.mark.parametrize("for_good", [False, True])
def test_a_full_device_does_not_keep_the_run_from_saving(for_good):
    assert not [note for note in in_a_job(on_a_full_device, for_good) if "auto-save" in note]
    assert saved_step() == 5
    with pytest.warns(UserWarning, match="the device was sim and is now cpu"):
        assert torch.equal(resumed(), unbroken())


def limit_memory(kind, room):
    field = "VmSize" if kind == resource.RLIMIT_AS else "VmData"
    used = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    resource.setrlimit(kind, (int(used.split()[1]) * 1024 + room, resource.RLIM_INFINITY))


def on_a_full_host():
    class Greedy(Regressor):
        def training_step(self, batch, batch_idx):
            activations = []
            if self.global_step == 5:
                limit_memory(resource.RLIMIT_AS, 200 << 20)
                while True:
                    activations.append(torch.empty(10 << 20))
            return super().training_step(batch, batch_idx)

        def on_save_checkpoint(self, checkpoint):
            torch.empty(30 << 20)

    with pytest.raises(RuntimeError, match="allocate"):
        quiet_trainer().fit(Greedy())


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_a_step_that_has_filled_the_hosts_memory_gives_it_up_for_the_save():
    in_a_job(on_a_full_host)
    assert saved_step() == 5
    assert torch.equal(resumed(), unbroken())


def without_room_for_a_copy(device):
    if device == "sim":
        from tests import simulated_device

        # Its tensors are of a class of their own, which isn't copied in the way that a GPU's are.
        values = torch.arange(25 << 20, dtype=torch.int32)
        limit_memory(resource.RLIMIT_DATA, 40 << 20)
        return torch.equal(HostMemory().copy(simulated_device.OnDevice(values)), values)
    module, trainer = Regressor(), quiet_trainer(max_epochs=1, callbacks=ModelCheckpoint("kept", "large"))
    module.large = torch.nn.Parameter(torch.ones(25 << 20))
    trainer.on("train_epoch.processed", lambda _: limit_memory(resource.RLIMIT_AS, 40 << 20))
    return trainer.fit(module)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_a_checkpoint_is_written_without_a_copy_if_there_is_no_room_for_one():
    in_a_job(without_room_for_a_copy, "cpu")
    assert torch.equal(sw.load_checkpoint("kept/large.ckpt")["state_dict"]["large"], torch.ones(25 << 20))


@needs_simulated_device
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_a_devices_tensor_goes_through_a_file_if_the_host_has_no_room_for_it():
    assert in_a_job(without_room_for_a_copy, "sim")


def test_a_logger_that_can_no_longer_save_does_not_prevent_the_auto_save():
    trainer = quiet_trainer(logger=CSVLogger("."))
    trainer.on("train.failed", lambda _: setattr(trainer.logger, "save", partial(refuse_thread, None)))
    with pytest.raises(Boom):
        fail_at(trainer, 3).fit(Regressor())
    assert saved_step() == 3


def killed_after_a_resume():
    trainer = quiet_trainer(logger=CSVLogger("."))
    trainer.on("train_batch.started", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    trainer.fit(Regressor(), ckpt_path="auto")


def test_killed_resumes_do_not_pile_up_empty_versions():
    with pytest.raises(Boom):
        fail_at(quiet_trainer(logger=CSVLogger(".")), 2).fit(Regressor())
    CSVLogger(".").save()  # Another run, which has logged nothing yet.
    for _ in range(3):
        with pytest.raises(EOFError):
            in_a_job(killed_after_a_resume)
        assert len(os.listdir("lightning_logs")) == 3
    quiet_trainer(logger=CSVLogger(".")).fit(Regressor(), ckpt_path="auto")
    assert sorted(os.listdir("lightning_logs")) == ["version_0", "version_1"]


@pytest.mark.parametrize("at", ["setup.started", "load_data.started"])
def test_a_run_that_fails_before_it_begins_leaves_no_empty_version(at):
    trainer = quiet_trainer(logger=CSVLogger("."), log_every_n_steps=1)
    trainer.on(at, boom, once=True)
    with pytest.raises(Boom):
        trainer.fit(Regressor())
    assert os.listdir("lightning_logs") == []
    trainer.fit(Regressor())
    assert {"checkpoints", "hparams.yaml"} <= set(os.listdir("lightning_logs/version_0"))


def test_a_debugger_still_finds_the_variables_of_a_failed_step():
    class Failing(Regressor):
        def training_step(self, batch, batch_idx):
            raise MemoryError

    with pytest.raises(MemoryError) as caught:
        quiet_trainer().fit(Failing())
    assert (caught.traceback[-1].locals["batch_idx"], saved_step()) == (0, 0)


class Tearing(Regressor):
    """Fails inside its sixth update."""

    ranks = (0, 1)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(
            lambda *_: self.global_step == 5 and self.global_rank in self.ranks and boom()
        )
        return optimizer


def test_a_torn_save_replaces_the_torn_one_before_and_no_other():
    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 2).fit(Tearing())
    ids = set()
    for _ in range(3):
        with pytest.raises(Boom):
            quiet_trainer().fit(Tearing(), ckpt_path="auto")
        ids.add(sw.load_checkpoint(".pl_auto_save.torn.ckpt")["stepwell"]["id"])
    assert (auto_saves(), len(ids), saved_step()) == ([".pl_auto_save.ckpt", ".pl_auto_save.torn.ckpt"], 3, 2)


def prune(event):
    raise optuna.TrialPruned


def test_pruned_trials_leave_no_save_and_keep_an_earlier_one():
    def objective(trial):
        trainer = quiet_trainer()
        trainer.on("train_epoch.completed", prune)
        trainer.fit(Regressor())

    with pytest.raises(Boom):
        fail_at(quiet_trainer(), 2).fit(Regressor())
    (study := optuna.create_study()).optimize(objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == 2 * ["PRUNED"]
    assert (auto_saves(), saved_step()) == ([".pl_auto_save.ckpt"], 2)


def failing_ranks():
    """The steps of rank 0's files and the number of all files, after each attempt."""
    be_impatient()
    found = []

    def attempt(module, prepare=lambda trainer: None, ckpt_path="auto"):
        prepare(trainer := quiet_trainer(**ddp_flags(max_epochs=9, enable_checkpointing=False, auto_save=True)))
        with suppress(Boom, optuna.TrialPruned, sw.DeadlockDetectedException):
            trainer.fit(module, ckpt_path=ckpt_path)
        quiet_trainer(**ddp_flags()).validate(Regressor(), verbose=False)  # Both have finished saving after this.
        paths = sorted(Path(".pl_auto_save.ckpt").glob("[!.]*"))
        found.append(([torch.load(each)["global_step"] for each in paths if each.suffix == ".ckpt"], len(paths)))
        quiet_trainer(**ddp_flags()).validate(Regressor(), verbose=False)

    def suspend_at(step):
        return lambda trainer: trainer.on("train_epoch.completed", lambda _: trainer.suspend(), every=step // 2)

    def lose_a_part(trainer):
        suspend_at(4)(trainer)
        if rank():
            trainer.on("checkpoint.started", boom)

    attempt(Tearing(), suspend_at(2))
    for _ in range(3):
        attempt(Tearing())
    attempt(Tearing(), lambda trainer: rank() or trainer.on("train_epoch.completed", prune))
    attempt(Tearing(), lose_a_part)
    attempt(Tearing(), lose_a_part)
    return found


@pytest.mark.filterwarnings("ignore:A checkpoint is passed over")
def test_the_torn_incomplete_and_pruned_saves_of_several_ranks_do_not_pile_up():
    sound, torn, incomplete = ([2], 2), ([2, 5], 4), ([2, 4], 3)
    assert results_of(failing_ranks, 2)[0] == [sound, torn, torn, torn, torn, incomplete, incomplete]


def a_rank_without_threads():
    def refuse(event):
        threading.Thread.start = refuse_thread
        threading.Thread().start()

    be_impatient()
    trainer = quiet_trainer(**ddp_flags())
    if rank():
        trainer.on("forward.started", refuse, when=lambda _: trainer.global_step == 3)
    with pytest.raises(sw.DeadlockDetectedException, match="can't start new thread"):
        trainer.fit(Regressor())


def test_a_rank_that_can_start_no_thread_saves_and_lets_the_others_save():
    results_of(a_rank_without_threads, 2)
    assert len(os.listdir(".pl_auto_save.ckpt")) == 2
    assert saved_step() == 3
