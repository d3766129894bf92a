import pytest

import stepwell as sw
from stepwell.callbacks import GradientAccumulationScheduler
from tests.callbacks.helpers import Scored, fail_at, trainer, weights
from tests.models import Boom


def make(**flags):
    return trainer(GradientAccumulationScheduler({1: 4, 2: 2}), max_epochs=4, **flags)


def test_each_epoch_accumulates_as_scheduled():
    run, seen, estimates = make(), [], []
    run.on("configure_optimizers.started", lambda event: estimates.append(run.estimated_stepping_batches))
    run.on("train_epoch.processed", lambda event: seen.append((run.accumulate_grad_batches, run.global_step)))
    run.fit(Scored())
    assert seen == [(1, 4), (4, 5), (2, 7), (2, 9)]
    assert (estimates, run.accumulate_grad_batches) == ([9], 1)


def test_a_resume_inside_a_window_is_exact():
    trainer(max_epochs=4, accumulate_grad_batches={1: 4, 2: 2}).fit(whole := Scored())
    with pytest.raises(Boom):
        fail_at(make(auto_save=True), "train_batch.started", 7).fit(Scored())
    make().fit(resumed := Scored(), ckpt_path=".pl_auto_save.ckpt")
    assert weights(resumed) == weights(whole)


@pytest.mark.parametrize("scheduling", [3, {}, {-1: 2}, {0: 0}, {0: 1.5}])
def test_a_bad_schedule_is_refused(scheduling):
    with pytest.raises(sw.MisconfigurationException, match="Give"):
        GradientAccumulationScheduler(scheduling)


def test_it_is_refused_beside_the_flag_and_under_manual_optimization():
    with pytest.raises(sw.MisconfigurationException, match="accumulate_grad_batches=2"):
        make(accumulate_grad_batches=2).fit(Scored())
    (module := Scored()).automatic_optimization = False
    with pytest.raises(sw.MisconfigurationException, match="manual"):
        make().fit(module)
