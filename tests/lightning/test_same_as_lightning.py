"""Each run is made twice, by Lightning's trainer and by ours."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner

from stepwell.lightning.unified import Trainer
from tests.lightning.project import IGNORE_ADVICE, SETTINGS, Recorder, Rows, build, outcome

pytestmark = pytest.mark.filterwarnings(IGNORE_ADVICE)


def same(run):
    theirs, ours = run(pl.Trainer), run(Trainer)
    for their_part, our_part in zip(theirs, ours, strict=True):
        assert our_part == their_part


@pytest.mark.parametrize("setting", SETTINGS)
def test_fit_has_the_same_hooks_counters_logs_and_bits(setting):
    def run(kind):
        trainer, module = build(kind, setting, callbacks=[recorder := Recorder()], logger=Rows())
        trainer.fit(module)
        return recorder.heard, trainer.logger.rows, outcome(trainer, module)

    same(run)


def test_the_other_calls_and_a_second_fit_give_the_same():
    def run(kind):
        trainer, module = build(kind, "plain", callbacks=[recorder := Recorder()], logger=Rows(), max_epochs=1)
        trainer.fit(module)
        results = [trainer.validate(module, verbose=False), trainer.test(module, verbose=False)]
        results.append(torch.cat(trainer.predict(module)).tolist())
        trainer.fit_loop.max_epochs = 2
        trainer.fit(module)
        return recorder.heard, results, trainer.logger.rows, outcome(trainer, module)

    same(run)


@pytest.mark.parametrize("every", [None, 3, 4])
def test_checkpoints_are_lightnings_and_resume_as_under_lightning(tmp_path, every):
    def run(kind):
        saver = ModelCheckpoint(str(tmp_path / "saved"), every_n_train_steps=every)
        trainer, module = build(kind, "plain", callbacks=[saver], enable_checkpointing=True, max_epochs=1)
        trainer.fit(module)
        saved = repr(torch.load(saver.best_model_path, weights_only=True))
        trainer, module = build(kind, "plain", callbacks=[recorder := Recorder()], logger=Rows())
        trainer.fit(module, ckpt_path=saver.best_model_path)
        saver._fs.rm(saver.best_model_path)
        return saved, recorder.heard, trainer.logger.rows, outcome(trainer, module)

    same(run)


@pytest.mark.parametrize(
    "callback",
    [lambda: EarlyStopping("val_loss", patience=0, min_delta=9), lambda: StochasticWeightAveraging(0.01, 1)],
    ids=["stopping", "averaging"],
)
def test_callbacks_that_steer_the_loops_do_the_same(callback):
    def run(kind):
        trainer, module = build(kind, "plain", callbacks=[callback(), recorder := Recorder()])
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
        trainer.fit(module)
        return recorder.heard, outcome(trainer, module)

    same(run)


def test_the_tuner_finds_the_same_and_leaves_the_same_fit():
    def run(kind):
        trainer, module = build(kind, "plain", max_epochs=2)
        found = Tuner(trainer).lr_find(module, num_training=6, update_attr=False)
        trainer.fit(module)
        return found.results, outcome(trainer, module)

    same(run)


def test_a_profiler_times_the_same_calls():
    def run(kind):
        trainer, module = build(kind, "plain", profiler="simple", max_epochs=1)
        trainer.fit(module)
        return [{name: len(times) for name, times in trainer.profiler.recorded_durations.items()}]

    same(run)
