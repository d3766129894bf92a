"""A job that goes on with another number of ranks has each sample of the epoch once."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.data.test_other_batch_sizes import LOADERS, SAMPLES, Chunks, fit
from tests.distributed import elastic
from tests.distributed.ranks import ddp_flags, rank, results_of, run_ranks


def check_the_job(folder, ranks_left):
    """Its weights are those of a hand-written loop over the steps that count, and these have each sample once."""
    steps = {}
    for size in (ranks_left + 1, ranks_left):  # The later job repeats the steps after the last checkpoint.
        own = {}
        for path in Path(folder).glob(f"samples.{size}.*"):
            for step, epoch, samples in map(json.loads, path.read_text().splitlines()):
                own.setdefault(step, (epoch, []))[1].append(samples)
        steps.update(own)
    assert min(own) == 2
    weight = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimizer, seen = torch.optim.SGD([weight], lr=elastic.RATE, momentum=0.5), {}
    for epoch, batches in (steps[step] for step in range(len(steps))):
        optimizer.zero_grad()
        torch.stack([elastic.loss_of(weight, samples) for samples in batches]).mean().backward()
        optimizer.step()
        seen.setdefault(epoch, []).extend(sample for samples in batches for sample in samples)
    assert [sorted(each) for each in seen.values()] == elastic.EPOCHS * [list(range(elastic.SAMPLES))]
    for each in range(ranks_left):
        torch.testing.assert_close(torch.load(f"{folder}/weight.{each}"), weight.detach(), rtol=0, atol=1e-12)


def test_a_job_that_loses_a_rank_goes_on_with_the_other():
    first, second = run_ranks(elastic.train, 2, "run", 3)
    assert second.kind == "killed" and "Rank 1 is gone" in first.message
    with pytest.warns(UserWarning, match="the number of processes was 2 and is now 1"):
        elastic.train("run")
    check_the_job("run", 1)


@pytest.mark.slow
def test_torchrun_goes_on_without_a_machine():
    # The store is served here, since the machine that is lost could otherwise be its host.
    store = torch.distributed.TCPStore("127.0.0.1", 0, None, True)
    options = "is_host=0,last_call_timeout=20"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--nproc-per-node=1", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-id=job", f"--rdzv-conf={options}", elastic.__file__, "run"]
    with open("output", "w") as output:
        machines = [subprocess.Popen(torchrun, stdout=output, stderr=output) for _ in range(3)]
    try:
        codes = sorted(each.wait(280) for each in machines)
    finally:
        for each in machines:
            each.terminate()
    assert codes == [-9, 0, 0], Path("output").read_text()
    check_the_job("run", 2)


def loader_of(name, size, world_size):
    if name == "distributed sampler" and world_size > 1:
        return DataLoader(SAMPLES, size, sampler=DistributedSampler(SAMPLES, world_size, rank()))
    if name == "own batches":
        return DataLoader(SAMPLES, batch_sampler=Chunks(2))
    return LOADERS.get(name, LOADERS["shuffled"])(size)


def go_on(names, size, world_size, stop):
    found = {}
    for name in names:
        flags = {"max_epochs": 1, "default_root_dir": name, **(ddp_flags() if world_size > 1 else {})}
        trainer = fit(lambda name=name: loader_of(name, size, world_size), seen := {}, stop, seed=size, **flags)
        assert not trainer.heard, trainer.heard
        found[name] = seen[0]
    return found


def seen_through(names, *stages):
    """Each stage is a batch size, a number of ranks, and the batch at which it fails."""
    parts = []
    for stage in stages:
        parts += results_of(go_on, stage[1], names, *stage, timeout=240) if stage[1] > 1 else [go_on(names, *stage)]
    return {name: sorted(sample for part in parts for sample in part[name]) for name in names}


@pytest.mark.slow
def test_one_process_hands_over_to_two_and_those_back_to_one():
    names = ["shuffled", "seeded"]
    assert seen_through(names, (3, 1, 1), (2, 2, 2), (5, 1, None)) == dict.fromkeys(names, SAMPLES)


@pytest.mark.slow
def test_two_ranks_hand_over_to_three_with_any_sampler():
    names = [name for name in LOADERS if "workers" not in name] + ["distributed sampler", "own batches"]
    assert seen_through(names, (2, 2, 3), (3, 3, None)) == dict.fromkeys(names, SAMPLES)
