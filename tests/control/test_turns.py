"""A held run keeps its random numbers, and the host its own."""

import random
import threading
import warnings

import numpy as np
import pytest
import torch

import stepwell as sw
from tests.control.parts import WAIT, Block, Noisy, bits, trainer_for


def draw():
    return torch.rand(1).item(), random.random(), random.gauss(0, 1), np.random.randn()


def seed(number):
    for each in (torch.manual_seed, random.seed, np.random.seed):
        each(number)


class Drawing(Noisy):
    def __init__(self, number=0):
        super().__init__()
        seed(number)

    def setup(self, stage):
        self.scale = 1 + sum(draw()) / 10

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (self.scale + sum(draw()))


def alone(number=0, ckpt_path=None, **flags):
    trainer_for(**flags).fit(module := Drawing(number), ckpt_path=ckpt_path)
    return bits(module)


def started(number=0):
    run = trainer_for(default_root_dir=str(number)).start(Drawing(number), paused=True)
    assert run.wait_for_pause(WAIT)
    return run


def test_the_host_draws_at_every_hold_and_neither_notices():
    run = started()
    assert run.status == "paused"
    run.break_at("backward.started")
    run.break_at("validation_batch.completed")
    drawn = [draw()]
    while run.step(timeout=WAIT):
        drawn.append(draw())
        run.call(lambda trainer: draw()).result(WAIT)
    drawn.append(draw())
    seed(0)
    assert len(drawn) > 20 and drawn == [draw() for _ in drawn]
    assert bits(run.trainer.module) == alone()


def test_a_call_sees_the_runs_numbers():
    run = started()
    run.step(2, WAIT)
    draw()
    seen, expected, trainer = run.call(lambda trainer: draw()).result(WAIT), [], trainer_for(max_steps=2)
    run.stop()
    run.wait(WAIT)
    trainer.on("train_batch.completed", lambda event: expected.append(draw()), every=2)
    trainer.fit(Drawing())
    assert [seen] == expected


def test_runs_that_are_stepped_in_turn_end_as_they_do_alone():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        runs = [started(number) for number in range(3)]
        while any([run.step(1 + number, WAIT) for number, run in enumerate(runs)]):  # noqa: C419
            draw()
    assert [bits(run.trainer.module) for run in runs] == [alone(number) for number in range(3)]


def test_saves_while_held_and_stops_all_at_once_resume_exactly():
    runs = [started(number) for number in range(3)]
    for run in runs:
        run.step(3, WAIT)
    draw()
    runs[0].trainer.save_checkpoint("host.ckpt")
    runs[0].call(lambda trainer: (draw(), trainer.save_checkpoint("call.ckpt"))).result(WAIT)
    runs[0].stop()
    runs[1].stop()
    runs[2].step(timeout=WAIT)
    runs[2].stop()
    for run in runs:
        run.wait(WAIT)
    assert alone(0, "host.ckpt") == alone(0, "call.ckpt") == alone(0)
    for number in range(3):
        assert alone(number, "auto", default_root_dir=str(number)) == alone(number)


@pytest.mark.parametrize("background", [False, True])
def test_what_follows_a_fit_is_not_changed_by_a_pause(background):
    alone()
    expected = draw()
    if background:
        started().step(100, WAIT)
    else:
        trainer = trainer_for()
        trainer.control.break_at("train_epoch.completed", when=lambda event: trainer.current_epoch == 0)
        host = threading.Thread(target=lambda: (trainer.control.wait_for_pause(WAIT), draw(), trainer.control.resume()))
        trainer.on("train_batch.completed", lambda event: host.start(), once=True)
        trainer.fit(Drawing())
        host.join()
    assert draw() == expected


def test_runs_that_overlap_warn_once_and_a_run_in_a_hook_does_not():
    first = trainer_for(default_root_dir="first")
    block = Block(first, "backward.started")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = first.start(Noisy())
        assert block.entered.wait(WAIT)
        second = started(1)
        while second.step(timeout=WAIT):
            pass
        block.released.set()
        run.wait(WAIT)
        assert sum("working at once" in str(each.message) for each in caught) == 1
        nesting = trainer_for()
        nesting.on("train_epoch.completed", lambda event: sw.Trainer(barebones=True).validate(Noisy()))
        nesting.fit(Noisy())
    assert sum("working at once" in str(each.message) for each in caught) == 1
