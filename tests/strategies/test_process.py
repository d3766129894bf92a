import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

import stepwell as sw


def draw(_=None):
    return random.random(), float(numpy.random.rand()), torch.rand(()).item()


def test_the_seed_is_that_of_all_three_libraries():
    assert sw.seed_everything(7) == 7
    own = torch.rand((), generator=torch.Generator().manual_seed(7)).item()
    assert draw() == (random.Random(7).random(), numpy.random.RandomState(7).rand(), own)


def test_without_a_seed_the_environment_decides(monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    assert sw.seed_everything() == 0
    monkeypatch.setenv("PL_GLOBAL_SEED", "12")
    assert sw.seed_everything() == torch.initial_seed() == 12


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, "many", True])
def test_a_seed_that_a_library_would_reject_is_refused(seed):
    with pytest.raises(sw.MisconfigurationException, match="seed="):
        sw.seed_everything(seed)


def test_workers_draw_apart_and_alike_in_each_run():
    def run():
        sw.seed_everything(3, workers=True)
        return [number for batch in DataLoader(range(2), num_workers=2, collate_fn=draw) for number in batch]

    first = run()
    assert first == run() and len(set(first)) == 6


@pytest.mark.parametrize(("rank", "expected"), [(None, 5), ("0", 5), ("1", "skipped")])
def test_rank_zero_only_runs_in_the_first_process(monkeypatch, rank, expected):
    for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    if rank is not None:
        monkeypatch.setenv("RANK", rank)
    assert sw.rank_zero_only(lambda a, b: a + b, default="skipped")(2, b=3) == expected
