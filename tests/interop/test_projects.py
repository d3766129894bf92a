"""What a Lightning project gains, what it keeps, and what is refused."""

import copy
import csv
import os
import pickle
import subprocess
import sys
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks as theirs
from lightning.pytorch.utilities import CombinedLoader

import stepwell as sw
from stepwell.testing import check_resume
from stepwell.tuning import Tuner
from tests.interop.project import QUIET, Data, Lines, Manual, Model, assert_same_weights, fitted, loader
from tests.torch_versions import SWA_STATE_IS_PLAIN

RANDOM = partial(Model, dropout=0.3)
SHUFFLED = partial(Data, shuffle=True)


class Counting(pl.Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        self.batches += 1
        self.log("batches", float(self.batches))

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]


def usual_callbacks():
    saver = theirs.ModelCheckpoint(monitor="val_loss", save_last=True)
    return [Counting(), saver, theirs.EarlyStopping("accuracy", patience=1), theirs.LearningRateMonitor()]


RESUMES = {
    "usual": (RANDOM, usual_callbacks),
    "manual": (Manual, list),
    "ema": (RANDOM, lambda: [theirs.EMAWeightAveraging(decay=0.5), theirs.GradientAccumulationScheduler({1: 2})]),
    "swa": (partial(RANDOM, norm=False), lambda: [theirs.StochasticWeightAveraging(0.01, 2, annealing_epochs=3)]),
    "swa with BatchNorm": (RANDOM, lambda: [theirs.StochasticWeightAveraging(0.01, 2, annealing_epochs=3)]),
    "finetuning": (RANDOM, lambda: [theirs.BackboneFinetuning(1)]),
}


def resumes_exactly(case, places):
    module, callbacks = RESUMES[case]

    def trainer(folder):
        return sw.Trainer(default_root_dir=folder, max_epochs=3, callbacks=callbacks(), logger=Lines(), **QUIET)

    return check_resume(module, SHUFFLED, trainer, places=places)


def test_a_project_resumes_exactly():
    assert len(resumes_exactly("usual", 4)) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("case", RESUMES)
def test_projects_resume_exactly_from_many_places(case):
    if "swa" in case and not SWA_STATE_IS_PLAIN:
        pytest.skip("this torch's SWALR has a function in its state, of which saving warns")
    assert len(resumes_exactly(case, 24)) >= 8


@pytest.mark.parametrize("logger", [pl.loggers.CSVLogger, pl.loggers.TensorBoardLogger])
def test_the_same_script_goes_on_after_a_failure(logger):
    def script(folder, *more):
        flags = {"logger": logger(folder), "callbacks": [*usual_callbacks(), *more], "ckpt_path": "auto"}
        return fitted(sw.Trainer, RANDOM, SHUFFLED, **flags)

    def fail(trainer, *_):
        assert trainer.global_step < 6

    unbroken = script("unbroken")
    with pytest.raises(AssertionError):
        script("broken", theirs.LambdaCallback(on_after_backward=fail))
    resumed = script("broken")
    assert resumed.ckpt_path.endswith(".pl_auto_save.ckpt")
    assert_same_weights(resumed, unbroken)
    assert os.path.exists(resumed.checkpoint_callback.best_model_path)
    assert {"hparams.yaml", "checkpoints"} < set(os.listdir(resumed.logger.log_dir))
    if logger is pl.loggers.CSVLogger:
        with open(f"{resumed.logger.log_dir}/metrics.csv") as file:
            assert next(csv.DictReader(file))["step"] == "6"


def test_a_resume_with_pruning_says_that_it_is_not_exact():
    def script(epochs):
        pruning = theirs.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"])
        return fitted(sw.Trainer, callbacks=[pruning], max_epochs=epochs, ckpt_path="auto")

    script(1)
    with pytest.warns(UserWarning, match="ModelPruning"):
        assert script(2).global_step == 8


def test_a_run_that_was_stopped_early_stays_stopped_until_it_has_more_patience():
    def script(patience):
        stopping = theirs.EarlyStopping("val_loss", min_delta=9, patience=patience)
        return fitted(sw.Trainer, callbacks=[stopping], max_epochs=9, ckpt_path="auto").global_step

    assert [script(1), script(1), script(2)] == [8, 8, 12]


def test_it_can_be_steered_in_the_background():
    trainer = sw.Trainer(max_epochs=3, callbacks=[Counting()], logger=False, **QUIET)
    module = Model()
    run = trainer.start(module, Data(), paused=True)
    run.step(2)
    assert trainer.snapshot()["global_step"] == module.global_step == 2
    assert isinstance(module, Model)
    run.resume()
    run.wait(60)
    assert type(module) is Model
    assert_same_weights(module, fitted(pl.Trainer))


