"""A batch's weight in a mean is its size, and a guess that may be wrong is said to be one."""

import pytest
import torch
from torch.utils.data import DataLoader

import stepwell as sw
from tests.core.test_odd_optimization import trainer

ROWS = torch.arange(21.0).view(7, 3)


class Bundle:
    def __init__(self, *parts):
        self.parts = parts

    def __iter__(self):
        yield from self.parts


class Scoring(sw.Module):
    def test_step(self, batch, batch_idx):
        self.log_dict({"first": float(batch_idx == 0), "again": 1.0})


def share_of_first_batch(collate, module=None):
    loader = DataLoader(ROWS, 5, collate_fn=lambda rows: collate(torch.stack(rows)))
    return trainer().test(module or Scoring(), loader, verbose=False)[0]["first"]


@pytest.mark.parametrize(
    "collate",
    [
        Bundle,
        lambda rows: Bundle(("x", rows), ("y", rows[:, 0])),
        lambda rows: {"inner": Bundle(rows)},
        lambda rows: Bundle(*map(str, rows)),
        lambda rows: (Bundle(ROWS), rows[:, 0]),
    ],
)
def test_an_iterable_batch_weighs_as_much_as_it_has_samples(collate):
    assert share_of_first_batch(collate) == pytest.approx(5 / 7)


@pytest.mark.parametrize(
    ("collate", "reason"),
    [
        (lambda rows: Bundle(rows, rows.T), r"the lengths \[5, 3\]"),
        (lambda rows: Bundle(*rows), "may be a sample"),
        (lambda rows: object(), "no tensor was found"),
    ],
)
def test_a_guess_that_may_be_wrong_warns_once(collate, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        share_of_first_batch(collate)
    assert len(caught) == 1


def test_a_batch_that_can_be_read_only_once_is_left_to_the_step():
    seen = []

    class Late(Scoring):
        def test_step(self, batch, batch_idx):
            super().test_step(batch, batch_idx)
            seen.extend(batch)

    with pytest.warns(UserWarning, match="no tensor was found"):
        share_of_first_batch(iter, Late())
    assert torch.equal(torch.stack(seen), ROWS)
