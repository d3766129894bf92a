import inspect
import os
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell as sw
from stepwell.callbacks import ModelCheckpoint, ModelSummary, ProgressBar, Timer
from stepwell.loggers import CSVLogger
from stepwell.trainer.legacy_flags import UNSUPPORTED
from tests.models import Boom, Regressor, boom, loader

FLAGS = [name for name in inspect.signature(sw.Trainer).parameters if name != "unsupported"]
AUTO_SAVE = Path(".pl_auto_save.ckpt")


def cpu_trainer(**flags):
    return sw.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "logger": False, **flags})


def kinds(trainer):
    return [type(each) for each in trainer.callbacks]


@pytest.fixture
def switches(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "CUBLAS_WORKSPACE_CONFIG"})
    yield
    torch.use_deterministic_algorithms(False)


def test_the_manual_lists_exactly_the_flags(pytestconfig):
    supported, refused = (pytestconfig.rootpath / "docs/trainer.md").read_text().split("## Flags that are refused")

    def listed(text):
        return sorted(
            name for cell in re.findall(r"^\| (`.*?) \|", text, re.M) for name in re.findall(r"`(\w+)`", cell)
        )

    assert listed(supported.split("## Flags")[1]) == sorted(FLAGS)
    assert listed(refused.split("\n## ")[0]) == sorted(UNSUPPORTED)


GIVEN = {
    "inspector": False,
    "watchdog": 90.0,
    "max_epochs": 5,
    "min_epochs": 2,
    "max_steps": 9,
    "min_steps": 3,
    "max_time": "00:01:00:00",
    "limit_train_batches": 7,
    "limit_val_batches": 0.5,
    "limit_test_batches": 3,
    "limit_predict_batches": 0.25,
    "val_check_interval": 2,
    "check_val_every_n_epoch": 4,
    "validate_at_end": True,
    "num_sanity_val_steps": 1,
    "reload_dataloaders_every_n_epochs": 2,
    "inference_mode": False,
    "accumulate_grad_batches": {0: 2, 3: 1},
    "gradient_clip_val": 0.5,
    "gradient_clip_algorithm": "value",
    "auto_lr_find": "rate",
    "auto_scale_batch_size": "binsearch",
    "accelerator": "cpu",
    "devices": 2,
    "num_nodes": 3,
    "num_processes": 2,
    "precision": "bf16",
    "deterministic": False,
    "benchmark": False,
    "sync_batchnorm": True,
    "use_distributed_sampler": False,
    "replace_sampler_ddp": False,
    "log_every_n_steps": 7,
    "enable_autolog_hparams": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "resume_from_checkpoint": "some.ckpt",
    "resume": "strict",
    "auto_save": True,
    "heal": True,
    "history": "records",
    "fast_dev_run": 3,
    "overfit_batches": 2,
    "detect_anomaly": True,
    "terminate_on_nan": True,
    "barebones": True,
    "reset_on_resume": "optimizers",
    "gpus": 0,
    "auto_select_gpus": True,
    "weights_summary": "full",
    "progress_bar_refresh_rate": 5,
    "flush_logs_every_n_steps": 10,
    "reload_dataloaders_every_epoch": True,
}
#: These read back as what was made of them, and have tests of their own.
RESOLVED = {"strategy", "callbacks", "plugins", "logger", "default_root_dir", "profiler", "checkpoint_callback"}


@pytest.mark.parametrize("name", sorted(set(FLAGS) - RESOLVED))
def test_a_flag_reads_back(name, switches):
    others = {"accelerator": "cpu", "logger": False}
    assert getattr(sw.Trainer(**{**others, name: GIVEN[name]}), name) == GIVEN[name]
    assert getattr(sw.Trainer(**{**others, **OmegaConf.create({name: GIVEN[name]})}), name) == GIVEN[name]


