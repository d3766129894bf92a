"""Metrics, callbacks and loggers on two and on three ranks. One launch of each size runs all the scenarios."""

import csv
from pathlib import Path

import pytest

from tests.distributed import logging_ranks as scenarios
from tests.distributed.ranks import results_of

ON_BOTH = [scenarios.synced, scenarios.uneven, scenarios.decisions, scenarios.resumed, scenarios.predicted]
ON_TWO = [scenarios.exchanges, scenarios.clocks, scenarios.step_plateau, scenarios.writing, scenarios.two_nodes]


def launch(folders, size, wanted):
    ranks = results_of(scenarios.run_all, size, str(folders.mktemp("ranks")), wanted)
    return {name: [each[name] for each in ranks] for name in ranks[0]}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return launch(tmp_path_factory, 2, [*ON_BOTH, *ON_TWO, scenarios.refusals])


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return launch(tmp_path_factory, 3, ON_BOTH)


@pytest.fixture(params=["two", "three"])
def job(request):
    return request.getfixturevalue(request.param)


def close_to(values):
    return pytest.approx(values, rel=1e-6)


def test_synced_values_are_those_of_one_process_when_sizes_do_not_divide(job, tmp_path):
    one = scenarios.synced(tmp_path)
    for rank in job["synced"]:
        assert rank["fitted"] == close_to(one["fitted"])
        assert rank["seen"] == close_to(one["seen"])
        assert rank["results"] == [close_to(each) for each in one["results"]]
    first, *others = (rank["lines"] for rank in job["synced"])
    assert first == [(step, close_to(line)) for step, line in one["lines"]]
    assert not any(others)


def test_a_name_is_reduced_over_the_ranks_that_log_it(job):
    size = len(job["uneven"])
    for rank, (metrics, _) in enumerate(job["uneven"]):
        assert metrics["own_epoch"] == rank
        assert (metrics["others_step"], metrics["others_epoch"]) == (size / 2 + 20, size / 2 + 10)
        assert [metrics[f"rank {each}"] for each in range(size)] == list(range(size))
        assert metrics.get("first_epoch") == (None if rank else 7)
    assert job["uneven"][0][1] == [size / 2 + 10 * step for step in range(3)]


def test_more_steps_take_no_more_exchanges(two):
    for short, long in two["exchanges"]:
        assert 0 < short == long


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_metric_objects_give_the_values_of_one_process(size, tmp_path):
    ranks = results_of(scenarios.metric_objects, size, tmp_path)
    assert ranks == [[pytest.approx(each, rel=1e-5, nan_ok=True) for each in scenarios.metric_objects(tmp_path)]] * size


def test_decisions_follow_the_lowest_rank_that_has_the_value(job):
    files = ["epoch=1-score=0.25-last=1.0.ckpt", "epoch=2-score=0.75-last=2.0.ckpt", "last.ckpt"]
    expected = {"epoch": 3, "best": files[0], "files": files, "found": [True, True], "rate": 0.025}
    outcomes, hints = zip(*job["decisions"], strict=True)
    assert all(outcome == expected for outcome in outcomes)
    assert [hint.split()[0] for hint in hints[0]] == ["ReduceLROnPlateau", "EarlyStopping", "ModelCheckpoint"]
    assert not any(hints[1:])


def test_a_plateau_scheduler_gets_a_step_value_that_is_reduced(two, tmp_path):
    assert two["step_plateau"] == [close_to(scenarios.step_plateau(tmp_path))] * 2


def test_one_ranks_clock_makes_all_save_or_stop(two):
    (path, exists, steps), other = two["clocks"]
    assert other == (path, exists, steps)
    assert exists
    assert steps < 4


def test_a_resume_has_the_metrics_best_files_and_log_of_an_unbroken_run(job):
    for whole, stopped_at, resumed in job["resumed"]:
        assert stopped_at == 6
        assert resumed == whole == job["resumed"][0][0]
        assert (len(whole["best"]), whole["log_dir"]) == (2, "lightning_logs/version_0")


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_so_has_a_resume_after_one_rank_failed(size, tmp_path):
    within = ["forward.processed", "train_batch.processed", "train_batch.completed"]
    at_the_end = [
        "validation_batch.processed",
        "validation.processed",
        "train_epoch.processed",
        "train_epoch.completed",
    ]
    failures = [(signal, 6) for signal in within] + [(signal, 8) for signal in at_the_end]
    for whole, *resumed in results_of(scenarios.resumed, size, tmp_path, failures):
        assert resumed == [whole] * len(failures)


@pytest.mark.slow
def test_tensorboard_has_one_version_with_one_event_file(tmp_path):
    folders = results_of(scenarios.tensorboard, 2, tmp_path)
    (folder,) = (tmp_path / "lightning_logs").iterdir()
    assert folders == [str(folder)] * 2
    assert len(list(folder.glob("events.*"))) == 1


def test_only_rank_zero_writes_and_prints(two):
    first, second = two["writing"]
    (folder,) = Path(first["root"], "lightning_logs").iterdir()
    assert first["folders"] == second["folders"] == {str(folder)}
    with open(folder / "metrics.csv") as file:
        assert [(row["direct"], row["table"]) for row in csv.DictReader(file)] == [("0", ""), ("", "0")]
    assert (folder / "hparams.yaml").read_text() == "early: 1\n"
    assert sorted(each.name for each in folder.glob("*.txt")) == ["fit-times-0.txt", "fit-times-1.txt"]
    assert all(text in first["printed"] for text in ("Hello", "parameters", "Epoch 0"))
    assert "Starting afresh" in first["records"]
    assert second["printed"] == second["records"] == ""


def test_data_is_prepared_once_and_leaves_the_ranks_generators_alike(two):
    first, second = (rank["prepared"] for rank in two["writing"])
    assert first == second
    assert first[0] == "0"


def test_data_is_prepared_on_each_node_unless_its_owner_says_once(two):
    assert two["two_nodes"] == [["each node", "once"], ["each node"]]


def test_a_prediction_writer_gets_each_sample_once_with_its_index(job):
    for loader, samples in enumerate((13, 1, 7)):
        pairs = sorted(pair for rank in job["predicted"] for pair in rank[loader])
        assert pairs == [(index, index**2) for index in range(samples)]


def test_what_cannot_work_is_refused_on_all_ranks(two):
    for finder, clash in two["refusals"]:
        assert "devices=1" in finder
        assert "'x' is logged with reduce_fx='sum' on rank 1" in clash
