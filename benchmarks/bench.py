"""Stepwell beside a hand-written loop and other trainers, on one CPU thread, against its targets.

Each figure is the median of the ratios within a round, in which all contenders do the same work in rotating order.
"""

import argparse

import features
import gpu
import large
import launched
import processes
import real
import streams
import tiny
import torch

ROWS = {
    "tiny": tiny.training,
    "validation": tiny.validation,
    "handler": tiny.handler,
    "heal": features.healing,
    "record": features.record,
    "background": features.background,
    "runs": features.listing,
    "examples": real.examples,
    "long": real.long_run,
    "checkpoints": real.checkpoints,
    "streams": streams.resuming,
    "buffer": large.buffer,
    "auto": large.search,
    "resume": large.resume,
    "pause": large.pause,
    "run": launched.tiny_module,
    "import": processes.importing,
    "memory": processes.memory,
    "gpu": gpu.step,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all but gpu")
    parser.add_argument("--rounds", type=int, help="instead of each row's own number")
    parser.add_argument("--alone", action="store_true", help="leave out Ignite, Lightning and Accelerate")
    parser.add_argument("--smoke", action="store_true", help="sizes so small that the figures mean nothing")
    parser.add_argument("--device", default="cuda", help="where the row gpu computes")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}: give any of {', '.join(ROWS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds {options.rounds} measures nothing: give at least 1")
    torch.set_num_threads(1)
    for name in options.rows or [name for name in ROWS if name != "gpu"]:
        ROWS[name](options)


if __name__ == "__main__":
    main()