def test_the_objects_are_themselves_afterwards_even_after_a_failure():
    module, data, callbacks = Model(), Data(), usual_callbacks()
    objects = [module, data, *callbacks]
    before = [(type(each), set(vars(each))) for each in objects]
    fail = theirs.LambdaCallback(on_train_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fitted(sw.Trainer, lambda: module, lambda: data, callbacks=[*callbacks, fail], max_epochs=1)
    assert [(type(each), set(vars(each))) for each in objects] == before
    assert b"stepwell_runtime" not in pickle.dumps([module, *callbacks])
    assert_same_weights(pickle.loads(pickle.dumps(module)), module)
    assert fitted(pl.Trainer, lambda: module, lambda: data, callbacks=callbacks, max_epochs=1).global_step == 4
    again = fitted(sw.Trainer, lambda: module, lambda: data, callbacks=callbacks, max_epochs=1)
    assert again.callback_metrics["batches"] == 12


def test_the_modules_own_methods_work_during_and_after_a_run(capsys):
    class Busy(Model):
        def configure_callbacks(self):
            return theirs.ModelCheckpoint("own")

        def on_train_end(self):
            with self.trainer.profiler.profile("copying"):
                copies.extend([copy.deepcopy(self), type(self)()])
            self.print(self.device, self.dtype, self.logger.name)

    copies = []
    trainer = fitted(sw.Trainer, Busy, max_epochs=1, enable_progress_bar=True)
    module = trainer.lightning_module
    assert [type(each) for each in (*copies, module)] == [Busy] * 3
    assert module.trainer is trainer
    assert module.optimizers() is trainer.optimizers[0]
    assert pl.utilities.model_summary.summarize(module).out_sizes[1] == [2, 2]
    assert module.to_torchscript(method="trace")(torch.zeros(2, 4)).shape == (2, 2)
    module.print("afterwards")
    assert {"cpu torch.float32 lines", "afterwards"} <= set(capsys.readouterr().out.splitlines())
    trainer.test(datamodule=Data(), ckpt_path="best", verbose=False)
    assert [trainer.ckpt_path] == [each.best_model_path for each in trainer.checkpoint_callbacks]
    assert os.path.dirname(trainer.ckpt_path) == os.path.abspath("own")


def test_empty_hooks_of_lightnings_classes_are_not_subscribed():
    def look(trainer, _):
        names.extend(each.name for signal in trainer.bus.namespace for each in trainer.bus.subscribers(signal))

    names = []
    fitted(sw.Trainer, callbacks=[Counting(), theirs.LambdaCallback(on_train_start=look)], max_epochs=1)
    hooks = {name for name in names if ".on_" in name}
    assert hooks == {"Counting.on_train_batch_end", "LambdaCallback.on_train_start"}


def test_a_callback_hears_of_a_checkpoint_once_its_weights_are_loaded():
    first, biases = fitted(sw.Trainer, max_epochs=1), []
    look = theirs.LambdaCallback(on_load_checkpoint=lambda _, module, __: biases.append(module.head[1].bias.clone()))
    fitted(sw.Trainer, callbacks=[look], ckpt_path=first.checkpoint_callback.best_model_path, max_epochs=1)
    assert torch.equal(*biases, first.lightning_module.head[1].bias)


def test_a_subclass_of_model_checkpoint_is_heard():
    class Late(theirs.ModelCheckpoint):
        def on_train_epoch_end(self, trainer, pl_module):
            if trainer.current_epoch:
                super().on_train_epoch_end(trainer, pl_module)

        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            saved.append(os.path.basename(filepath))

    saved = []
    fitted(sw.Trainer, callbacks=[Late("own", "{epoch}", save_top_k=-1)])
    assert saved == sorted(os.listdir("own")) == ["epoch=1.ckpt", "epoch=2.ckpt"]


def test_only_a_logger_that_wants_checkpoints_is_waited_for():
    class Uploading(Lines):
        def after_save_checkpoint(self, checkpoint_callback):
            found.append(os.path.exists(checkpoint_callback.best_model_path))

    found, loggers = [], [Lines(), Uploading()]
    look = theirs.LambdaCallback(on_train_start=lambda *_: found.append(loggers[0].after_save_checkpoint))
    fitted(sw.Trainer, logger=loggers, callbacks=[look], max_epochs=1)
    assert found == [None, True]
    assert callable(loggers[0].after_save_checkpoint)


def test_on_exception_checkpoint_saves():
    fail = theirs.LambdaCallback(on_train_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fitted(sw.Trainer, callbacks=[theirs.OnExceptionCheckpoint("own"), fail])
    assert sw.load_checkpoint("own/on_exception.ckpt")["global_step"] == 4


def test_compiled_and_tuned_modules_are_taken():
    module = Model()
    trainer = sw.Trainer(max_epochs=1, logger=False, **QUIET)
    finder = Tuner(trainer).lr_find(module, datamodule=Data(), num_training=20, early_stop_threshold=None)
    assert module.hparams.lr == finder.suggestion()
    trainer.predict(torch.compile(module, backend="eager"), Data())
    assert type(trainer.lightning_module) is Model


def test_strategies_and_profilers_are_translated():
    ddp = pl.strategies.DDPStrategy(find_unused_parameters=True, bucket_cap_mb=5, start_method="spawn")
    trainer = sw.Trainer(strategy=ddp, devices=2, profiler=pl.profilers.SimpleProfiler("here", "times"), **QUIET)
    assert (trainer.strategy.name, trainer.world_size) == ("ddp_spawn", 2)
    assert (trainer.strategy.find_unused_parameters, trainer.strategy.options) == (True, {"bucket_cap_mb": 5})
    assert (type(trainer.profiler), trainer.profiler.filename) == (sw.profilers.SimpleProfiler, "times")
    assert fitted(sw.Trainer, strategy=pl.strategies.SingleDeviceStrategy(), max_epochs=1).global_step == 4


class Choosy(theirs.ModelCheckpoint):
    def check_monitor_top_k(self, trainer, current=None):
        return False


class Hesitant(theirs.EMAWeightAveraging):
    def on_train_batch_end(self, *args):
        pass


class Sharded(Model):
    def configure_sharded_model(self):
        pass


REFUSED = {
    "LearningRateFinder": lambda: {"callbacks": [theirs.LearningRateFinder()]},
    "DeviceStatsMonitor": lambda: {"callbacks": [theirs.DeviceStatsMonitor()]},
    "Choosy overrides check_monitor_top_k": lambda: {"callbacks": [Choosy()]},
    "Hesitant overrides on_train_batch_end": lambda: {"callbacks": [Hesitant()]},
    "save_on_exception": lambda: {"callbacks": [theirs.ModelCheckpoint(save_on_exception=True)]},
    "holds a ModelCheckpoint": lambda: {"callbacks": [theirs.ModelCheckpoint()], "enable_checkpointing": False},
    "FSDPStrategy": lambda: {"strategy": pl.strategies.FSDPStrategy()},
    "ddp_comm_hook": lambda: {"strategy": pl.strategies.DDPStrategy(ddp_comm_hook=print)},
    "PyTorchProfiler": lambda: {"profiler": pl.profilers.PyTorchProfiler()},
    "AsyncCheckpointIO": lambda: {"plugins": [pl.plugins.AsyncCheckpointIO()]},
    "sequential": lambda: {"data": lambda: CombinedLoader([loader()], "sequential")},
    "configure_sharded_model": lambda: {"module": Sharded},
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_by_name(name):
    module = Model()
    with pytest.raises(sw.MisconfigurationException, match=name):
        fitted(sw.Trainer, **{"module": lambda: module, **REFUSED[name]()})
    assert type(module) is Model


def test_a_trainer_without_lightnings_objects_subscribes_nothing_for_them():
    from tests.interop.test_checkpoints import Ours

    trainer = fitted(sw.Trainer, Ours, loader, logger=False, max_epochs=1)
    handlers = [each.handler for signal in trainer.bus.namespace for each in trainer.bus.subscribers(signal)]
    assert not [each for each in handlers if "interop" in getattr(each, "__module__", "")]


SCRIPT = """
import sys, torch, stepwell as sw

class Model(sw.Module):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        self.log("loss", 1.0)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = sw.Trainer(max_epochs=1, logger=False)
trainer.fit(Model(), [torch.ones(1, 1)])
Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
print(sorted({"lightning", "pytorch_lightning"} & sys.modules.keys()))
"""


def last_line_of(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_lightning_is_not_imported_unless_the_user_has():
    assert last_line_of(SCRIPT) == "[]"


def test_the_package_pytorch_lightning_will_do_too():
    import pytorch_lightning as old

    class Old(old.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.layer(batch[0]).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    savers = [old.callbacks.ModelCheckpoint(monitor="loss") for _ in range(2)]
    ours = fitted(sw.Trainer, Old, loader, callbacks=[savers[0]], logger=old.loggers.CSVLogger("logs"))
    fitted(old.Trainer, Old, loader, callbacks=[savers[1]], logger=False)
    assert ours.checkpoint_callback is savers[0]
    assert_same_weights(*(Old.load_from_checkpoint(each.best_model_path) for each in savers))
