import pytest

import stepwell as sw
from stepwell.control import Control
from stepwell.inspector import Inspector
from stepwell.watchdog import FailureNote, Watchdog

KINDS = (Control, FailureNote, Inspector, Watchdog)


def plugins(**flags):
    trainer = sw.Trainer(**flags)
    return [[each for each in trainer.plugins if isinstance(each, kind)] for kind in KINDS]


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ({}, [1, 1, 1, 1]),
        ({"inspector": False}, [1, 1, 0, 1]),
        ({"watchdog": False}, [1, 1, 1, 0]),
        ({"barebones": True}, [1, 1, 0, 0]),
    ],
)
def test_the_flags_choose_the_plugins(flags, counts):
    assert list(map(len, plugins(**flags))) == counts


@pytest.mark.parametrize(("flag", "limit"), [(True, None), (1, 1), (2.5, 2.5)])
def test_a_number_is_the_watchdogs_limit(flag, limit):
    assert plugins(watchdog=flag)[-1][0].limit == limit


def test_ones_own_replace_the_defaults_in_any_order():
    own = [kind() for kind in KINDS]
    assert plugins(plugins=own[::-1]) == [[each] for each in own]


@pytest.mark.parametrize(
    "flags",
    [
        {"watchdog": 0},
        {"watchdog": "long"},
        {"watchdog": float("nan")},
        {"inspector": "yes"},
        {"inspector": True, "barebones": True},
        {"watchdog": 5, "barebones": True},
        {"watchdog": 5, "plugins": Watchdog()},
        {"inspector": False, "plugins": Inspector()},
    ],
)
def test_a_wrong_or_contradicted_flag_is_refused(flags):
    with pytest.raises(sw.MisconfigurationException, match=next(iter(flags))):
        sw.Trainer(**flags)
