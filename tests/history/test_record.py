"""What a run records, through resumes, rewinds, kills, moves and damage."""

import csv
import os
import random
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import stepwell as sw
from stepwell import storage
from stepwell.history import History, HistoryError, find_runs, read_run, writer
from stepwell.history.secrets import Secrets
from stepwell.loggers import CSVLogger
from stepwell.storage import uploads
from tests.distributed.ranks import rank, run_ranks
from tests.history.runs import Noisy, build, train
from tests.models import Boom, Regressor, boom, fail_at, quiet_trainer

FORMAT_1 = Path(__file__).with_name("format_1")


def only_record(folder="."):
    (run,) = find_runs(folder)
    return read_run(run.path)


def test_it_has_each_batch_and_the_loggers_rows():
    trainer = train(flags={"log_every_n_steps": 5})
    record = only_record()
    assert (record.summary.outcome, record.summary.global_step, record.problems) == ("finished", 12, [])
    assert [each[:3] for each in record.batches] == [(step, step // 6, step % 6) for step in range(12)]
    assert {each.step: each.loss for each in record.batches} == trainer.module.losses
    with open(Path(trainer.log_dir, "metrics.csv")) as file:
        assert record.curves["loss"] == [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file)]
    assert (record.settings["seed"], record.settings["hparams.lr"], record.settings["flags.max_epochs"]) == (0, 0.1, 2)
    assert os.path.dirname(record.summary.path) == os.path.abspath(trainer.log_dir)


@pytest.mark.parametrize("flags", [{"history": False}, {"logger": False}, {"fast_dev_run": True}])
def test_there_is_none(flags):
    train(flags=flags)
    assert not list(Path().rglob("*.history"))


@pytest.mark.parametrize(("history", "folder"), [("elsewhere", "elsewhere"), (True, "logs/.stepwell_history")])
def test_a_run_without_a_logger_can_have_one(history, folder):
    train(flags={"logger": False, "history": history})
    assert Path(only_record().summary.path).parent == Path(folder).absolute()


@pytest.mark.parametrize("accumulate", [1, 4])
def test_one_record_spans_a_resume_and_a_move_and_equals_that_of_an_unbroken_run(accumulate):
    flags = {"accumulate_grad_batches": accumulate, "max_epochs": 4}
    train("whole", flags)
    trainer, module = build("broken", flags)
    with pytest.raises(Boom):
        fail_at(trainer, 7, "backward.started").fit(module)
    assert only_record("broken").summary.outcome == "failed"
    for each in Path("broken").glob(".pl_auto_save*"):  # So that it goes back to the last epoch's end.
        each.unlink()
    shutil.move("broken", "moved")
    train("moved", flags, ckpt_path="auto")
    whole, resumed = only_record("whole"), only_record("moved")
    assert (list(resumed.batches), resumed.curves) == (list(whole.batches), whole.curves)
    assert [each.ending.outcome for each in resumed.attempts] == ["failed", "finished"]
    assert "resumed" in [each.kind for each in resumed.notes]


def test_a_healed_run_has_the_record_of_one_that_skipped_the_batch_and_its_incident():
    class Poisoned(Noisy):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (torch.nan if self.current_epoch * batch_idx == 3 else 1)

    trainer, _ = build("healed", {"heal": True})
    with pytest.warns(UserWarning, match="non_finite"):
        trainer.fit(Poisoned())
    clean, _ = build("clean")
    clean.skip_batch(1, 3)
    clean.fit(Poisoned())
    record = only_record("healed")
    assert list(record.batches) == list(only_record("clean").batches)
    assert {"incident", "rewound"} <= {each.kind for each in record.notes}
    assert record.summary.outcome == "finished"


def test_an_error_that_a_rewind_undoes_is_no_ending():
    trainer, module = build()
    trainer.on("forward.failed", lambda _: trainer.rewind())
    seen = []
    trainer.on("train_batch.completed", lambda _: seen.append(find_runs()[0].outcome))
    fail_at(trainer, 3).fit(module)
    assert set(seen) == {"running"}
    assert (only_record().ending.outcome, len(only_record().batches)) == ("finished", 12)


def test_a_test_joins_the_fits_record_and_does_not_hide_its_ending():
    trainer, module = build()
    trainer.on("train_batch.completed", lambda _: trainer.suspend(), every=3)
    trainer.fit(module)
    trainer.test(module, verbose=False)
    record = only_record()
    assert ([each.fn for each in record.attempts], record.summary.outcome) == (["fit", "test"], "stopped")


def test_failed_starts_are_recorded_and_do_not_pile_up():
    for _ in range(23):
        trainer, module = build()
        trainer.on("setup.started", boom)
        with pytest.raises(Boom):
            trainer.fit(module)
    assert [(each.outcome, each.reason) for each in find_runs()] == [("failed", "Boom")] * 20


class Corrupt(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5:
            raise OSError("cut short")
        return torch.ones(4), torch.ones(2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_error_has_its_line_and_samples(workers):
    trainer, module = build()
    with pytest.raises(OSError, match="cut short"):
        trainer.fit(module, DataLoader(Corrupt(), 2, num_workers=workers))
    ending = only_record().ending
    assert (ending.reason, ending.sample_indices, ending.step) == ("OSError: cut short", "[4, 5]", 2)
    assert ending.line.startswith("test_record.py") and ending.line.endswith("in __getitem__")


def one_rank_fails(fault):
    flags = {"strategy": "ddp", "devices": 2, "accelerator": "cpu"}
    train(flags=flags, fault=fault if rank() == 1 else None, at=4)


@pytest.mark.parametrize(("fault", "outcome"), [("raise", "failed"), ("kill", "killed")])
def test_the_rank_that_failed_first_is_named(fault, outcome, stepwell):
    run_ranks(one_rank_fails, 2, fault)
    record = only_record()
    assert (record.summary.outcome, record.ending.rank, record.ending.step) == (outcome, 1, 4)
    assert record.batches_of(0)[0].samples != record.batches_of(1)[0].samples
    told = stepwell("why", record.summary.id)
    assert "rank 1 of 2" in told and "gloo" not in told


def test_cut_at_any_byte_it_reads_or_is_refused_and_a_resume_goes_on_in_it():
    trainer, module = build()
    with pytest.raises(Boom):
        fail_at(trainer, 8).fit(module)
    record = only_record()
    path, whole = Path(record.summary.path), list(record.batches)
    data, lengths = path.read_bytes(), []
    for size in range(len(data)):
        path.write_bytes(data[:size])
        try:
            cut = read_run(path)
        except HistoryError:
            assert size < 400 and not lengths
            continue
        assert (list(cut.batches), cut.problems) == (whole[: len(cut.batches)], [])
        lengths.append(len(cut.batches))
    assert lengths == sorted(lengths) and set(lengths) == set(range(9))
    train(ckpt_path="auto")
    assert ([each.step for each in only_record().batches], only_record().problems) == (list(range(12)), [])


def test_no_damage_is_taken_for_a_fingerprint_or_raises_anything_else(stepwell):
    with pytest.raises(ValueError, match="bad"):
        train(fault="raise", at=8)
    record, chance = only_record(), random.Random(0)
    path = Path(record.summary.path)
    data = path.read_bytes()
    for _ in range(400):
        damaged = bytearray(data)
        damaged[at := chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            found = read_run(path)
        except HistoryError:
            continue
        # A length that has grown beyond the file's end looks like a kill.
        assert found.problems or list(found.batches) == list(record.batches)[: len(found.batches)], at
        assert "\x1b" not in stepwell("why", path)


def test_a_long_run_stays_within_its_bound_and_is_read_as_it_grows():
    trainer = quiet_trainer(history="records", max_epochs=1, enable_checkpointing=False, limit_val_batches=0)
    seen = []
    trainer.on("train_batch.completed", lambda _: seen.append(only_record()), once=True)
    trainer.on("train_batch.completed", lambda _: seen[0].refresh(), every=77)
    module = Noisy(lr=0.0)
    module.hparams.update({f"many{index}": "long" * 100 for index in range(50)})
    trainer.fit(module, [(torch.ones(1, 4), torch.ones(1, 2))] * 1500)
    (record,) = seen
    record.refresh()
    assert (list(record.batches), len(record.batches), record.problems) == (list(only_record().batches), 1500, [])
    assert record.settings["hparams.many49"] == "long" * 100
    assert os.path.getsize(record.summary.path) < 40_000 + 1500 * 34


def test_an_object_store_has_it_while_the_run_lasts_and_in_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "_PIECE_BYTES", 16384)
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.02)
    folder = f"memory://{tmp_path.name}"

    def wait_for_an_upload(event):
        while [each.global_step for each in find_runs(folder)] != [600]:
            time.sleep(0.01)
        assert find_runs(folder)[0].outcome == "running"

    def fit(trainer):
        trainer.fit(Noisy(lr=0.0), [(torch.ones(1, 4), torch.ones(1, 2))] * 700, ckpt_path="auto")

    trainer = quiet_trainer(history=folder, max_epochs=1)
    trainer.on("train_batch.completed", wait_for_an_upload, every=600)
    with pytest.raises(Boom):
        fit(fail_at(trainer, 650))
    fit(quiet_trainer(history=folder, max_epochs=1))
    record = only_record(folder)
    assert ([each.step for each in record.batches], record.summary.outcome) == (list(range(700)), "finished")


def test_an_exception_from_the_hosts_signal_handler_is_not_taken_for_the_records_own():
    def alarm(frame, what, argument):
        if frame.f_code.co_name == "packed":
            raise TimeoutError

    trainer, module = build()
    trainer.on("train.started", lambda _: sys.setprofile(alarm))
    with pytest.raises(TimeoutError):
        trainer.fit(module)


def test_a_record_that_cannot_be_written_does_not_end_the_run(caplog):
    Path("taken").touch()
    assert train(flags={"history": "taken"}).global_step == 12
    assert caplog.text.count("goes on without its record") == 1


def test_it_holds_no_secret_and_no_environment(monkeypatch):
    secrets = ["hunter2hunter2", "hf_" + "A1b2" * 8, "pa55w0rd!", "swordfish99", "from-the-environment"]
    arguments = ["--hf-token", secrets[0], f"--model={secrets[1]}", f"--db=postgres://me:{secrets[2]}@host/db"]
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", *arguments, "--max_tokens", "100"])
    monkeypatch.setenv("SOME_VARIABLE", secrets[4])
    trainer, module = build(api_key=secrets[3])

    def leak(event):
        raise RuntimeError(f"refused: {secrets[0]}")

    trainer.on("train_batch.completed", leak)
    with pytest.raises(RuntimeError):
        trainer.fit(module)
    record = only_record()
    assert [each for each in secrets if each.encode() in Path(record.summary.path).read_bytes()] == []
    assert record.attempts[0].command[-2:] == ("--max_tokens", "100")


@pytest.mark.parametrize(
    "argument", ["--tokenizer=gpt2", "--pad_token=<pad>", "--max-tokens=9", "--sort_key=id", "--author=me", "task-1234"]
)
def test_ordinary_arguments_are_not_masked(argument):
    assert Secrets().in_command([argument]) == [argument]


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Authorization: Bearer abc123", "Authorization: Bearer ***"),
        ("{'Authorization': 'Basic dXNlcg=='}", "{'Authorization': 'Basic ***'}"),
        ('{"password": "two, words token=x", "lr": 1}', '{"password": "***", "lr": 1}'),
        ("https://0123456789abcdef01234567@host/repo.git", "https://***@host/repo.git"),
        ("https://host/?key=abc&page=2", "https://host/?key=***&page=2"),
        ("url='https://host/?token=abc'", "url='https://host/?token=***'"),
        ("Invalid key: 5 is out of bounds", "Invalid key: 5 is out of bounds"),
    ],
)
def test_a_secret_in_text_is_masked_whole(text, masked):
    assert Secrets().in_text(text) == masked


