"""Comparing on a noisy machine: contenders take turns, and each round gives one ratio under the same load."""

import io
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Spread(NamedTuple):
    low: float
    median: float
    high: float

    def text(self, unit: str = "×", digits: int = 3) -> str:
        return f"{self.median:.{digits}f}{unit} (quartiles {self.low:.{digits}f} to {self.high:.{digits}f})"


def spread(values: Sequence[float]) -> Spread:
    if len(values) == 1:
        return Spread(values[0], values[0], values[0])
    return Spread(*statistics.quantiles(values, n=4, method="inclusive"))


def ratio(values: Sequence[float], baseline: Sequence[float]) -> Spread:
    return spread([value / base for value, base in zip(values, baseline, strict=True)])


def take_turns(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """What each contender returned in each round. The order rotates, so that none always goes first."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


@contextmanager
def scratch() -> Iterator[str]:
    """A folder to write into, while all output goes to memory."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield folder


def heading(text: str) -> None:
    print(f"\n{text} [load {os.getloadavg()[0]:.1f}]")


def line(name: str, figure: str, *targets: tuple[str, bool]) -> None:
    verdicts = "; ".join(f"{target}: {'met' if met else 'MISSED'}" for target, met in targets)
    print(f"  {name:<36}{figure:<48} {verdicts}".rstrip(), flush=True)


def at_most(found: Spread, limit: float) -> tuple[str, bool]:
    return f"at most {limit:.2f}×", found.median <= limit
