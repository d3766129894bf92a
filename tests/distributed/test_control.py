"""Commands from Python, given to one of several real ranks."""

import random
import time
from functools import partial

import pytest
import torch

import stepwell as sw
from stepwell.control import RunEnded
from tests.distributed.ranks import results_of
from tests.models import Regressor, loader, quiet_trainer


class Noisy(Regressor):
    def training_step(self, batch, batch_idx):
        return self.loss((torch.nn.functional.dropout(batch[0]), batch[1]))


def fresh(strategy, world_size, **flags):
    torch.manual_seed(0)
    flags = {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_checkpointing": False, **flags}
    return quiet_trainer(strategy=strategy, devices=world_size, **flags), Noisy()


def data(world_size):
    # The ranks' shares of the validation differ by a batch.
    return loader(8 * world_size, shuffle=True), loader(2 * world_size + 1, batch_size=1)


def weights(module):
    return {key: getattr(value, "to_local", value.clone)() for key, value in module.state_dict().items()}


def places(trainer):
    return trainer.strategy.exchange(trainer.fit_loop.epoch_loop.batch_progress.total.completed, "places")


def fail_on(rank, trainer):
    if trainer.global_rank == rank:
        raise ValueError("only here")


def steer_at_random(run, seed):
    chance, seen = random.Random(seed), []
    while run.pause(30):
        seen.append(run.call(places, all_ranks=True).result(30))
        if not run.step(n := chance.randint(1, 3), 30):
            break
        assert run.call(places, all_ranks=True).result(30) == [each + n for each in seen[-1]]
        run.call(lambda trainer: torch.rand(1)).result(30)
        run.resume()
        time.sleep(chance.random() / 200)
    return seen


def scenarios(strategy, world_size):
    found = {}
    trainer, module = fresh(strategy, world_size)
    trainer.fit(module, *data(world_size))
    found["unbroken"], steering = weights(module), trainer.global_rank == world_size - 1

    trainer, module = fresh(strategy, world_size)
    run = trainer.start(module, *data(world_size), paused=True)
    if steering:
        assert run.wait_for_pause(30)
        with pytest.raises(sw.MisconfigurationException, match="can't be sent to the other ranks"):
            run.call(lambda trainer: None, all_ranks=True)
        with pytest.raises(RuntimeError, match="on rank 0 with ValueError: only here"):
            run.call(partial(fail_on, 0), all_ranks=True).result(30)
        found["places"] = steer_at_random(run, 0)
    run.wait(60)
    found["steered"] = weights(module)
    assert isinstance(run.call(places, all_ranks=True).exception(), RunEnded)

    # A breakpoint inside a batch of one rank, and a stop from another, where it is held.
    trainer, module = fresh(strategy, world_size, auto_save=True)
    if steering:
        trainer.control.break_at("backward.started", when=lambda event: event.batch_idx == 2)
    run = trainer.start(module, *data(world_size))
    if trainer.global_rank == 0:
        assert run.wait_for_pause(30)
        found["break"] = run.call(places, all_ranks=True).result(30)
        run.stop()
    run.wait(60)
    found["stopped"] = run.status, places(trainer)
    trainer, module = fresh(strategy, world_size, auto_save=True)
    trainer.fit(module, *data(world_size), ckpt_path="auto")
    found["resumed"] = weights(module)

    # Only two of the three batches of rank 0 are everybody's.
    run = trainer.start(module, data(world_size)[1], fn="predict", paused=steering)
    if steering:
        done = [lambda: run.wait_for_pause(30), *[lambda: run.step(1, 30)] * 3]
        found["predicting"] = [(each(), trainer.snapshot()["machines"]["predict_batch"]["total"]) for each in done]
    run.wait(60)
    return found


@pytest.mark.parametrize(
    ("strategy", "world_size"),
    [("ddp", 2), pytest.param("ddp", 3, marks=pytest.mark.slow), pytest.param("fsdp", 2, marks=pytest.mark.slow)],
)
def test_commands_to_one_rank_act_on_all_and_change_no_result(strategy, world_size):
    results = results_of(scenarios, world_size, strategy, world_size)
    for found in results:
        for name in ("steered", "resumed"):
            assert all(torch.equal(found[name][key], value) for key, value in found["unbroken"].items()), name
        assert found["stopped"] == ("stopped", results[0]["break"])
    assert results[0]["break"] in ([3] * world_size, [4] * world_size)
    places = results[-1]["places"]
    assert places[0] == [0] * world_size and all(len(set(each)) == 1 for each in places)
    held = [(held, total["completed"]) for held, total in results[-1]["predicting"]]
    assert held == [(True, 0), (True, 1), (True, 2), (False, 2)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(loader(self.length))


def unequal_streams():
    found = []
    for steered in (False, True):
        trainer, module = fresh("ddp", 2)
        lengths = (5 + 2 * trainer.global_rank, 3 - trainer.global_rank)
        streams = [torch.utils.data.DataLoader(Stream(each), batch_size=None) for each in lengths]
        run = trainer.start(module, *streams, paused=steered)
        while steered and trainer.global_rank == 1 and run.step(1, 30):
            assert len(set(run.call(places, all_ranks=True).result(30))) == 1
        run.wait(60)
        found.append(module.layer.weight.detach())
    return found


@pytest.mark.slow
def test_stepping_through_streams_of_unequal_length():
    assert all(torch.equal(*found) for found in results_of(unequal_streams, 2))


def stops_at_every_kind_of_hold():
    trainer, unbroken = fresh("ddp", 2)
    trainer.fit(unbroken, *data(2))
    stages = []
    for pattern in (None, "validation_batch.started", None, "validation.completed"):
        trainer, module = fresh("ddp", 2, auto_save=True, num_sanity_val_steps=0)
        if pattern is not None:
            trainer.control.break_at(pattern)
        run = trainer.start(module, *data(2), ckpt_path="auto", paused=pattern is None)
        if trainer.global_rank == 1:
            assert run.wait_for_pause(30)
            stages.append((trainer.snapshot()["active"][-1], trainer.global_step))
            run.stop()
        run.wait(60)
        assert run.status == "stopped" and (not stages or trainer.global_step == stages[-1][1])
    trainer, module = fresh("ddp", 2, auto_save=True, num_sanity_val_steps=0)
    trainer.fit(module, *data(2), ckpt_path="auto")
    assert torch.equal(module.layer.weight, unbroken.layer.weight)

    run = trainer.start(module, fn="test", paused=True)
    if trainer.global_rank == 0:
        assert run.wait_for_pause(30)
        run.stop()
    assert (run.wait(60), run.status) == (None, "stopped")
    return stages


@pytest.mark.slow
def test_a_stop_at_any_hold_resumes_exactly():
    stages = results_of(stops_at_every_kind_of_hold, 2, timeout=50)[1]
    assert stages == [("fetch", 0), ("validation_batch", 4), ("validation_batch", 4), ("fetch", 4)]


@pytest.mark.slow
def test_the_events_of_spawned_ranks_reach_the_callers_handle():
    trainer, model = fresh("ddp_spawn", 2, accumulate_grad_batches=1)
    run = trainer.start(model, loader(16))
    batches, ends = run.events("train_batch.completed"), run.events("run.completed", size=1)
    steps = [(each["global_step"], each["missed"]) for each in batches]
    run.wait()
    assert steps == [(step + 1, 0) for step in range(trainer.global_step)] != []
    assert [each["name"] for each in ends] == ["run.completed"]
