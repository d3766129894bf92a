"""The reader, the command and the trace. Never regenerate the fixture: every release must read format 1."""

import io
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest

from stepwell.cli.main import main
from stepwell.journal import JournalError, read_journal
from stepwell.journal.trace import write_trace

FIXTURE = Path(__file__).parent / "fixtures" / "format-1.journal"
HEADER, BLOCK = 64, 16384


def read(data):
    Path("journal").write_bytes(data)
    return read_journal("journal")


def slices(text):
    """Checks the trace event format's rules for durations, and returns each slice with those around it."""
    stacks, latest, found = {}, {}, []
    for event in json.loads(text)["traceEvents"]:
        track = event["pid"], event["tid"]
        assert event["ph"] in "MBEi"
        if event["ph"] != "M":
            assert event["ts"] >= latest.get(track, 0)
            latest[track] = event["ts"]
        stack = stacks.setdefault(track, [])
        if event["ph"] == "B":
            stack.append(event)
        elif event["ph"] == "E":
            assert stack[-1]["name"] == event["name"]
            found.append((event["pid"], [each["name"] for each in stack], {**stack.pop()["args"], **event["args"]}))
    assert not any(stacks.values())
    return found


def traced(runs):
    write_trace(runs, text := io.StringIO())
    return slices(text.getvalue())


def test_format_1_is_read_for_good():
    contents = read_journal(FIXTURE)
    assert [(run.number, run.fn, run.module, run.outcome, run.global_step, run.whole) for run in contents.runs] == [
        (1, "fit", "Regressor", "finished", 20, True),
        (2, "fit", "Regressor", "failed", 2, True),
        (3, "fit", "Regressor", "suspended", 1, True),
        (4, "fit", "Regressor", "killed", None, True),
    ]
    finished, failed, _, killed = contents.runs
    assert [each.number for each in finished.transitions if each[:2] == ("train_batch", "completed")] == [*range(20)]
    assert failed.exception == "ValueError: [red]bad\x1b[2J\nbatch" and "in throw" in failed.traceback
    assert (failed.path[3], failed.path[-1]) == (("train_batch", "started", 2), ("forward", "started", None))
    assert (killed.path[3], killed.path[-1]) == (("train_batch", "started", 1), ("backward", "started", None))
    assert contents.problems == []


def test_the_command_tells_each_ending_as_plain_text_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "stepwell", "journal", FIXTURE, "--trace", "out.json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    finished, failed, suspended, killed, _ = result.stdout.split("\n\n")
    assert "Regressor: finished" in finished and "at step 20" in finished and "Regressor: suspended" in suspended
    assert "Regressor: failed" in failed and "forward started" in failed and "[red]bad\\x1b[2J" in failed
    assert "Regressor: killed" in killed and "train_batch 1 started" in killed and "backward started" in killed
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "\x1b" not in result.stdout and "msgpack" in imported and "torch" not in imported
    assert slices(Path("out.json").read_text())


def test_the_trace_has_a_nested_slice_for_each_pass():
    runs = read_journal(FIXTURE).runs
    found = traced(runs)
    assert len(found) == sum(each.state == "ready" for run in runs for each in run.transitions)
    backwards = [(run, path, arguments) for run, path, arguments in found if path[-1] == "backward"]
    assert all(path[:4] == ["run", "train", "train_epoch", "train_batch"] for _, path, _ in backwards)
    assert [arguments["ended"] for run, _, arguments in backwards if run == 4] == ["completed", "unrecorded"]
    batches = [arguments for run, path, arguments in found if (run, path[-1]) == (2, "train_batch")]
    assert [(each["number"], each["ended"]) for each in batches] == [(0, "completed"), (1, "completed"), (2, "failed")]
    started, processed = [each.seconds for each in runs[0].transitions if each.machine == "backward"][1:3]
    assert backwards[0][2]["started_us"] == round((processed - started) * 1e6)


@pytest.mark.parametrize("target", ["journal", "no/such/folder.json"])
def test_a_trace_that_cant_be_written_is_refused_and_spares_the_journal(target, capsys):
    read(FIXTURE.read_bytes())
    assert main(["journal", "journal", "--trace", target]) == 1
    assert target in capsys.readouterr().err and Path("journal").read_bytes() == FIXTURE.read_bytes()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"epoch,loss\n", "doesn't begin with"),
        (b"\xdd\xff\xff\xff\xff\xdd\xff\xff\xff\xff", "doesn't begin with"),
        (msgpack.packb(["stepwell-journal", 2, {"new": "x" * 500}]), "format 2.*Upgrade"),
        (msgpack.packb(["stepwell-journal", 1, 2**40]), "header is damaged"),
    ],
    ids=range(5),
)
def test_another_kind_of_file_is_refused_with_the_reason(data, reason):
    with pytest.raises(JournalError, match=reason):
        read(data)


@pytest.mark.parametrize(("path", "reason"), [("missing", "No such file"), (".", "regular"), ("pipe", "regular")])
def test_the_command_refuses_what_is_no_file(path, reason, capsys):
    os.mkfifo("pipe")
    assert main(["journal", path]) == 1 and reason in capsys.readouterr().err


def test_a_truncated_file_is_read_as_far_as_it_goes_and_not_taken_for_a_kill():
    data, whole, kept = FIXTURE.read_bytes(), read_journal(FIXTURE).runs[0].transitions, 0
    for size in [*range(HEADER + 300, HEADER + BLOCK, 211), HEADER + BLOCK]:
        contents = read(data[:size])
        (run,) = contents.runs
        assert len(run.transitions) >= kept and run.outcome == "unknown"
        kept = len(run.transitions)
        assert run.transitions == whole[:kept] and bool(contents.problems) == (size < HEADER + BLOCK)
    assert kept > 400


@pytest.mark.parametrize("filler", [b"\xc1", b"\0"])
def test_damage_costs_only_the_rest_of_its_block(filler):
    data, whole = bytearray(FIXTURE.read_bytes()), read_journal(FIXTURE).runs
    data[8000:8100] = filler * 100
    contents = read(data)
    before, after = (stretch.transitions for stretch in contents.runs[0].stretches)
    assert before[:-1] == whole[0].transitions[: len(before) - 1] and after == whole[0].transitions[-len(after) :]
    assert len(before) > 200 and contents.runs[0].outcome == "finished" and contents.runs[1:] == whole[1:]
    assert ["damaged" in problem for problem in contents.problems] == [True] and traced(contents.runs)


def test_random_damage_never_breaks_the_command_or_the_trace(capsys):
    original, chance = FIXTURE.read_bytes(), random.Random(0)
    used = [at for at in range(HEADER, len(original)) if original[at]]
    openings = [at for at in used if (at - HEADER) % BLOCK < 200]
    for _ in range(40):
        data = bytearray(original)
        for at in chance.sample(used, 4) + chance.sample(openings, 3):
            data[at] = chance.randrange(256)
        Path("journal").write_bytes(data)
        assert main(["journal", "journal", "--trace", "out.json"]) == 0
        slices(Path("out.json").read_text())
    assert capsys.readouterr().out.replace("\n", "").isprintable()
