"""Lays a snapshot's machines out as a tree whose rows keep their places while the run moves."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Path = tuple[str, ...]

_USUAL_NESTING = """
run
 setup
  prepare_data
 place
 configure_optimizers
 load_data
  prepare_loader
 restore
 sanity_check
 train
  train_epoch
   fetch
   train_batch
    training_batch_loop
     manual_optimization
      forward
      backward
      optimizer_step
     optimizer_loop
      optimizer_step
       closure
        forward
        zero_grad
        backward
   scheduler_step
   validation
    validation_loader
     fetch
     validation_batch
      forward
 validation
  validation_loader
   fetch
   validation_batch
    forward
 test
  test_loader
   fetch
   test_batch
    forward
 predict
  predict_loader
   fetch
   predict_batch
    forward
 checkpoint
 teardown
"""
#: The machine under `run` that does each call's work. A trainer's other ones may hold counts from earlier calls.
_WORK = {"fit": "train", "validate": "validation", "test": "test", "predict": "predict"}
_ONLY_WHILE_OPEN = {"prepare_data", "prepare_loader"}


def _usual_paths() -> Iterator[Path]:
    path: Path = ()
    for line in _USUAL_NESTING.strip().splitlines():
        path = (*path[: line.count(" ")], line.strip())
        yield path


class Tree:
    """The built-in machines where they usually are, and any other one where it was first seen open."""

    def __init__(self) -> None:
        self._paths = list(_usual_paths())
        self._work = "train"

    def open_paths(self, snapshot: Mapping[str, Any]) -> list[Path]:
        """The rows of the open passes, outermost first. `forward` has several rows, of which only one is open."""
        self._work = _WORK.get(snapshot["fn"], self._work)
        found: list[Path] = []
        for name in snapshot["active"]:
            outer = found[-1] if found else ()
            rows = [path for path in self._paths if path[-1] == name]
            if not rows:
                rows = [(*outer, name)]
                self._insert(rows[0])
            shown = [path for path in rows if self._belongs(path)] or rows
            found.append(max(shown, key=lambda path: _nearness(path, outer, snapshot["machines"])))
        return found

    def rows(self, snapshot: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The machines that this run has used, in the order in which they are drawn."""
        machines = dict(snapshot["machines"])
        for name, before in snapshot.get("passes_before", {}).items():
            total = {state: max(0, count - before) for state, count in machines[name]["total"].items()}
            machines[name] = {**machines[name], "total": total}
        opened = self.open_paths(snapshot)
        placed = {path[-1] for path in self._paths}
        paths = [*self._paths, *(("run", name) for name in machines if name not in placed)]
        return [
            _row(path, machines[path[-1]], path in opened, open_elsewhere=path[-1] in snapshot["active"])
            for path in paths
            if any(each[: len(path)] == path for each in opened)
            or (self._belongs(path) and path[-1] not in _ONLY_WHILE_OPEN and _used(path, machines))
        ]

    def _belongs(self, path: Path) -> bool:
        return len(path) < 2 or path[1] == self._work or path[1] not in _WORK.values()

    def _insert(self, path: Path) -> None:
        last = max(at for at, each in enumerate(self._paths) if each[: len(path) - 1] == path[:-1])
        self._paths.insert(last + 1, path)


def _used(path: Path, machines: Mapping[str, Any]) -> bool:
    return all(name in machines and machines[name]["state"] != "idle" for name in path)


def _nearness(path: Path, outer: Path, machines: Mapping[str, Any]) -> tuple[bool, bool, int]:
    return path[: len(outer)] == outer, _used(path, machines), -len(path)


def _row(path: Sequence[str], machine: Mapping[str, Any], is_open: bool, open_elsewhere: bool) -> dict[str, Any]:
    return {
        "path": path,
        "open": is_open,
        "state": "completed" if open_elsewhere and not is_open else machine["state"],
        "reached": machine["reached"],
        "total": machine["total"],
        "seconds": machine["seconds"],
    }
