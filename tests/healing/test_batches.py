"""Batches of every usual form are cut along their samples, and joined again."""

import dataclasses
from collections import UserDict, namedtuple

import numpy
import pytest
import torch
from torch.utils._pytree import tree_leaves

from stepwell.healing.batches import UnsplittableError, join, size_of, split

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list


class Encoding(UserDict):
    """As transformers' `BatchEncoding` is built."""

    def __init__(self, data, encodings):
        super().__init__(data)
        self._encodings = encodings

    @property
    def encodings(self):
        return self._encodings


FORMS = {
    "tensor": lambda x, y: x,
    "list": lambda x, y: [x, y],
    "tuple": lambda x, y: (x, y.numpy()),
    "namedtuple": Pair,
    "nested": lambda x, y: {"views": [x, x + 1], "meta": {"y": y, "text": [f"t{each}" for each in y], "task": "a"}},
    "texts": lambda x, y: [f"t{each}" for each in y],
    "dataclass": lambda x, y: Record(x, [f"t{each}" for each in y]),
    "encoding": lambda x, y: Encoding({"input_ids": x, "rows": x.tolist()}, y.tolist()),
    "detection": lambda x, y: (
        [torch.ones(3, 2, 2 + each) for each in y],
        [{"boxes": torch.ones(7 + each, 4)} for each in y],
    ),
}


def plain(batch):
    if dataclasses.is_dataclass(batch) or isinstance(batch, UserDict):
        return plain(vars(batch))
    return [each.tolist() if hasattr(each, "tolist") else each for each in tree_leaves(batch)]


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("form", FORMS)
def test_a_part_is_the_batch_that_its_samples_would_make(form, size):
    x, y, half = torch.randn(size, 3), torch.arange(size), (size + 1) // 2
    batch = FORMS[form](x, y)
    parts = split(batch, 2)
    assert size_of(batch) == size and all(type(each) is type(batch) for each in parts)
    assert list(map(plain, parts)) == [
        plain(FORMS[form](x[rows], y[rows])) for rows in (slice(half), slice(half, None))
    ]
    assert plain(batch) == plain(FORMS[form](x, y))


def test_what_is_broadcast_goes_to_every_part():
    parts = split({"positions": torch.ones(1, 8), "x": torch.ones(4, 8), "scale": torch.tensor(2.0)}, 2)
    assert [[each.shape for each in part.values()] for part in parts] == [[(1, 8), (2, 8), ()]] * 2


def test_a_tensor_that_does_not_go_by_samples_is_named():
    with pytest.raises(UnsplittableError, match=r"batch\['edges'\] has the shape \(2, 9\)"):
        split({"nodes": torch.ones(6, 3), "edges": torch.ones(2, 9)}, 2)


def test_outputs_are_joined_by_their_kind():
    first = {"loss": torch.tensor(1.0), "right": 2, "rows": numpy.ones((3, 2)), "names": list("abc"), "set": "x"}
    second = {"loss": torch.tensor(5.0), "right": 1, "rows": numpy.ones((1, 2)), "names": ["d"], "set": "x"}
    joined = join([first, second], [3, 1])
    assert joined.pop("rows").shape == (4, 2)
    assert joined == {"loss": 2, "right": 3, "names": list("abcd"), "set": "x"}


def test_what_cannot_be_joined_is_kept_whole_with_a_warning():
    with pytest.warns(UserWarning, match=r"output\['confusion'\] can't be joined"):
        joined = join([{"confusion": torch.eye(4)}] * 2, [2, 2])
    assert len(joined["confusion"]) == 2
