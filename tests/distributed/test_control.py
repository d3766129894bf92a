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


def fresh(world_size, **flags):
    torch.manual_seed(0)
    flags = {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_checkpointing": False, **flags}
    return quiet_trainer(strategy="ddp", devices=world_size, **flags), Noisy()


def data(world_size):
    # The ranks' shares of the validation differ by a batch.
    return loader(8 * world_size, shuffle=True), loader(2 * world_size + 1, batch_size=1)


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


def scenarios(world_size):
    found = {}
    trainer, module = fresh(world_size)
    trainer.fit(module, *data(world_size))
    found["unbroken"], steering = module.state_dict(), trainer.global_rank == world_size - 1

    trainer, module = fresh(world_size)
    run = trainer.start(module, *data(world_size), paused=True)
    if steering:
        assert run.wait_for_pause(30)
        with pytest.raises(sw.MisconfigurationException, match="can't be sent to the other ranks"):
            run.call(lambda trainer: None, all_ranks=True)
        with pytest.raises(RuntimeError, match="on rank 0 with ValueError: only here"):
            run.call(partial(fail_on, 0), all_ranks=True).result(30)
        found["places"] = steer_at_random(run, 0)
    run.wait(60)
    found["steered"] = module.state_dict()
    assert isinstance(run.call(places, all_ranks=True).exception(), RunEnded)

    # A breakpoint inside a batch of one rank, and a stop from another, where it is held.
    trainer, module = fresh(world_size, auto_save=True)
    if steering:
        trainer.control.break_at("backward.started", when=lambda event: event.batch_idx == 2)
    run = trainer.start(module, *data(world_size))
    if trainer.global_rank == 0:
        assert run.wait_for_pause(30)
        found["break"] = run.call(places, all_ranks=True).result(30)
        run.stop()
    run.wait(60)
    found["stopped"] = run.status, places(trainer)
    trainer, module = fresh(world_size, auto_save=True)
    trainer.fit(module, *data(world_size), ckpt_path="auto")
    found["resumed"] = module.state_dict()

    # Only two of the three batches of rank 0 are everybody's.
    run = trainer.start(module, data(world_size)[1], fn="predict", paused=steering)
    if steering:
        done = [lambda: run.wait_for_pause(30), *[lambda: run.step(1, 30)] * 3]
        found["predicting"] = [(each(), trainer.snapshot()["machines"]["predict_batch"]["total"]) for each in done]
    run.wait(60)
    return found


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_commands_to_one_rank_act_on_all_and_change_no_result(world_size):
    results = results_of(scenarios, world_size, world_size)
    for found in results:
        for name in ("steered", "resumed"):
            assert all(torch.equal(found[name][key], value) for key, value in found["unbroken"].items()), name
        assert found["stopped"] == ("stopped", results[0]["break"])
    assert results[0]["break"] in ([3] * world_size, [4] * world_size)
    places = results[-1]["places"]
    assert places[0] == [0] * world_size and all(len(set(each)) == 1 for each in places)
    held = [(held, total["completed"]) for held, total in results[-1]["predicting"]]
    assert held == [(True, 0), (True, 1), (True, 2), (False, 2)]
