import logging
import math

import pytest

import stepwell as sw
from stepwell.callbacks import EarlyStopping, ModelCheckpoint
from tests.callbacks.helpers import Scored, fail_at, trainer
from tests.models import Boom

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("scores", "options", "epochs", "best"),
    [
        ([3, 2, 2, 2, 2, 1], {}, 5, 2),
        ([3, 4, 2, 4, 4, 1], {"patience": 2}, 5, 2),
        ([3, 2, 2, 1], {"patience": 0}, 3, 2),
        ([1, 2, 1, 3], {"patience": 1, "mode": "max"}, 3, 2),
        ([3, 2.75, 2.5, 0], {"patience": 2, "min_delta": 0.5}, 3, 3),
        ([3, NAN, 1], {}, 2, 3),
        ([3, -INF, 1], {}, 2, 3),
        ([NAN, -INF, 2, 1], {"check_finite": False, "stopping_threshold": 0}, 4, 1),
        ([3, 2, 1, 0], {"stopping_threshold": 2}, 3, 1),
        ([3, 2, 1, 4], {"divergence_threshold": 2, "mode": "max"}, 3, 3),
    ],
)
def test_it_stops_where_the_scores_say(scores, options, epochs, best):
    run = trainer(stopper := EarlyStopping("score", **options), max_epochs=len(scores))
    run.fit(Scored(scores))
    assert (run.global_step, stopper.best_score) == (4 * epochs, best)
    assert stopper.stopped_epoch == (epochs - 1 if epochs < len(scores) else 0)


@pytest.mark.parametrize(("at_epoch_end", "steps"), [(None, 6), (False, 6), (True, 12)])
def test_it_checks_after_each_validation_unless_told_to_wait_for_the_epoch(at_epoch_end, steps):
    stopper = EarlyStopping("score", patience=2, check_on_train_epoch_end=at_epoch_end)
    (run := trainer(stopper, max_epochs=9, val_check_interval=2)).fit(Scored())
    assert (run.global_step, stopper.wait_count) == (steps, 2)


def test_epochs_without_a_validation_use_up_no_patience():
    (run := trainer(EarlyStopping("score", patience=1), max_epochs=9, check_val_every_n_epoch=2)).fit(Scored())
    assert run.global_step == 16


@pytest.mark.parametrize("limit_val_batches", [0, 1])
def test_it_can_watch_a_metric_of_the_training_epoch(limit_val_batches):
    class Flat(Scored):
        def training_step(self, batch, batch_idx):
            self.log("flat", 1.0, on_step=False, on_epoch=True)
            return self.loss(batch)

    (run := trainer(EarlyStopping("flat", patience=1), max_epochs=9, limit_val_batches=limit_val_batches)).fit(Flat())
    assert run.global_step == 8


def test_the_stop_waits_for_min_epochs(caplog):
    with caplog.at_level(logging.INFO, "stepwell"):
        (run := trainer(EarlyStopping("score", patience=1, verbose=True), min_epochs=4, max_epochs=9)).fit(Scored())
    assert run.global_step == 16
    assert "hasn't improved on 1 in 1 checks" in caplog.text


def test_a_missing_metric_is_an_error_or_if_not_strict_a_warning():
    with pytest.raises(RuntimeError, match=r"'scor'.*\['score'\]"):
        trainer(EarlyStopping("scor"), max_epochs=2).fit(Scored())
    with pytest.warns(RuntimeWarning, match="'scor'"):
        (run := trainer(EarlyStopping("scor", patience=0, strict=False), max_epochs=2)).fit(Scored())
    assert run.global_step == 8


def test_only_the_validations_of_a_fit_count():
    trainer(stopper := EarlyStopping("score")).validate(Scored(), verbose=False)
    assert stopper.best_score == INF


def test_one_that_is_used_for_a_second_training_starts_afresh():
    trainer(stopper := EarlyStopping("score", patience=1), max_epochs=3).fit(Scored([0, 0, 0]))
    (run := trainer(stopper, max_epochs=3)).fit(Scored([3, 2, 1]))
    assert (run.global_step, stopper.best_score) == (12, 1)


@pytest.mark.parametrize("order", [sw.Order.USER, sw.Order.REPORT])
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("signal", ["validation.processed", "validation.completed"])
def test_no_check_is_lost_or_doubled_by_a_resume(signal, count, order):
    def make():
        return trainer(EarlyStopping("score", patience=2), max_epochs=9, val_check_interval=2, auto_save=True)

    with pytest.raises(Boom):
        fail_at(make(), signal, count, order=order).fit(Scored())
    (run := make()).fit(Scored(), ckpt_path=".pl_auto_save.ckpt")
    assert (run.global_step, run.early_stopping_callback.wait_count) == (6, 2)


@pytest.mark.parametrize(("interval", "patience", "steps"), [(4, 2, 12), (4, 3, 16), (2, 2, 6), (2, 3, 8)])
def test_a_stopped_run_stays_stopped_unless_it_gets_more_patience(interval, patience, steps):
    def make(patience):
        callbacks = EarlyStopping("score", patience=patience), ModelCheckpoint("out")
        return trainer(*callbacks, max_epochs=9, val_check_interval=interval)

    make(2).fit(Scored())
    (run := make(patience)).fit(Scored(), ckpt_path="last")
    assert run.global_step == steps


@pytest.mark.parametrize(
    "options", [{"monitor": None}, {"mode": "up"}, {"patience": -1}, {"min_delta": "1"}, {"stopping_threshold": NAN}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(options))):
        EarlyStopping(**{"monitor": "score", **options})
