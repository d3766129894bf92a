"""A loader as it was before its first pass. A resume gets that from a new loader, but a rewind has only a used one."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

from stepwell_runtime.data import hidden_state, workers
from stepwell_runtime.data.structure import is_stateful


class InitialState:
    def __init__(self, loader: Any) -> None:
        self.attributes = hidden_state.attributes_of(loader)
        self._states: list[tuple[Any, Any]] = []
        owners = [loader]
        if hasattr(loader, "next_iter_state"):  # torchdata would begin a pass if it were asked for its state.
            self._states.append((loader, copy.deepcopy(loader.next_iter_state or {})))
            owners = [loader.dataset, *workers.samplers_of(loader)]
        for owner in filter(is_stateful, owners):
            with suppress(Exception):  # It may have no state until it is iterated.
                self._states.append((owner, copy.deepcopy(owner.state_dict())))

    def restore(self) -> bool:
        """Returns whether there was anything to load."""
        for owner, state in self._states:
            owner.load_state_dict(copy.deepcopy(state))
        return bool(self._states)
