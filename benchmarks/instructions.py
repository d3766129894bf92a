"""Where a tiny step's time goes: the Python calls and bytecodes of each part. Unlike the clock, they never vary."""

import sys
from collections import Counter
from pathlib import Path

import tiny
from measure import scratch

import stepwell
import stepwell_runtime

SKIPPED, COUNTED = 50, 100
#: The first of these that begins a file's path names its part.
PARTS = {
    "stepwell_runtime/fsm/": "machines and their counters",
    "stepwell_runtime/bus/": "building events",
    "stepwell_runtime/data/": "fetching, with a position to resume from",
    "stepwell_runtime/resume/generators": "reading the random generators",
    "stepwell_runtime/": "loops",
    "stepwell/history/": "the record",
    "stepwell/metrics/": "logged values",
    "stepwell/recovery/": "restore points",
    "stepwell/": "logger, progress bar, hooks and checkpoints",
}


class Traced(tiny.Work):
    def __init__(self) -> None:
        super().__init__(2 * SKIPPED + COUNTED)
        self.calls, self.bytecodes = Counter(), Counter()

    def loss(self, batch):
        if len(self.moments) == SKIPPED:
            frame = sys._getframe(1)
            while frame is not None:  # The loops that are running already.
                frame.f_trace, frame.f_trace_opcodes, frame = self._count, True, frame.f_back
            sys.settrace(self._count)
        elif len(self.moments) == SKIPPED + COUNTED:
            sys.settrace(None)
        return super().loss(batch)

    def _count(self, frame, event, argument):
        frame.f_trace_opcodes = True
        if event in ("call", "opcode"):
            (self.calls if event == "call" else self.bytecodes)[frame.f_code.co_filename] += 1
        return self._count


def part_of(file: str) -> str:
    for package in (stepwell, stepwell_runtime):
        if Path(file).is_relative_to(folder := Path(package.__file__).parent):
            inner = Path(file).relative_to(folder.parent).as_posix()
            return next(name for start, name in PARTS.items() if inner.startswith(start))
    return "torch and the step itself"


def by_part(counts: Counter) -> Counter:
    parts: Counter = Counter()
    for file, count in counts.items():
        parts[part_of(file)] += count / COUNTED
    return parts


def main() -> None:
    for run in (
        tiny.train_by_hand,
        tiny.train_runtime,
        tiny.train_trainer,
        tiny.validate_by_hand,
        tiny.validate_trainer,
    ):
        work = Traced()
        with scratch() as folder:
            run(work, folder)
        calls, bytecodes = by_part(work.calls), by_part(work.bytecodes)
        print(f"\n{run.__name__:<48}{calls.total():6.0f} calls{bytecodes.total():7.0f} bytecodes")
        for part, count in bytecodes.most_common():
            print(f"  {part:<46}{calls[part]:6.0f} calls{count:7.0f} bytecodes")


if __name__ == "__main__":
    main()
