"""The memory in which Python and NumPy keep a Mersenne Twister, so as to see cheaply that nothing was drawn.

Copying a state through the official getter takes 11 µs. Each draw moves the position or renews all 624 words, and so
does a new seed, so a view shows only the position and the words beside it. The memory is never written, and no saved
state comes from it. Its layout isn't promised, so a view is given out only if all of it agrees with the getter.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from typing import Any

#: 624 words and a position.
_TWISTER = struct.Struct("=625I")
_VIEW = ctypes.c_char * 64


def of_python(generator: random.Random) -> Any:
    """A view whose `raw` changes with each draw, or `None`. The caller must keep `generator` alive."""
    size = random.Random.__base__.__basicsize__ - object.__basicsize__  # type: ignore[union-attr]
    if sys.implementation.name != "cpython" or size < _TWISTER.size:
        return None
    *words, position = generator.getstate()[1]
    return _checked(id(generator) + object.__basicsize__, (position, *words), 0)


def of_numpy(bits: Any) -> Any:
    """The same for a `numpy.random.MT19937`."""
    state = bits.state["state"]
    expected = *state["key"].tolist(), state["pos"]
    return _checked(bits.ctypes.state_address, expected, _TWISTER.size - ctypes.sizeof(_VIEW))


def _checked(address: int, expected: tuple[int, ...], offset: int) -> Any:
    agrees = ctypes.string_at(address, _TWISTER.size) == _TWISTER.pack(*expected)
    return _VIEW.from_address(address + offset) if agrees else None
