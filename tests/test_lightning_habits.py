"""Scripts and tests as people write them for Lightning 1.5 and 2.x, with only the imports changed."""

import copy
import os
import pickle
from argparse import Namespace
from unittest import mock
from unittest.mock import ANY, MagicMock, Mock, call

import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import stepwell as sw
from stepwell.callbacks import EarlyStopping, ModelCheckpoint
from stepwell.loggers import CSVLogger, TensorBoardLogger, load_hparams_from_yaml
from tests.models import Boom, boom


class Dicts(sw.Module):
    """In the style of 1.5: steps return dicts, which `*_epoch_end` reduce."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self(batch).square().mean())
        return {"loss": loss}

    def training_step_end(self, output):
        return output

    def training_epoch_end(self, outputs):
        self.log("epoch_loss", torch.stack([each["loss"] for each in outputs]).mean())

    def validation_step(self, batch, batch_idx):
        return {"x": self(batch).square().mean()}

    def validation_epoch_end(self, outputs):
        self.log("val_loss", torch.stack([each["x"] for each in outputs]).mean())

    def test_step(self, batch, batch_idx):
        return {"y": self(batch).square().mean()}

    def test_epoch_end(self, outputs):
        self.log("test_loss", torch.stack([each["y"] for each in outputs]).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=1)]

    def train_dataloader(self):
        return DataLoader(torch.linspace(0, 1, 12).reshape(4, 3))

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Configured(Dicts):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)


def test_a_whole_script_with_py_paths_and_pickled_trainers(tmpdir):
    saver = ModelCheckpoint(dirpath=tmpdir / "saved", monitor="val_loss", save_top_k=-1)
    trainer = sw.Trainer(default_root_dir=tmpdir, max_epochs=2, callbacks=[saver], logger=CSVLogger(tmpdir))
    trainer = pickle.loads(pickle.dumps(trainer))
    trainer.fit(module := Dicts())
    assert trainer.state.finished and trainer.checkpoint_callback.dirpath == tmpdir / "saved"
    assert sorted(os.listdir(tmpdir / "saved")) == ["epoch=0-step=3.ckpt", "epoch=1-step=7.ckpt"]
    trainer.save_checkpoint(tmpdir / "mine.ckpt")
    loaded = Dicts.load_from_checkpoint(checkpoint_path=tmpdir / "mine.ckpt")
    for each in (pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
        assert each.test(ckpt_path=tmpdir / "mine.ckpt") == trainer.test(loaded) == trainer.test(module)
    resumed = sw.Trainer(default_root_dir=tmpdir, max_epochs=3, resume_from_checkpoint=tmpdir / "mine.ckpt")
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        resumed.fit(Dicts())
    assert (resumed.current_epoch, resumed.global_step) == (2, 12)


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_loggers_method_can_be_patched_on_its_class(kind):
    module = Dicts()
    module.training_epoch_end = None
    with mock.patch.object(kind, "log_metrics") as logged:
        sw.Trainer(max_epochs=2, limit_val_batches=0, log_every_n_steps=3, logger=kind(".")).fit(module)
    assert logged.mock_calls == [
        call(metrics={"train_loss": ANY, "epoch": epoch}, step=step) for epoch, step in ((0, 2), (1, 5))
    ]


@pytest.mark.parametrize("make", [Mock, MagicMock, lambda: Mock(spec=TensorBoardLogger)])
def test_a_mock_is_a_logger(make):
    logger = make()
    trainer = sw.Trainer(max_epochs=1, logger=logger)
    trainer.fit(Configured(Namespace(width=2)))
    assert trainer.logger is logger and logger.log_metrics.called
    logger.log_hyperparams.assert_called_once_with({"width": 2})
    logger.finalize.assert_called_once_with("success")
    assert os.listdir() == ["checkpoints"]


@pytest.mark.parametrize("make", [Mock, MagicMock, lambda: MagicMock(spec=sw.Callback)])
@pytest.mark.parametrize("listed", [True, False])
def test_a_mock_is_a_callback_beside_the_default_checkpoints(make, listed):
    callback, module = make(), Dicts()
    trainer = sw.Trainer(max_epochs=1, callbacks=[callback] if listed else callback)
    trainer.fit(module)
    assert callback.on_train_batch_end.call_count == 4
    callback.on_fit_end.assert_called_once_with(trainer, module)
    assert sw.load_checkpoint(trainer.checkpoint_callback.best_model_path)["global_step"] == 4


@pytest.mark.parametrize(
    "name", ["training_step", "validation_step", "backward", "optimizer_step", "optimizer_zero_grad"]
)
@pytest.mark.parametrize("autospec", [False, True])
def test_a_method_can_be_spied_on(name, autospec):
    module, plain = Dicts(), Dicts()
    plain.load_state_dict(module.state_dict())
    sw.Trainer(max_epochs=1).fit(plain)
    if autospec:
        patch = mock.patch.object(Dicts, name, autospec=True, side_effect=getattr(Dicts, name))
    else:
        patch = mock.patch.object(module, name, wraps=getattr(module, name))
    with patch as spy:
        sw.Trainer(max_epochs=1, num_sanity_val_steps=0).fit(module)
    assert spy.call_count == 4 and torch.equal(module.layer.weight, plain.layer.weight)


def test_a_subclass_of_model_checkpoint_keeps_state_and_passes_its_hooks_on():
    class Counting(ModelCheckpoint):
        saves = loads = 0

        def on_validation_end(self, trainer, pl_module):
            super().on_validation_end(trainer, pl_module)

        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            self.saves += 1
            return super().on_save_checkpoint(trainer, pl_module, checkpoint)

        def on_load_checkpoint(self, trainer, pl_module, callback_state):
            self.loads += 1
            super().on_load_checkpoint(trainer, pl_module, callback_state)

    first, second = (Counting("out", monitor="val_loss") for _ in range(2))
    sw.Trainer(max_epochs=2, callbacks=first).fit(Dicts())
    sw.Trainer(max_epochs=2, callbacks=second).fit(Dicts(), ckpt_path=first.best_model_path)
    assert (first.saves, second.loads, second.best_model_score) == (2, 1, first.best_model_score)


def test_model_checkpoint_saves_through_the_trainers_method():
    class Noting(sw.Trainer):
        def save_checkpoint(self, filepath, weights_only=False, storage_options=None):
            super().save_checkpoint(filepath, weights_only, storage_options)
            saved.append((os.path.basename(filepath), os.path.exists(filepath)))

    saved = []
    Noting(max_epochs=2).fit(Dicts())
    assert saved == [("epoch=0-step=3.ckpt", True), ("epoch=1-step=7.ckpt", True)]
    trainer = sw.Trainer(max_epochs=2)
    trainer.save_checkpoint = Mock(wraps=trainer.save_checkpoint)
    trainer.fit(Dicts())
    assert trainer.save_checkpoint.call_count == 2


class Rising(Dicts):
    def validation_epoch_end(self, outputs):
        self.log("val_loss", float(self.current_epoch))


@pytest.mark.parametrize("flag", [None, False, True])
def test_a_subclass_of_early_stopping_can_wait_for_a_warm_up(flag):
    class Late(EarlyStopping):
        def on_validation_end(self, trainer, pl_module):
            if trainer.current_epoch >= 3:
                super().on_validation_end(trainer, pl_module)

        def on_train_epoch_end(self, trainer, pl_module):
            if trainer.current_epoch >= 3:
                super().on_train_epoch_end(trainer, pl_module)

    trainer = sw.Trainer(max_epochs=9, callbacks=Late("val_loss", patience=1, check_on_train_epoch_end=flag))
    trainer.fit(Rising())
    assert (trainer.current_epoch, trainer.early_stopping_callback.best_score) == (4, 3)


def test_a_subclass_of_early_stopping_can_check_at_a_moment_of_its_own():
    class AtEpochEnd(EarlyStopping):
        def on_validation_end(self, trainer, pl_module):
            pass

        def on_train_epoch_end(self, trainer, pl_module):
            if trainer.current_epoch % 2:
                self._run_early_stopping_check(trainer)

    trainer = sw.Trainer(max_epochs=9, callbacks=AtEpochEnd("val_loss", patience=2))
    trainer.fit(Rising())
    assert trainer.current_epoch == 5


@pytest.mark.parametrize(
    ("hook", "options"),
    [
        ("on_validation_end", {"save_on_train_epoch_end": False}),
        ("on_train_epoch_end", {}),
        ("on_train_epoch_end", {"save_on_train_epoch_end": True}),
        ("on_train_batch_end", {"every_n_train_steps": 4}),
    ],
)
def test_a_subclass_of_model_checkpoint_can_skip_the_first_epochs(hook, options):
    def late(self, trainer, *args):
        if trainer.current_epoch >= 2:
            getattr(ModelCheckpoint, hook)(self, trainer, *args)

    saver = type("Late", (ModelCheckpoint,), {hook: late})("out", "{epoch}", save_top_k=-1, **options)
    sw.Trainer(max_epochs=4, callbacks=saver).fit(Dicts())
    assert sorted(os.listdir("out")) == ["epoch=2.ckpt", "epoch=3.ckpt"]


def test_an_override_that_has_passed_its_hook_on_is_not_forgotten_by_a_resume():
    class Passing(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, pl_module):
            super().on_train_epoch_end(trainer, pl_module)

    first, second = (sw.Trainer(max_epochs=2, callbacks=Passing("out", "{epoch}", save_top_k=-1)) for _ in range(2))
    first.on("train_epoch.completed", boom)
    with pytest.raises(Boom):
        first.fit(Dicts())
    assert not os.path.exists("out")
    second.fit(Dicts(), ckpt_path="auto")
    assert sorted(os.listdir("out")) == ["epoch=0.ckpt", "epoch=1.ckpt"]


def test_a_whole_configuration_from_omegaconf():
    config = OmegaConf.create(
        {
            "epochs": 2,
            "trainer": {"max_epochs": "${epochs}", "accumulate_grad_batches": {1: 2}, "gpus": None, "callbacks": []},
            "model": {"sizes": [3, 2], "epochs": "${epochs}"},
        }
    )
    trainer = sw.Trainer(**config.trainer)
    trainer.fit(Configured(config.model))
    expected = {"sizes": [3, 2], "epochs": 2}
    assert trainer.global_step == 6 and load_hparams_from_yaml(f"{trainer.log_dir}/hparams.yaml") == expected
    assert Configured.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).hparams == expected


@pytest.mark.parametrize(
    ("flags", "name", "gpus"),
    [({"gpus": 1}, "single", 1), ({"gpus": 2}, "ddp_spawn", 2), ({"gpus": [1], "accelerator": "ddp"}, "ddp", 1)],
)
def test_flags_are_translated_with_only_the_count_of_gpus_patched(flags, name, gpus):
    with mock.patch("torch.cuda.device_count", return_value=2):
        trainer = sw.Trainer(**flags)
    assert (trainer.strategy.name, trainer.num_gpus, trainer.strategy.root_device.type) == (name, gpus, "cuda")


class Logging(Dicts):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def test_step(self, batch, batch_idx):
        self.log_dict({"one": 1.0}, **self.options)

    test_epoch_end = None


def test_the_defaults_of_options_that_we_lack_ask_for_nothing():
    old = {"reduce_fx": "default", "tbptt_reduce_fx": None, "tbptt_pad_token": None, "sync_dist_op": None}
    module = Logging(enable_graph=False, sync_dist_group=None, rank_zero_only=None, **old)
    saver = ModelCheckpoint(period=None, every_n_val_epochs=None, save_on_exception=False)
    trainer = sw.Trainer(callbacks=saver, max_epochs=1)
    trainer.fit(module)
    trainer.save_checkpoint("a.ckpt", weights_only=None, storage_options=None)
    assert "optimizer_states" in sw.load_checkpoint("a.ckpt")
    assert trainer.test(module, ckpt_path="a.ckpt", weights_only=None) == [{"one": 1}]


@pytest.mark.parametrize("option", ["enable_graph", "sync_dist_group", "sync_dist_op", "tbptt_reduce_fx"])
def test_any_other_value_of_a_log_option_that_we_lack_is_refused(option):
    with pytest.raises(sw.MisconfigurationException, match=option):
        sw.Trainer().test(Logging(**{option: True}))


def test_options_of_saving_that_we_lack_are_refused_and_unknown_ones_are_type_errors():
    for option in ("period", "every_n_val_epochs", "save_on_exception"):
        with pytest.raises(sw.MisconfigurationException, match=option):
            ModelCheckpoint(**{option: 1})
    with pytest.raises(sw.MisconfigurationException, match="storage_options"):
        sw.Trainer().save_checkpoint("a.ckpt", storage_options={"anon": True})
    with pytest.raises(TypeError, match="on_stpe"):
        sw.Trainer().test(Logging(on_stpe=True))
    with pytest.raises(TypeError, match="moniter"):
        ModelCheckpoint(moniter="loss")


def test_the_environment_asks_for_an_auto_save_that_a_pickled_trainer_resumes(tmpdir):
    module = Dicts()
    module.on_train_epoch_end = boom
    with mock.patch.dict(os.environ, PL_FAULT_TOLERANT_TRAINING="1"):
        trainer = sw.Trainer(default_root_dir=tmpdir, max_epochs=2, enable_checkpointing=False, logger=False)
    spare = pickle.loads(pickle.dumps(trainer))
    with pytest.raises(Boom):
        trainer.fit(module)
    assert torch.load(str(tmpdir / ".pl_auto_save.ckpt"))["global_step"] == 4
    spare.fit(Dicts(), ckpt_path=tmpdir / ".pl_auto_save.ckpt")
    assert spare.global_step == 8


def test_the_promised_names_are_exported():
    promised = {
        sw: "Trainer Runtime Module DataModule Callback Order TrackedOptimizer seed_everything load_checkpoint "
        "MisconfigurationException DeadlockDetectedException TrainerFn rank_zero_only",
        sw.loops: "Loop FitLoop TrainingEpochLoop TrainingBatchLoop OptimizerLoop ManualOptimization EvaluationLoop "
        "EvaluationEpochLoop PredictionLoop BaseProgress ClosureResult",
    }
    for package, names in promised.items():
        assert all(name in package.__all__ and callable(getattr(package, name)) for name in names.split())


def test_weights_only_none_runs_no_code():
    module, trainer = Dicts(), sw.Trainer(max_epochs=1, enable_checkpointing=False)
    trainer.fit(module)
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(extra=Boom("not plain data"))
    with pytest.warns(UserWarning, match="plain data"):
        trainer.save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match="without running code"):
        assert not isinstance(sw.load_checkpoint("a.ckpt", weights_only=None).get("extra"), Boom)


@pytest.mark.parametrize("version", ["1.5", "2.x"])
def test_an_override_of_configure_gradient_clipping_decides(version):
    def new(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, gradient_clip_val / 1000, "value")

    def old(self, optimizer, optimizer_idx, gradient_clip_val, gradient_clip_algorithm):
        new(self, optimizer, gradient_clip_val, gradient_clip_algorithm)

    module = type("Clipping", (Dicts,), {"configure_gradient_clipping": old if version == "1.5" else new})()
    before = module.layer.bias.detach().clone()
    sw.Trainer(max_steps=1, gradient_clip_val=2).fit(module)
    assert (module.layer.bias - before).abs().tolist() == pytest.approx([0.1 * 0.002] * 2, rel=1e-3)


@pytest.mark.parametrize("version", ["1.5", "2.x"])
def test_an_override_of_lr_scheduler_step_steps_a_scheduler_of_another_kind(version):
    class ByEpoch:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, epoch):
            self.optimizer.param_groups[0]["lr"] = 0.01 * epoch

        state_dict, load_state_dict = dict, Mock()

    class New(Dicts):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            return [optimizer], [{"scheduler": ByEpoch(optimizer), "interval": "epoch"}]

        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(epoch=self.current_epoch)

    class Old(New):
        def lr_scheduler_step(self, scheduler, optimizer_idx, metric):
            super().lr_scheduler_step(scheduler, metric)

    trainer = sw.Trainer(max_epochs=3)
    trainer.fit(Old() if version == "1.5" else New())
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.02