def test_only_a_literal_is_masked_in_code():
    assert Secrets().in_text("key = project(x, token='abc')", code=True) == "key = project(x, token='***')"


def test_an_argument_is_masked_if_it_becomes_a_secret_hyperparameter(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "-k", "swordfish99"])
    train(api_key="swordfish99")
    assert b"swordfish99" not in Path(only_record().summary.path).read_bytes()


def test_an_object_store_gets_an_error_before_the_teardown_ends(monkeypatch, tmp_path):
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 3600.0)
    folder, seen = f"memory://{tmp_path.name}", []

    def wait_for(outcome, event):
        for _ in range(2000):
            if storage.exists(folder) and [each.outcome for each in find_runs(folder)] == [outcome]:
                seen.append(outcome)
                break
            time.sleep(0.01)

    trainer = quiet_trainer(history=folder)
    trainer.on("train_batch.ready", partial(wait_for, "running"), once=True)
    trainer.on("teardown.ready", partial(wait_for, "failed"))
    with pytest.raises(Boom):
        fail_at(trainer, 2).fit(Noisy())
    assert seen == ["running", "failed"]


def test_a_plugin_on_a_bare_runtime_takes_the_users_own_notes():
    runtime = sw.Runtime(max_epochs=1, plugins=[history := History("records")])
    runtime.on("train_batch.completed", lambda _: history.note("remark", "halfway"), every=3)
    runtime.fit(Regressor())
    assert [(each.kind, each.step, each.text) for each in only_record().notes] == [("remark", 3, "halfway")]


