"""Combinations that could train wrongly without anybody noticing."""

import pytest

import stepwell as sw
from tests.core.parts import Several, bare, listen, validating
from tests.models import Boom, Regressor, boom, loader


def test_frequencies_with_accumulation_are_refused():
    class Alternating(Several):
        def configure_optimizers(self):
            return [{"optimizer": each, "frequency": 1} for each in super().configure_optimizers()]

    with pytest.raises(sw.MisconfigurationException, match="accumulate_grad_batches=2"):
        bare(accumulate_grad_batches=2).fit(Alternating(2))


def test_persistent_workers_cannot_serve_a_validation_in_the_middle_of_their_epoch():
    shared = loader(num_workers=1, persistent_workers=True)
    with pytest.raises(sw.MisconfigurationException, match="persistent"):
        validating(val_check_interval=2).fit(Regressor(), shared, shared)


def test_another_module_does_not_inherit_half_a_batch():
    runtime = bare()
    runtime.on("optimizer_step.ready", boom, every=3, once=True)
    with pytest.raises(Boom):
        runtime.fit(Several(3))
    turns = listen(runtime, "optimizer_step.completed", lambda event: event.optimizer_idx)
    runtime.fit(Several(2))
    assert turns == [0, 1] * 4


def test_a_fraction_that_leaves_no_batch_is_reported(caplog):
    runtime = bare(limit_train_batches=0.1)
    runtime.fit(Regressor())
    assert runtime.state.finished
    assert "limit_train_batches=0.1" in caplog.text


def test_a_failed_evaluation_starts_from_its_beginning_next_time():
    runtime = bare()
    runtime.on("test_batch.started", boom, every=2, once=True)
    with pytest.raises(Boom):
        runtime.test(Regressor())
    seen = listen(runtime, "test_batch.completed", lambda event: event.batch_idx)
    runtime.test(Regressor())
    assert seen == [0, 1]
