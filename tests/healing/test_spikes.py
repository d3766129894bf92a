"""The spike rule, on the shapes that losses take."""

import math
import random

import pytest

from stepwell.healing.spikes import LossHistory

HEALTHY = {
    "language model": lambda at, draw: 2.5 + 8 * math.exp(-at / 100) + draw.gauss(0, 0.05),
    "warm-up that rises first": lambda at, draw: 3 + min(at, 200 - min(at, 200)) / 20 + draw.gauss(0, 0.05),
    "squared error of one sample": lambda at, draw: (0.1 + math.exp(-at / 300)) * draw.gauss(0, 1) ** 2,
    "rare hard samples": lambda at, draw: draw.expovariate(0.4) if draw.random() < 0.004 + 0.99**at else 1e-4,
    "critic": lambda at, draw: -20 + 30 * math.sin(at / 40) + draw.gauss(0, 2),
    "negative": lambda at, draw: -at / 10 + draw.gauss(0, 0.5),
    "whole batch, near zero": lambda at, draw: 0.95**at + (1e-3 if at % 700 == 699 else 1e-8),
    "zero at first": lambda at, draw: 0.0 if at < 50 else 1 + draw.random(),
}


def history_of(losses):
    """The history, and the steps that it took for spikes."""
    history, spikes = LossHistory(), []
    for at, loss in enumerate(losses):
        spikes += [at] * history.is_spike(loss, 10)
        history.add(loss)
    return history, spikes


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loss_has_no_spike_until_it_jumps(name):
    for draw in map(random.Random, range(5)):
        losses = [HEALTHY[name](at, draw) for at in range(2000)]
        history, spikes = history_of(losses)
        assert spikes == []
        assert history.is_spike(losses[-1] + 20 * (max(losses) - min(losses)), 10)


def test_a_spike_that_builds_up_and_stays_below_the_first_loss_is_seen():
    draw = random.Random(0)
    _, spikes = history_of([*(HEALTHY["language model"](at, draw) for at in range(1001)), 3.0, 3.9, 5.5, 7.0])
    assert spikes[0] == 1003


@pytest.mark.parametrize(("rate", "spike"), [(0.1, False), (0.001, True), (50.0, True)])
def test_only_a_schedule_that_restarts_excuses_a_return_to_the_first_loss(rate, spike):
    history = LossHistory()
    for at in range(500):
        history.note_rate(0.1 * 0.99**at)
        history.add(1.2 + 0.4 * math.cos(at / 160))
    history.note_rate(rate)
    assert history.is_spike(1.6, 10) is spike