def test_none_means_the_default():
    plain, nones = sw.Trainer(), sw.Trainer(**{name: None for name in FLAGS if name != "check_val_every_n_epoch"})
    assert {name: getattr(nones, name) for name in GIVEN} == {name: getattr(plain, name) for name in GIVEN}
    assert kinds(nones) == kinds(plain) == [ProgressBar, ModelSummary, ModelCheckpoint]
    assert (plain.max_epochs, plain.log_every_n_steps, plain.num_sanity_val_steps, plain.precision) == (1000, 50, 2, 32)
    assert os.listdir() == []


def test_omegaconf_containers_are_accepted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    flags = {"max_time": {"minutes": 2}, "devices": [3, 1], "max_steps": "${min_steps}", "min_steps": 4}
    trainer = sw.Trainer(**OmegaConf.create(flags))
    assert (trainer.device_ids, trainer.max_steps) == ([3, 1], 4)
    assert trainer.callbacks[0].time_remaining() == 120
    assert sw.Trainer(**OmegaConf.create({"gpus": [2]})).strategy.root_device == torch.device("cuda", 2)


def test_a_subclass_adds_flags_of_its_own():
    class Named(sw.Trainer):
        def __init__(self, title, **flags):
            super().__init__(**flags)
            self.title = title

    trainer = Named("first", max_steps=2, barebones=True)
    trainer.fit(Regressor())
    assert (trainer.title, trainer.global_step) == ("first", 2)
    with pytest.raises(TypeError, match=r"'max_epoch'\. Did you mean 'max_epochs'"):
        Named("second", max_epoch=1)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_lightning_flag_is_refused_by_name(name):
    with pytest.raises(sw.MisconfigurationException, match=f"{name}=2"):
        sw.Trainer(**{name: 2})


def test_lightnings_defaults_for_unsupported_flags_ask_for_nothing():
    defaults = {"tpu_cores": None, "track_grad_norm": -1, "amp_backend": "native", "stochastic_weight_avg": False}
    assert kinds(sw.Trainer(**defaults)) == kinds(sw.Trainer())


@pytest.mark.parametrize(
    "flags",
    [
        {"log_every_n_steps": -1},
        {"flush_logs_every_n_steps": 1.5},
        {"enable_checkpointing": "no"},
        {"checkpoint_callback": ModelCheckpoint()},
        {"checkpoint_callback": True, "enable_checkpointing": False},
        {"replace_sampler_ddp": True, "use_distributed_sampler": False},
        {"reload_dataloaders_every_epoch": True, "reload_dataloaders_every_n_epochs": 2},
        {"enable_checkpointing": False, "callbacks": ModelCheckpoint()},
        {"enable_progress_bar": False, "callbacks": [ProgressBar()]},
        {"progress_bar_refresh_rate": -1},
        {"weights_summary": "some"},
        {"logger": "csv"},
        {"logger": CSVLogger},
        {"callbacks": ModelCheckpoint},
        {"default_root_dir": 3},
        {"resume": True},
        {"overfit_batches": -1},
        {"overfit_batches": 1.5},
        {"deterministic": "yes"},
        {"benchmark": 1},
        {"auto_lr_find": 0.1},
        {"profiler": "psychic"},
        {"max_time": "soon"},
    ],
    ids=lambda flags: "+".join(flags),
)
def test_a_wrong_flag_is_refused_by_name(flags):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(flags))):
        sw.Trainer(**flags)


def test_the_spellings_of_1_5():
    assert kinds(sw.Trainer(checkpoint_callback=False, progress_bar_refresh_rate=0)) == [ModelSummary]
    bar, summary, _ = sw.Trainer(progress_bar_refresh_rate=20, weights_summary="full").callbacks
    assert (bar.refresh_rate, summary.max_depth) == (20, -1)
    assert not sw.Trainer(replace_sampler_ddp=False).use_distributed_sampler
    assert sw.Trainer(reload_dataloaders_every_epoch=True).reload_dataloaders_every_n_epochs == 1


