"""Names, signatures, signals, commands and routes are kept for good. public_api.json pins them."""

import pytest

from tests.public_api import broken, pinned, present


def test_all_that_is_pinned_still_works():
    assert broken(pinned(), present()) == []


def test_nothing_is_public_without_being_pinned():
    assert present() == pinned(), "Make it private, or keep it for good with `python -m tests.public_api`."


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("a b=1 * c=2", False),
        ("a b=1 d=None * c=2 e=3 **more", False),
        ("a b=1 c=2", False),
        ("b=1 a * c=2", True),
        ("a d=None b=1 * c=2", True),
        ("a b=2 * c=2", True),
        ("a * b=1 c=2", True),
        ("a b=1", True),
        ("a b=1 * c=2 d", True),
    ],
)
def test_a_signature_may_only_grow(new, breaks):
    assert bool(broken({"f()": ["a", "b=1", "*", "c=2"]}, {"f()": new.split()})) == breaks


def test_a_lost_name_or_fact_is_noticed():
    old = {"signal a": ["Event"], "routes": ["GET /"], "g()": ["*args"]}
    assert broken(old, {**old, "routes": ["GET /", "POST /"]}) == []
    assert len(broken(old, {"routes": ["POST /"], "g()": ["a=1", "*args"]})) == 3
