"""What Lightning's trainer gains from the runtime. The answer is always that of an unbroken run under Lightning."""

import os
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from stepwell.checkpoints import Checkpoints
from stepwell.lightning.unified import Trainer
from tests.lightning.project import IGNORE_ADVICE, SETTINGS, Net, build, outcome

pytestmark = [pytest.mark.filterwarnings("error:Resuming from"), pytest.mark.filterwarnings(IGNORE_ADVICE)][::-1]


def unbroken(setting):
    trainer, module = build(pl.Trainer, setting)
    trainer.fit(module)
    return outcome(trainer, module)


def resumed(setting, point):
    trainer, module = build(Trainer, setting)
    torch.manual_seed(1)
    trainer.fit(module, ckpt_path=point)
    return outcome(trainer, module)


def points_at(setting, *patterns):
    trainer, module = build(Trainer, setting)
    points = []

    def capture(event):
        if not trainer.sanity_checking:
            points.append((event.name, trainer.capture()))

    for pattern in patterns:
        trainer.on(pattern, capture)
    trainer.fit(module)
    return points


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_point_in_mid_epoch_resumes_to_the_same_bits(setting):
    assert resumed(setting, points_at(setting, "train_batch.completed")[4][1]) == unbroken(setting)


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_point_from_any_signal_resumes_to_the_same_bits(setting):
    wanted = unbroken(setting)
    machines = ("train*", "validation*", "fetch.*", "forward.*", "backward.*", "closure.*", "optimizer*", "scheduler*")
    points = points_at(setting, *machines)
    step = int(os.environ.get("EVERY_POINT", "7"))
    wrong = []
    for at, (name, point) in list(enumerate(points))[::step]:
        if not point.load().checkpoint["position"]["torn"] and resumed(setting, point) != wanted:
            wrong.append((at, name))
    assert not wrong


def test_sigterm_ends_the_batch_and_a_saved_file_resumes_exactly(tmp_path):
    trainer, module = build(Trainer, "accumulating")
    trainer.on("forward.started", lambda _: trainer.current_epoch == 1 and os.kill(os.getpid(), signal.SIGTERM))
    trainer.on("teardown.ready", lambda _: trainer.runtime.find_plugin(Checkpoints).save(tmp_path / "state.ckpt"))
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SIGTERMException) as raised:
        trainer.fit(module)
    assert (raised.value.code, signal.getsignal(signal.SIGTERM)) == (143, before)
    trainer, module = build(Trainer, "accumulating")
    trainer.runtime.find_plugin(Checkpoints).resume_from = tmp_path / "state.ckpt"
    trainer.fit(module)
    assert outcome(trainer, module) == unbroken("accumulating")


def test_the_next_fit_goes_on_from_a_suspension():
    trainer, module = build(Trainer, "plain")
    trainer.on("train_batch.completed", lambda _: trainer.suspend(), every=6, once=True)
    trainer.fit(module)
    assert trainer.global_step == 6
    trainer.fit(module)
    assert outcome(trainer, module) == unbroken("plain")


@pytest.mark.parametrize("setting", ["plain", "stream", "reloading"])
def test_a_rewind_across_epochs_repeats_the_same_run(setting):
    trainer, module = build(Trainer, setting)
    points = []
    trainer.on("train_batch.completed", lambda _: points.append(trainer.capture()))
    trainer.on("train_batch.completed", lambda _: trainer.rewind(points[1]), every=9, once=True)
    trainer.fit(module)
    assert len(points) == trainer.global_step + 7
    assert outcome(trainer, module) == unbroken(setting)


def test_a_failed_batch_is_undone_and_tried_again():
    trainer, module = build(Trainer, "plain")
    trainer.on("backward.processed", lambda _: 1 / 0, every=6, once=True)
    trainer.on("train_batch.failed", lambda _: trainer.rewind())
    trainer.fit(module)
    assert outcome(trainer, module) == unbroken("plain")


def test_a_batch_that_cannot_be_loaded_can_be_skipped():
    def collate(rows):
        return torch.randn(2, 3) / (1 / abs(rows[0] - 1))

    trainer, module = build(Trainer, "plain", max_epochs=1)
    trainer.on("load_error", lambda event: trainer.skip_batch(0, event.batch_idx))
    trainer.fit(module, torch.utils.data.DataLoader(range(4), collate_fn=collate))
    assert (trainer.skipped_batches, trainer.global_step) == ([(0, 1)], 3)


@pytest.mark.parametrize(("window", "steps"), [(1, 3), (2, 2)])
def test_a_skipped_batch_is_fetched_and_not_trained_on(window, steps):
    class Noting(Net):
        def training_step(self, batch, batch_idx):
            trained.append(batch_idx)
            return super().training_step(batch, batch_idx)

    trained, skipped = [], []
    trainer, _ = build(Trainer, "plain", max_epochs=1, accumulate_grad_batches=window)
    trainer.on("skip.started", lambda event: skipped.append(len(event.sample_indices)))
    trainer.skip_batch(0, 1)
    trainer.fit(Noting())
    assert (trained, skipped, trainer.global_step) == ([0, 2, 3], [2], steps)