def test_flush_logs_every_n_steps_is_when_the_logger_saves():
    class Watched(CSVLogger):
        def save(self):
            saved_at.append(trainer.global_step)
            super().save()

    saved_at, module = [], Regressor()
    module.on_train_batch_start = lambda batch, batch_idx: module.log("index", batch_idx)
    trainer = cpu_trainer(logger=Watched("."), flush_logs_every_n_steps=3, log_every_n_steps=1, limit_val_batches=0)
    trainer.fit(module, loader(8))
    assert sorted({step for step in saved_at if 0 < step < 8}) == [3, 6]


def test_the_users_own_callbacks_replace_the_defaults_and_their_list_is_left_alone():
    own = [ModelCheckpoint(), ModelSummary(2)]
    trainer = sw.Trainer(callbacks=own)
    assert kinds(trainer) == [ModelCheckpoint, ModelSummary, ProgressBar]
    assert len(own) == 2 and trainer.checkpoint_callback is own[0]


@pytest.mark.parametrize("max_time", ["00:00:00:00", timedelta(0), {"seconds": 0}])
def test_max_time_adds_a_timer_and_leaves_max_epochs_as_given(max_time):
    assert cpu_trainer(max_time=max_time, max_epochs=7).max_epochs == 7
    trainer = cpu_trainer(max_time=max_time, max_epochs=None)
    assert trainer.fit_loop.max_epochs is None and Timer in kinds(trainer)
    trainer.fit(Regressor())
    assert trainer.global_step <= 1


def test_max_time_gives_way_to_the_users_timer():
    with pytest.warns(UserWarning, match="max_time"):
        assert kinds(sw.Trainer(max_time="00:00:00:01", callbacks=Timer())).count(Timer) == 1


@pytest.mark.parametrize(
    "flags",
    [
        {"logger": False, "enable_checkpointing": False},
        {"fast_dev_run": True},
        {"fast_dev_run": 2, "logger": CSVLogger("logs"), "callbacks": ModelCheckpoint("saves", save_last=True)},
        {"barebones": True},
    ],
)
def test_no_file_is_left_behind(flags):
    trainer, module = sw.Trainer(max_epochs=1, **flags), Regressor()
    module.on_validation_epoch_end = lambda: module.log("score", 1.0)
    for run in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        run(module)
    module.training_step = boom
    with pytest.raises(Boom):
        sw.Trainer(max_epochs=1, **flags).fit(module)
    assert os.listdir() == [] and trainer.logger is None and trainer.loggers == []


@pytest.mark.parametrize(
    ("flags", "variable", "saved"),
    [
        ({}, None, True),
        ({"enable_checkpointing": False}, None, False),
        ({"enable_checkpointing": False}, "0", False),
        ({"enable_checkpointing": False}, "1", True),
        ({"enable_checkpointing": False, "auto_save": True}, None, True),
        ({"auto_save": False}, "1", False),
    ],
)
def test_auto_save_follows_checkpointing_unless_told(monkeypatch, flags, variable, saved):
    monkeypatch.setenv("PL_FAULT_TOLERANT_TRAINING", variable or "")
    trainer = cpu_trainer(default_root_dir=Path("root"), **flags)
    trainer.on("train_batch.ready", boom, every=3)
    with pytest.raises(Boom):
        trainer.fit(Regressor())
    assert ("root" / AUTO_SAVE).exists() == trainer.auto_save == saved


def test_barebones_is_silent_and_skips_the_sanity_check(capsys):
    trainer, stages = sw.Trainer(barebones=True, max_steps=1), []
    trainer.on("forward.ready", lambda event: stages.append(event.stage))
    trainer.fit(Regressor())
    assert stages == ["train"] and trainer.callbacks == [] and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "name",
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary", "fast_dev_run", "detect_anomaly"],
)
def test_barebones_refuses_what_it_would_turn_off(name):
    with pytest.raises(sw.MisconfigurationException, match=f"barebones.*{name}"):
        sw.Trainer(barebones=True, **{name: True})


