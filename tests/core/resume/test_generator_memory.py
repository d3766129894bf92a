"""Generators are watched through their memory only where that agrees with the official getter."""

import random

import numpy as np

from stepwell_runtime.resume import generator_memory


def test_a_view_changes_with_each_draw():
    python, bits = random.Random(1), np.random.MT19937(1)
    views = {python.random: generator_memory.of_python(python), bits.random_raw: generator_memory.of_numpy(bits)}
    for draw, view in views.items():
        before = view.raw
        draw()
        assert view.raw != before


def test_a_view_changes_after_whole_rounds_of_draws_and_with_each_seed():
    python, legacy = random.Random(1), np.random.RandomState(1)
    views = generator_memory.of_python(python), generator_memory.of_numpy(legacy._bit_generator)
    seen = []
    for seed in range(2, 22):
        python.seed(seed), legacy.seed([seed])
        for _ in range(3):
            seen += [view.raw for view in views]
            python.getrandbits(32 * 624), legacy.bytes(4 * 624)  # The position comes back to where it was.
    assert len(set(seen)) == len(seen)


def test_memory_that_disagrees_with_the_getter_is_not_used():
    class Elsewhere(random.Random):
        def getstate(self):
            return random.Random(2).getstate()

    assert generator_memory.of_python(Elsewhere(1)) is None
