"""The exceptions that Stepwell raises, and the wording that they share."""

from __future__ import annotations

import difflib
import logging
import warnings
from collections.abc import Iterable


class MisconfigurationException(Exception):
    """An argument, or a combination of them, can't work. The message names the value and the fix."""


class DeadlockDetectedException(Exception):
    """Some processes of a distributed run failed, and the others would have waited for them for ever."""


class Suspension(BaseException):
    """Carries `Runtime.suspend()` out through the open passes. Not an `Exception`, so user code lets it by."""

    def __init__(self, exception: BaseException | None = None) -> None:
        super().__init__()
        #: What the suspended call raises in the end, if anything.
        self.exception = exception


class Rewind(Suspension):
    """Carries `Runtime.rewind()` out through the open passes, as far as the run's `restore` phase."""

    def __init__(self, point: object, instead_of: BaseException | None = None) -> None:
        super().__init__()
        self.point = point
        #: The exception that the run would otherwise fail with.
        self.instead_of = instead_of


def add_note(exception: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    notes = exception.__dict__.setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name most like `name`, or nothing if none is close."""
    matches = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def note_later_errors(first: BaseException, later: list[BaseException]) -> None:
    for error in later:
        if error is not first:
            where = " ".join(getattr(error, "__notes__", ()))
            add_note(first, f"While that was being handled, {type(error).__name__}: {error}. {where}".strip())


def warn_without_raising(message: str) -> None:
    """For trouble that was promised not to end a run, which a filter that turns warnings into errors would do."""
    try:
        warnings.warn(message, stacklevel=2)
    except Warning:
        logging.getLogger("stepwell").warning("%s", message)
