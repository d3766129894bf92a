import csv
import time
from itertools import accumulate

import pytest
import torch

import stepwell as sw
from stepwell.callbacks import Throughput
from stepwell.loggers import CSVLogger
from tests.core.optim.test_loss_weight import LENGTHS, Tokens, batches
from tests.models import Boom, Regressor, fail_at, quiet_trainer


def test_it_logs_counts_and_rates_of_at_most_what_the_steps_allow():
    trainer = quiet_trainer(max_epochs=1, logger=CSVLogger("."), log_every_n_steps=1, callbacks=Throughput())
    trainer.on("forward.started", lambda _: time.sleep(0.01))
    trainer.fit(Tokens(), batches(4))
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        rows = [{key: float(value) for key, value in row.items()} for row in csv.DictReader(file)]
    tokens = [sum(LENGTHS[start : start + 4]) for start in (0, 4, 8)]
    assert [(row["step"], row["samples"]) for row in rows] == [(0, 4), (1, 8), (2, 12)]
    assert [row["tokens"] for row in rows] == list(accumulate(tokens))
    assert [row["tokens_per_second"] / row["samples_per_second"] * 4 for row in rows] == pytest.approx(tokens)
    assert all(0 < row["samples_per_second"] <= 400 for row in rows)


def test_a_budget_ends_training_with_the_update_that_reaches_it_also_across_resumes():
    def fit(root, budget=55.0, failing=None):
        module, counter = Tokens(), Throughput(budget)
        trainer = quiet_trainer(max_epochs=9, accumulate_grad_batches=2, callbacks=counter, default_root_dir=root)
        (trainer if failing is None else fail_at(trainer, failing)).fit(module, batches(), ckpt_path="auto")
        return module.layers[0].weight, trainer.global_step, counter.tokens

    weight, *counts = fit("unbroken")
    assert counts == [4, sum(LENGTHS) + sum(LENGTHS[:4])]
    with pytest.raises(Boom):
        fit("broken", failing=2)
    for _ in range(2):  # The second time, there is nothing left to do.
        resumed, *found = fit("broken")
        assert found == counts and torch.equal(resumed, weight)
    assert fit("broken", budget=60)[1] == 5


@pytest.mark.parametrize(("budget", "epochs", "advice"), [(20, -1, "max_tokens"), (1000, 1, "raise max_epochs")])
def test_a_finished_run_names_the_limit_that_ended_it(budget, epochs, advice, caplog):
    caplog.set_level("INFO", "stepwell")
    for _ in range(2):
        trainer = quiet_trainer(max_epochs=epochs, callbacks=Throughput(budget), enable_checkpointing=True)
        trainer.fit(Tokens(), batches(), ckpt_path="auto")
    (said,) = (each for each in caplog.messages if "nothing was trained" in each)
    assert advice in said


def test_tokens_can_be_counted_from_the_batch():
    counter = Throughput(20, tokens=lambda batch: batch[0].numel(), samples=lambda batch: 1)
    quiet_trainer(callbacks=counter).fit(Regressor())
    assert (counter.samples, counter.tokens) == (3, 24)


def test_a_budget_with_nothing_to_count_is_refused():
    with pytest.raises(sw.MisconfigurationException, match=r"no tokens to count.*loss_weight"):
        quiet_trainer(callbacks=Throughput(20)).fit(Regressor())


@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"max_tokens": "1B"}, {"max_tokens": 2.5}, {"tokens": 512}])
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(sw.MisconfigurationException, match=f"{next(iter(options))}="):
        Throughput(**options)
