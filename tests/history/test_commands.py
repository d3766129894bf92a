"""`stepwell runs`, `why` and `compare`."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stepwell.history import History, find_runs
from tests.distributed.ranks import run_ranks
from tests.history.runs import build, train


def killed():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    train("killed", fault="kill", at=8)


def test_each_way_to_end_is_told_apart_without_torch(stepwell):
    train("finished")
    with pytest.raises(ValueError, match="bad"):
        train("failed", fault="raise", at=7)
    train("diverged", fault="nan", at=11, flags={"enable_checkpointing": False})
    run_ranks(killed, 1)
    trainer, module = build("stopped")
    trainer.on("train_batch.completed", lambda _: trainer.suspend(), every=3)
    trainer.on("train_batch.completed", lambda _: live.append(stepwell("runs stopped")), once=True)
    live = []
    trainer.fit(module)
    assert "running" in live[0]
    runs = {Path(each["path"]).parts[-4]: each for each in json.loads(stepwell("runs --json"))}
    assert {name: (each["outcome"], each["global_step"]) for name, each in runs.items()} == {
        "finished": ("finished", 12),
        "failed": ("failed", 7),
        "diverged": ("failed", 12),
        "killed": ("killed", 8),
        "stopped": ("stopped", 3),
    }
    assert "non-finite weights" in stepwell("runs")
    assert "nan from step 11 on" in stepwell("why diverged") and "go on" not in stepwell("why diverged")
    assert stepwell("compare finished diverged").count("first differ") == 1
    assert "was killed at step 8" in stepwell("why", runs["killed"]["id"][:6])
    assert 'ckpt_path="auto"' in stepwell("why stopped")
    code = """if True:
        import sys
        from stepwell.cli.main import main
        assert not any(map(main, (["runs"], ["why", "failed"], ["compare", "failed", "killed"])))
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_why_gives_the_step_the_samples_and_the_line(stepwell):
    trainer, module = build(fault="raise", at=7)
    trainer.on("train_batch.ready", lambda event: samples.append(event.sample_indices))
    samples = []
    with pytest.raises(ValueError, match="bad"):
        trainer.fit(module)
    told = stepwell("why", find_runs()[0].id, "--dir logs")
    assert "failed at step 7: ValueError: a bad \\x1b[31mlabel" in told
    for part in (str(samples[-1]), "runs.py:22 in training_step", "train_epoch 1 started › train_batch 1", "go on"):
        assert part in told


def test_the_stack_has_the_users_call_however_deep_the_library_goes(stepwell):
    trainer, module = build()
    deep = torch.nn.Linear(99, 1)
    for _ in range(6):
        deep = torch.nn.Sequential(deep)
    module.loss = lambda batch: deep(batch[0])
    with pytest.raises(RuntimeError):
        trainer.fit(module)
    told = stepwell("why logs")
    assert "lambda batch: deep(batch[0])" in told and "call(s) in libraries" in told and "F.linear" in told


def test_a_save_that_failed_after_sigterm_is_told(stepwell):
    def fill_the_disk(checkpoint):
        raise OSError("disk full")

    trainer, module = build(flags={"auto_save": True, "enable_checkpointing": False})
    module.on_save_checkpoint = fill_the_disk
    trainer.on("train_batch.completed", lambda _: signal.raise_signal(signal.SIGTERM), once=True)
    with pytest.raises(SystemExit):
        trainer.fit(module)
    assert "The save at step 1 failed: OSError: disk full" in stepwell("why logs")


def test_a_run_that_goes_on_in_a_new_log_folder_is_found_by_it(stepwell):
    def fit(folder, **options):
        (history := History()).launched = True
        train(folder, {"plugins": [history], "auto_save": True, "default_root_dir": "."}, "auto", **options)

    with pytest.raises(ValueError, match="bad"):
        fit("monday", fault="raise", at=7)
    fit("tuesday")
    told = stepwell("why tuesday")
    assert "finished at step 12" in told and "from step 0, failed at step 7: ValueError" in told
    os.mkdir("tues")
    assert "There is no record in 'tues'" in stepwell("why tues", status=1)


def test_a_moved_run_says_that_its_command_looks_elsewhere(stepwell):
    with pytest.raises(ValueError, match="bad"):
        train(fault="raise", at=7)
    assert "has been moved" not in stepwell("why logs")
    os.rename("logs", "archive")
    assert "has been moved" in stepwell("why archive")


@pytest.mark.filterwarnings("ignore:Epoch")
def test_an_incident_is_told_once(stepwell):
    trainer, module = build(flags={"heal": True}, fault="nan", at=7)
    trainer.on("rewound", lambda _: setattr(module, "fault", None))
    trainer.fit(module)
    told = stepwell("why logs")
    assert told.count("non_finite") == 1 and "non_finite: repeated" in told


def compared(stepwell):
    return json.loads(stepwell("compare a b --json"))


def test_equal_runs_do_not_differ_although_an_unused_generator_does(stepwell):
    train("a")
    trainer, module = build("b", {"max_epochs": 1})
    random.seed(5)
    trainer.fit(module)
    found = compared(stepwell)
    assert (found["first_difference"], found["settings"]) == (None, {"flags.max_epochs": [2, 1]})
    assert "Steps 0 to 5 are the same" in stepwell("compare a b")


def test_one_more_draw_is_found_at_its_step(stepwell):
    train("a")
    train("b", fault="draw", at=8)
    assert "step 8: torch's generator differs; the samples are the same" in stepwell("compare a b")
    assert compared(stepwell)["first_loss_difference"]["step"] == 9


def test_another_rate_shows_in_the_next_loss(stepwell):
    train("a")
    train("b", lr=0.2)
    found = compared(stepwell)
    assert (found["first_difference"]["step"], found["first_difference"]["what"]) == (1, ["loss"])
    assert found["settings"]["hparams.lr"] == [0.1, 0.2]


def test_other_samples_of_a_stream_are_noticed(stepwell):
    for folder, order in (("a", [0, 1, 2, 3]), ("b", [0, 1, 3, 2])):
        trainer, module = build(folder, {"max_epochs": 1})
        batches = list(module.train_dataloader())
        trainer.fit(module, (batches[at] for at in order))
    assert compared(stepwell)["first_difference"]["what"] == ["samples", "loss"]
    assert compared(stepwell)["first_difference"]["step"] == 2


@pytest.mark.parametrize(
    ("contents", "said"),
    [(b"", "empty"), (b"a,b\n1,2\n", "header"), (b"\x93\xafstepwell-record\x07\x01", "format 7"), (None, "regular")],
)
def test_a_foreign_file_is_refused_and_hides_no_other_run(contents, said, stepwell):
    path = Path("run-0123abcd.history")
    os.mkfifo(path) if contents is None else path.write_bytes(contents)
    assert said in stepwell("why 0123abcd", status=1)
    train()
    listed = stepwell("runs")
    assert said in listed and "finished" in listed


def test_a_name_that_means_no_run_or_several_is_refused(stepwell):
    assert "There is no folder" in stepwell("runs nowhere", status=1)
    assert "nostore" in stepwell("runs nostore://bucket", status=1)
    train(), train()
    assert "There is no run 'zzz'" in stepwell("why zzz", status=1)
    assert "could mean 2 runs" in stepwell("why logs", status=1)
