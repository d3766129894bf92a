"""A position in one loader, as checkpoints store it."""

from __future__ import annotations

from typing import Any, NamedTuple

from stepwell_runtime.resume.generators import GeneratorStates


class LoaderPosition(NamedTuple):
    """A position in a loader."""

    #: The generators just before `iter(loader)`, which decide the order. `None` between passes.
    opened_with: GeneratorStates | None = None
    #: The batches taken since then.
    taken: int = 0
    #: The loader's own state, if it keeps one: now, and as the last pass left it.
    state: Any = None
    resting_state: Any = None
    #: The passes that are over, in all and within the current epoch.
    passes: int = 0
    cycles: int = 0
    #: A digest of how the pass began, by which a replay can tell that it's the same pass.
    beginning: int | None = None
    #: The loader's own state and the generators before the last batch, and that batch's digest.
    last: tuple[Any, GeneratorStates, int] | None = None
    #: What changes once in a pass at most. See `LoaderReader._notes`.
    notes: dict[str, Any] | None = None
