"""The memory in which Python and NumPy keep a Mersenne Twister, so as to see cheaply that nothing was drawn.

Copying a state through the official getter takes 11 µs, and comparing its memory 0.2. The memory is never written, and
no saved state comes from it. Its layout isn't promised, so a view is given out only if it agrees with the getter.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from typing import Any

#: 624 words and a position.
_TWISTER = struct.Struct("=625I")


def of_python(generator: random.Random) -> Any:
    """A view whose `raw` changes with each draw, or `None`. The caller must keep `generator` alive."""
    size = random.Random.__base__.__basicsize__ - object.__basicsize__  # type: ignore[union-attr]
    if sys.implementation.name != "cpython" or size < _TWISTER.size:
        return None
    *words, position = generator.getstate()[1]
    return _checked(id(generator) + object.__basicsize__, position, *words)


def of_numpy(bits: Any) -> Any:
    """The same for a `numpy.random.MT19937`."""
    state = bits.state["state"]
    return _checked(bits.ctypes.state_address, *state["key"].tolist(), state["pos"])


def _checked(address: int, *expected: int) -> Any:
    view = (ctypes.c_char * _TWISTER.size).from_address(address)
    return view if view.raw == _TWISTER.pack(*expected) else None