@pytest.mark.parametrize(
    ("make", "first"),
    [
        (lambda: DataLoader(range(20), batch_size=2, shuffle=True), 0),
        (lambda: DataLoader(range(20), batch_size=2, shuffle=True, num_workers=1, persistent_workers=True), 0),
        (lambda: DataLoader(range(40), batch_size=2, sampler=SubsetRandomSampler(range(10, 30))), 10),
        (lambda: StatefulDataLoader(range(20), batch_size=2, shuffle=True), 0),
    ],
)
@pytest.mark.parametrize("amount", [2, 0.2])
def test_overfit_batches_gives_the_same_batches_in_every_epoch(make, first, amount):
    module, seen, given = Regressor(), {"train": [], "validation": []}, make()
    module.loss = lambda batch: module.layer.bias.sum()
    sampler, trainer = given.sampler, cpu_trainer(overfit_batches=amount, max_epochs=2, barebones=True)
    trainer.on("forward.ready", lambda event: seen[event.stage].extend(event.batch.tolist()))
    trainer.fit(module, given, make())
    assert seen["train"] == seen["validation"] == list(range(first, first + 4)) * 2
    assert given.sampler is given.batch_sampler.sampler is sampler


def test_overfit_batches_says_when_it_cannot_fix_the_order():
    batches = DataLoader(loader().dataset, batch_sampler=[[0, 1], [2, 3]])
    with pytest.warns(UserWarning, match="can't fix the order"):
        cpu_trainer(overfit_batches=1).fit(Regressor(), batches)


def test_benchmark_is_turned_on_and_left_on(switches):
    trainer = cpu_trainer(benchmark=True)
    assert torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = False
    trainer.fit(Regressor())
    cpu_trainer().fit(Regressor())
    assert torch.backends.cudnn.benchmark


def test_deterministic_makes_torch_refuse_or_warn_of_other_kernels(switches):
    module = Regressor()
    module.predict_step = lambda batch: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    torch.backends.cudnn.benchmark = True
    with pytest.raises(RuntimeError, match="deterministic"):
        cpu_trainer(deterministic=True).predict(module)
    assert not torch.backends.cudnn.benchmark and os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    with pytest.warns(UserWarning, match="deterministic"):
        cpu_trainer(deterministic="warn").predict(module)
    with pytest.warns(UserWarning, match="benchmark=True"):
        cpu_trainer(deterministic=True, benchmark=True)


def test_detect_anomaly_names_the_operation_and_is_then_off():
    module = Regressor()
    module.training_step = lambda batch: (-module(batch[0]).abs()).sqrt().sum()
    with pytest.raises(RuntimeError, match="SqrtBackward"), pytest.warns(UserWarning, match="SqrtBackward"):
        cpu_trainer(detect_anomaly=True).fit(module)
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize(("flags", "inference"), [({}, True), ({"inference_mode": False}, False)])
def test_inference_mode(flags, inference):
    module = Regressor()
    module.predict_step = lambda batch: (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
    assert cpu_trainer(**flags).predict(module)[0] == (inference, False)


def test_sync_batchnorm_and_sharding_change_nothing_on_one_process():
    module, given = Regressor(), loader(shuffle=True)
    module.norm = torch.nn.BatchNorm1d(2)
    trainer = cpu_trainer(sync_batchnorm=True, use_distributed_sampler=True)
    trainer.fit(module, given)
    assert type(module.norm) is torch.nn.BatchNorm1d and trainer.train_dataloader is given


def test_the_profiler_flag_attaches_a_profiler_that_reports(capsys, caplog):
    assert cpu_trainer().profiler is None
    trainer = cpu_trainer(profiler="simple")
    trainer.fit(Regressor())
    assert trainer.profiler in trainer.plugins
    assert "backward" in trainer.profiler.summary()


def test_plugins_takes_one_or_a_list():
    class Counting:
        heard = 0

        def attach(self, runtime):
            runtime.on("train_batch.completed", lambda event: setattr(self, "heard", self.heard + 1))

    plugin = Counting()
    for given in (plugin, [plugin]):
        cpu_trainer(plugins=given).fit(Regressor())
    assert plugin.heard == 8