def test_lightnings_trainer_keeps_one_too():
    from stepwell.lightning import Trainer
    from tests.lightning.project import build as build_for_lightning

    trainer, module = build_for_lightning(Trainer, "plain", logger=True)
    trainer.fit(module)
    record = only_record()
    assert (record.summary.outcome, record.batches[-1].step + 1) == ("finished", trainer.global_step)
    assert record.curves and "log_metrics" not in vars(trainer.logger)


def count_reads():
    from tests.simulated_device import DEVICE, traffic

    found = []
    for history in (False, True):
        torch.manual_seed(0)
        flags = {"accelerator": DEVICE, "history": history, "limit_val_batches": 0, "enable_checkpointing": False}
        trainer, reads = quiet_trainer(**flags, logger=CSVLogger(".")), []
        trainer.on("train_batch.completed", lambda _, reads=reads: reads.append(traffic["reads"]))
        trainer.fit(Regressor())
        found.append([each - reads[0] for each in reads])
    assert found[0] == found[1]
    assert [each.loss is not None for each in only_record().batches] == [True] * 8


def test_no_step_waits_for_the_device_and_the_losses_arrive_later():
    pytest.importorskip("torch", "2.13")
    code = "from tests.history.test_record import count_reads; count_reads()"
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "PYTHONPATH": paths})


def test_format_1_keeps_opening():
    record = only_record(FORMAT_1)
    assert [(each.step, each.ending.outcome) for each in record.attempts] == [(0, "failed"), (8, "finished")]
    assert (len(record.batches), len(record.curves["loss"]), record.settings["hparams.lr"]) == (12, 12, 0.1)
    assert record.attempts[0].ending.line.endswith("in training_step") and not record.problems
