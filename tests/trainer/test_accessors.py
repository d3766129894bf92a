import os
from pathlib import Path

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import EarlyStopping, ModelCheckpoint
from stepwell.loggers import CSVLogger, TensorBoardLogger
from tests.models import Regressor, loader


class Scored(Regressor):
    def validation_step(self, batch, batch_idx):
        self.log("score", 2.0, prog_bar=True)
        self.log("unlisted", 3.0, logger=False)


def test_the_default_logger_and_checkpoints_are_under_the_root():
    trainer = sw.Trainer(default_root_dir=Path("root"), max_epochs=1)
    trainer.fit(Scored())
    assert trainer.default_root_dir == os.path.abspath("root")
    assert trainer.loggers == [trainer.logger] and isinstance(trainer.logger, TensorBoardLogger)
    assert trainer.log_dir == os.path.abspath("root/lightning_logs/version_0")
    assert os.listdir(f"{trainer.log_dir}/checkpoints") == ["epoch=0-step=3.ckpt"]
    assert sw.Trainer(logger=False).log_dir == os.getcwd()


def test_loggers_and_callbacks_can_be_assigned():
    trainer, module, stopping = sw.Trainer(logger=False, max_epochs=1), Scored(), EarlyStopping("score")
    trainer.logger, trainer.callbacks = CSVLogger("late"), [stopping]
    trainer.fit(module)
    assert module.logger is trainer.logger and module.loggers == trainer.loggers
    assert "score" in Path(trainer.log_dir, "metrics.csv").read_text()
    assert (trainer.early_stopping_callback, trainer.checkpoint_callback) == (stopping, None)
    assert stopping.best_score == 2


def test_the_three_kinds_of_metrics():
    trainer = sw.Trainer(logger=CSVLogger("."))
    trainer.validate(Scored())
    assert trainer.callback_metrics == {"score": 2, "unlisted": 3}
    assert trainer.logged_metrics == trainer.progress_bar_metrics == {"score": 2}


def test_each_kind_of_run_remembers_the_checkpoint_that_it_used():
    trainer, module = sw.Trainer(logger=False, max_epochs=1, callbacks=ModelCheckpoint(save_last=True)), Scored()
    trainer.fit(module)
    assert trainer.ckpt_path is None
    trainer.save_checkpoint("own.ckpt")
    trainer.validate(module, ckpt_path="best")
    trainer.test(module, ckpt_path=Path("own.ckpt"))
    assert trainer.validated_ckpt_path == trainer.checkpoint_callback.best_model_path
    assert trainer.ckpt_path == trainer.tested_ckpt_path and os.path.samefile(trainer.ckpt_path, "own.ckpt")
    trainer.predict(module)
    assert trainer.ckpt_path is trainer.predicted_ckpt_path is None


@pytest.mark.parametrize("by_flag", [True, False])
def test_fit_resumes_from_the_flag_or_from_the_last_checkpoint(by_flag):
    first = sw.Trainer(logger=False, max_epochs=1, callbacks=ModelCheckpoint("saves", save_last=True))
    first.fit(Regressor())
    flags = {"resume_from_checkpoint": "saves/last.ckpt"} if by_flag else {}
    second, epochs = sw.Trainer(logger=False, max_epochs=2, callbacks=ModelCheckpoint("saves"), **flags), []
    second.on("train_batch.started", lambda event: epochs.append(second.current_epoch))
    second.fit(Regressor(), ckpt_path=None if by_flag else "last")
    assert epochs == [1] * 4 and Path(second.ckpt_path).parent.samefile("saves")


def test_what_a_module_can_read_of_its_trainer():
    class Curious(Regressor):
        def configure_optimizers(self):
            trainer = self.trainer
            seen.append((trainer.lightning_module, trainer.datamodule, trainer.estimated_stepping_batches))
            return super().configure_optimizers()

        def on_validation_start(self):
            seen.append(self.trainer.sanity_checking)

    seen, module, data = [], Curious(), sw.DataModule()
    data.train_dataloader = lambda: loader(5)
    sw.Trainer(logger=False, max_epochs=2, accumulate_grad_batches=2).fit(module, datamodule=data)
    assert seen == [(module, data, 6), True, False, False]


def test_a_module_is_prepared_built_and_given_its_callbacks():
    class Late(Regressor):
        def prepare_data(self):
            calls.append("prepare_data")

        def configure_model(self):
            calls.append("configure_model")
            self.layer = torch.nn.Linear(4, 2)

        def configure_callbacks(self):
            return EarlyStopping("score")

    calls, module, trainer = [], Late(), sw.Trainer(logger=False, precision=64, accelerator="cpu")
    assert trainer.predict(module)[0].dtype is module.dtype is torch.float64
    assert calls == ["prepare_data", "configure_model"] and trainer.early_stopping_callback.monitor == "score"
    assert torch.equal(module.all_gather(torch.ones(2)), torch.ones(2))


def test_print_and_verbose(capsys):
    trainer, module = sw.Trainer(logger=False, enable_progress_bar=False), Scored()
    assert trainer.validate(module, verbose=False) == [{"score": 2, "unlisted": 3}]
    trainer.print("one", 2, sep="-")
    module.print("three")
    assert capsys.readouterr().out == "one-2\nthree\n"
    trainer.validate(module)
    assert "score" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("precision", "dtype"), [(64, torch.float64), ("bf16-true", torch.bfloat16), (16, torch.float32)]
)
def test_init_module_builds_in_the_type_of_the_weights(precision, dtype):
    with sw.Trainer(precision=precision, accelerator="cpu").init_module():
        module = Regressor()
    assert module.dtype is module.layer.weight.dtype is dtype and torch.get_default_dtype() is torch.float32


def test_tune_runs_the_finder_that_the_flag_asks_for():
    class Tunable(Regressor):
        lr = 123.0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    module, trainer = Tunable(), sw.Trainer(auto_lr_find=True, barebones=True)
    trainer.tune(module, loader(1, batch_size=8))
    assert 1e-8 < module.lr <= 1 and trainer.global_step == 0
