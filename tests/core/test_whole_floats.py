"""A count may be written as a float, such as 1e4."""

import pytest

import stepwell as sw
from stepwell.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint, WeightAveraging
from stepwell.distributed import FSDP
from tests.core.test_odd_optimization import BATCHES, Table, trainer


class Validated(Table):
    def validation_step(self, batch, batch_idx):
        self.log("val", 1.0)


def happenings(number, folder):
    callbacks = [
        EarlyStopping("val", patience=number(3)),
        WeightAveraging(update_every_n_steps=number(2)),
        GradientAccumulationScheduler({number(1): number(2)}),
        ModelCheckpoint(folder, every_n_train_steps=number(2), save_top_k=number(-1)),
    ]
    counts = {"max_steps": 10, "max_epochs": 5, "min_steps": 2, "num_sanity_val_steps": 1, "log_every_n_steps": 2}
    counts.update(limit_train_batches=3, limit_val_batches=1000, val_check_interval=2)
    run = trainer(callbacks=callbacks, enable_checkpointing=True, **{key: number(n) for key, n in counts.items()})
    heard = []
    run.on("*_batch.completed", lambda event: heard.append((event.name, run.global_step)), durable=True)
    run.fit(Validated(), BATCHES, BATCHES)
    return heard, sorted(each.name for each in folder.iterdir()), [each.state_key for each in callbacks]


def test_a_run_with_floats_is_the_run_with_ints(tmp_path):
    assert happenings(float, tmp_path / "floats") == happenings(int, tmp_path / "ints")


def test_one_stays_all_where_a_fraction_is_allowed():
    run = trainer(limit_train_batches=1.0, max_epochs=1.0)
    run.fit(Table(), BATCHES)
    assert run.global_step == 4


def test_sizes_may_be_floats():
    assert repr(FSDP(shard=1e6).shard) == "1000000"


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 1e-4])
def test_another_float_is_no_count(value):
    with pytest.raises(sw.MisconfigurationException, match=f"max_steps={value}"):
        trainer(max_steps=value)
