"""The rules by which a rank is singled out, on snapshots of real runs that are stopped at chosen places."""

import copy
import json
import time

import pytest

from stepwell.cli.main import main
from stepwell.remote.comparison import compare, name_ranks
from tests.models import Regressor, loader, quiet_trainer


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    found = {}
    root = tmp_path_factory.mktemp("run")
    trainer = quiet_trainer(max_epochs=1, default_root_dir=root, limit_val_batches=0, inspector=False)

    def look(event):
        found[event.machine, trainer.fields.batch_idx] = trainer.snapshot()

    for machine in ("fetch", "forward", "backward"):
        trainer.on(f"{machine}.started", look)
    trainer.fit(Regressor(), loader(4))
    return found


def job(seen, *ranks):
    snapshots = []
    for rank, (machine, batch, seconds, blocked_in) in enumerate(ranks):
        snapshot = copy.deepcopy(seen[machine, batch])
        for each in snapshot["machines"].values():
            each["seconds"] += seconds
        snapshots.append({**snapshot, "rank": rank, "paused": False, "blocked_in": blocked_in})
    return snapshots


@pytest.mark.parametrize(
    ("ranks", "odd"),
    [
        ([("backward", 1, 0, "backward"), ("forward", 2, 0, None)], []),
        ([("backward", 1, 0, "backward"), ("fetch", 1, 0, None), ("backward", 1, 0, "backward")], []),
        ([("forward", 1, 5, None), ("forward", 2, 5, None)], []),
        ([("backward", 1, 5, "backward"), ("forward", 2, 3, None)], []),
        ([("backward", 1, 5, "backward"), ("backward", 1, 1, "backward")], []),
        ([("forward", 1, 60, None), ("forward", 1, 60, None)], []),
        ([("backward", 1, 60, "backward"), ("backward", 1, 60, "backward")], []),
        ([("backward", 1, 3, "backward"), ("forward", 1, 3, None)], [1]),
        ([("fetch", 1, 3, None), ("backward", 1, 3, "backward")], [0]),
        ([("backward", 1, 3, "backward"), ("backward", 1, 3, None)], [1]),
        ([("forward", 1, 3, "collective"), ("fetch", 2, 3, None)], [1]),
        ([("forward", 2, 60, None), ("forward", 1, 60, None)], [1]),
        ([("forward", 1, 60, "collective")] * 2 + [("forward", 2, 60, "collective")], [2]),
    ],
)
def test_who_differs(seen, ranks, odd):
    assert compare(job(seen, *ranks), len(ranks)).ranks == odd


def test_silence_and_failure_come_first(seen):
    first, second = job(seen, ("backward", 1, 60, "backward"), ("forward", 1, 60, None))
    assert compare([{"rank": 0, "error": "timed out"}, second], 2) == ([0], "Rank 0 doesn't answer.")
    assert compare([{**first, "exception": "ValueError"}, second], 2) == ([0], "Rank 0 has failed.")
    assert "a rank that isn't shown" in compare([first, {**first, "rank": 1}], 4).reason
    assert name_ranks([7, 0, 1, 2, 3, 9, 10]) == "ranks 0-3, 7, 9, 10"


def test_the_first_rank_to_leave_a_long_pause_waits_for_nobody(seen):
    first, second = job(seen, ("fetch", 1, 600, "collective"), ("fetch", 1, 600, None))
    assert compare([{**first, "since_pause": 0.02}, {**second, "paused": True}], 2).ranks == []
    assert compare([{**first, "since_pause": 30}, {**second, "since_pause": 30}], 2).ranks == [1]


def test_a_large_stall_fits_a_screen_and_names_who_wrote_nothing(seen, tmp_path, capsys):
    waiting, folder = ("backward", 1, 70, "backward"), tmp_path / "stalls" / "j"
    folder.mkdir(parents=True)
    assert main(["inspect", str(tmp_path)]) == 1
    facts = {"format": 1, "job": "j", "world_size": 40, "host": "h", "pid": 1, "stack": [], "stacks": {}}
    for each in job(seen, *[waiting] * 20, ("fetch", 1, 70, None), *[waiting] * 18):
        written_at = time.time() - 3600 * (each["rank"] == 38)
        (folder / f"rank-{each['rank']}.json").write_text(json.dumps({**each, **facts, "written_at": written_at}))
    assert main(["inspect", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    assert said.startswith(
        "Rank 20 is elsewhere while ranks 0-19, 21-37 wait for it. Nothing was written by ranks 38, 39"
    )
    assert [line[:8].rstrip() for line in said.splitlines()[4:7]] == ["   0-19", ">  20", "   21-37"]
    (folder / "rank-3.json").write_text("{")
    assert main(["inspect", str(folder)]) == 1
    assert "rank-3.json can't be read" in capsys.readouterr().err
