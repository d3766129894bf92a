"""A thread's stack as plain data, and what it tells of waiting for other ranks."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import sys
import traceback
from typing import Any

# These keep a reply within a message's limit.
_MAX_FRAMES = 200
_MAX_TEXT = 200
_LIBRARY = re.compile(r"/(site-packages|dist-packages|lib/python[0-9.]+)/|^<frozen ")
_OWN_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_COLLECTIVE = ("torch.distributed.", "torch.nn.parallel.distributed.", "stepwell.distributed.")
#: A collective is reached through these, which say nothing themselves.
_NEUTRAL = ("threading.", "queue.", "concurrent.", "contextlib.", "selectors.", "torch.futures.", "torch._ops.")


def is_users_frame(frame: dict[str, Any]) -> bool:
    return not (frame["internal"] or _LIBRARY.search(frame["file"]))


def telling_line(stack: list[dict[str, Any]]) -> str:
    """The innermost call in the user's own code, or if there is none, the innermost of all."""
    own = list(filter(is_users_frame, stack))
    return "".join(f"{os.path.basename(at['file'])}:{at['line']} in {at['function']}" for at in (own or stack)[-1:])


def describe_thread(thread: int) -> dict[str, Any]:
    """`stack` has the frames, outermost first, in which `internal` marks Stepwell's own.

    `blocked_in` is "collective", "backward" or `None`. The sum of the gradients is native code within `backward`, so
    from Python a wait for it looks just like computing them.
    """
    innermost = sys._current_frames().get(thread)
    frames = [] if innermost is None else itertools.islice(traceback.walk_stack(innermost), _MAX_FRAMES)
    # Frames hold the step's tensors, so they are let go of before any file is read.
    locations = [(frame.f_code, line or 0, f"{frame.f_globals.get('__name__')}.") for frame, line in frames]
    del innermost, frames
    stack = [_frame(code.co_filename, line, code.co_name, module) for code, line, module in reversed(locations)]
    last = next((module for _, _, module in locations if not module.startswith(_NEUTRAL)), "")
    in_backward = "backward" if last.startswith("torch.autograd.") else None
    return {"stack": stack, "blocked_in": "collective" if last.startswith(_COLLECTIVE) else in_backward}


def describe_traceback(exception: BaseException) -> list[dict[str, Any]]:
    """Frames like those of `describe_thread`. An error from a loader's worker has its own in its message."""
    found = [
        (each.f_code.co_filename, line, each.f_code.co_name, f"{each.f_globals.get('__name__')}.")
        for each, line in traceback.walk_tb(exception.__traceback__)
    ]
    _, _, original = "".join(traceback.format_exception_only(exception)).partition("Original Traceback")
    for file, line, function in re.findall(r'^  File "(.+)", line ([0-9]{1,9}), in (.+)$', original, re.MULTILINE):
        found.append((file, int(line), function, _package_of(file)))
    return [_frame(*each) for each in found[-_MAX_FRAMES:]]


def describe_frame(file: str, line: int, function: str) -> dict[str, Any]:
    """A frame of another process."""
    return _frame(file, line, function, _package_of(file))


def is_users(file: str, module: str) -> bool:
    """Whether code is neither Stepwell's nor that of an installed package."""
    return not (f"{module}.".startswith(("stepwell.", "stepwell_runtime.", "torch.")) or _LIBRARY.search(file))


def _package_of(file: str) -> str:
    return "stepwell." if file.startswith(_OWN_FOLDER) or "/stepwell_runtime/" in file else ""


def _frame(file: str, line: int, function: str, module: str) -> dict[str, Any]:
    return {
        "file": file[-1000:],
        "line": line,
        "function": function[:_MAX_TEXT],
        "code": linecache.getline(file, line).strip()[:_MAX_TEXT],
        "internal": module.startswith(("stepwell.", "stepwell_runtime.")),
    }
