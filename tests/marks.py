"""Sharing a sweep's cases between `make test` and `make test-all`."""

import pytest


def quick_one_in(count, cases, first=0):
    """Every `count`th case is a quick test, and the others are slow."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (at % count != first)) for at, case in enumerate(cases)]
