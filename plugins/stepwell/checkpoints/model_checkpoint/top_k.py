"""The files that a `ModelCheckpoint` has written, and which of them is the best."""

from __future__ import annotations

import dataclasses
import json
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stepwell.checkpoints.format import files
from stepwell.metrics.scores import improves

#: More kept files than this are saved as one text. A tensor for each would be a record for each in every checkpoint,
#: and a copy of each at every restore point that holds the callbacks' states.
_MOST_AS_TENSORS = 16


@dataclass
class TopK:
    """All that a `ModelCheckpoint` remembers. Fields are replaced, never changed in place, so a copy is a snapshot."""

    #: Oldest first, so that a tie goes to the earlier.
    best_k_models: dict[str, Tensor] = field(default_factory=dict)
    best_model_path: str = ""
    best_model_score: Tensor | None = None
    kth_best_model_path: str = ""
    kth_value: Tensor | None = None
    current_score: Tensor | None = None
    last_model_path: str = ""
    #: The file that the newest one pushed out, with its score. A kill may have come before it was removed.
    displaced: tuple[str, Tensor | None] | None = None
    #: Files that rank here but are never removed, since the run that this one was branched from may need them.
    borrowed: tuple[str, ...] = ()
    #: The `global_step` at which a score was last judged, and at which the last checkpoint was written.
    judged_at: int | None = None
    last_at: int | None = None
    #: The training batches that had been done at the latest validation.
    validated_at: int | None = None
    #: Whether a save fell due when `monitor` was still that of earlier weights, and waits for the next score.
    awaits_score: bool = False
    #: With all files kept, the one that was written meanwhile and its `global_step`, which may yet get a score.
    unscored: tuple[str, int] | None = None
    #: Whether a state without nan or inf has been saved, and the file for those with, which must not replace it.
    has_sound: bool = False
    unsound_path: str = ""
    #: The same in every file of a run and of its resumptions, and in no other.
    run_id: str = ""
    #: The `best_k_models` that was last made a text, its length then, and the text.
    _packed: tuple[dict[str, Tensor], int, str] | None = field(default=None, repr=False, compare=False)

    def rank(self, scores: dict[str, Tensor], mode: str, keep: int) -> None:
        """Makes `scores` the kept files, and names the best and, once there are `keep` of them, the worst."""
        order = sorted(scores, key=lambda path: float(scores[path]) * (1 if mode == "min" else -1))
        self.best_k_models = scores
        self.best_model_path = order[0] if order else ""
        self.best_model_score = scores.get(self.best_model_path)
        self.kth_best_model_path = order[-1] if 0 < keep <= len(order) else ""
        self.kth_value = scores.get(self.kth_best_model_path)

    def kept(self) -> list[str]:
        """The best files, or without a ranking the latest."""
        return list(self.best_k_models or filter(None, [self.best_model_path]))

    def paths(self) -> set[str]:
        """All the files that it knows."""
        return {*self.kept(), self.last_model_path, self.unsound_path, *(self.unscored or ())[:1]} - {""}

    def rename(self, new: Callable[[str], str]) -> None:
        """Puts `new(path)` in the place of each path."""
        self.best_k_models = {new(path): score for path, score in self.best_k_models.items()}
        for name in ("best_model_path", "kth_best_model_path", "last_model_path", "unsound_path"):
            setattr(self, name, new(getattr(self, name) or ""))
        self.displaced = self.displaced and (new(self.displaced[0]), self.displaced[1])
        self.unscored = self.unscored and (new(self.unscored[0]), self.unscored[1])
        self.borrowed = tuple(dict.fromkeys([*self.borrowed, *map(new, self.borrowed)]))

    def admits(self, score: Tensor, mode: str) -> bool:
        return improves(score, torch.nan if self.kth_value is None else self.kth_value, mode)

    def wrote(self, path: str) -> bool:
        """Whether the file is this run's. Once it has been pruned, another run is free to take its name."""
        try:
            states = files.peek(path).get("callbacks", {}).values()
        except (FileNotFoundError, files.CheckpointError):
            return False
        return any(isinstance(state, dict) and state.get("run_id") == self.run_id for state in states)

    def state_dict(self) -> dict[str, Any]:
        state, scores = dict(vars(self)), self.best_k_models
        del state["_packed"]
        if len(scores) <= _MOST_AS_TENSORS:
            return {**state, "best_k_models": dict(scores)}
        if self._packed is None or self._packed[0] is not scores or self._packed[1] != len(scores):
            self._packed = scores, len(scores), _pack(scores)
        return {**state, "best_k_models": self._packed[2]}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> TopK:
        if isinstance(text := state.get("best_k_models"), str):
            state = {**state, "best_k_models": _unpack(text)}
        state = {"has_sound": True, **state}  # Files whose state doesn't say are taken to be worth keeping.
        return cls(**{each.name: state[each.name] for each in dataclasses.fields(cls) if each.name in state})


def _pack(scores: dict[str, Tensor]) -> str:
    tensors = zip(scores, map(torch.as_tensor, scores.values()), strict=True)
    return json.dumps([(path, score.item(), str(score.dtype).removeprefix("torch.")) for path, score in tensors])


def _unpack(text: str) -> dict[str, Tensor]:
    return {path: torch.tensor(score, dtype=getattr(torch, dtype)) for path, score, dtype in json.loads(text)}


class TopKField:
    """An attribute of a `ModelCheckpoint` that is kept in its top_k."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, callback: Any, owner: type) -> Any:
        return self if callback is None else getattr(callback._top_k, self._name)

    def __set__(self, callback: Any, value: Any) -> None:
        setattr(callback._top_k, self._name, value)


class PathField(TopKField):
    """One that names files. Whoever reads it may open them next, so it waits until they are written."""

    def __get__(self, callback: Any, owner: type) -> Any:
        if callback is not None:
            callback._writes.finish()
        return super().__get__(callback, owner)


class Writes:
    """The saves that a callback has begun in the background. A copy of it has none."""

    def __init__(self) -> None:
        self._connector: weakref.ref[Any] | None = None
        self._thread = 0

    def begun(self, connector: Any) -> None:
        self._connector, self._thread = weakref.ref(connector), threading.get_ident()

    def finish(self) -> None:
        # A failed write is raised once, and it has to reach the run, not a thread that is only looking.
        if self._connector is not None and self._thread == threading.get_ident():
            connector, self._connector = self._connector(), None
            if connector is not None:
                connector.wait()

    def __reduce__(self) -> tuple[Any, ...]:
        return Writes, ()
