"""Every writer works where files can't be appended to, renamed, overwritten, linked or locked."""

import csv
import errno
import os
import shutil
import threading
import time
from itertools import count
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepwell as sw
from stepwell import storage
from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints.format import files
from stepwell.history import find_runs, read_run
from stepwell.journal import Journal, read_journal
from stepwell.loggers import CSVLogger, TensorBoardLogger, event_uploads
from stepwell.storage import mounts
from tests.distributed.ranks import ddp_flags, rank, results_of
from tests.models import Boom, Regressor, fail_at, loader, quiet_trainer
from tests.storage import buckets
from tests.storage.buckets import Objects

KINDS = ["url", *buckets.MOUNTS]
FOLDER = Path("a bucket")


@pytest.fixture
def bucket(request, monkeypatch):
    return buckets.make(request.param, FOLDER, monkeypatch)


def on(*kinds):
    return pytest.mark.parametrize("bucket", kinds, indirect=True)


class Logged(Regressor):
    def __init__(self, width=3):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))


def trainer(root, **flags):
    torch.manual_seed(0)
    loggers = [CSVLogger(root, "csv", flush_logs_every_n_steps=2), TensorBoardLogger(root, "board")]
    saver = ModelCheckpoint(f"{root}/kept", monitor="val_loss", save_last=True)
    usual = {"default_root_dir": root, "max_epochs": 3, "log_every_n_steps": 1}
    return quiet_trainer(logger=loggers, callbacks=saver, **{**usual, **flags})


def scalars(folder, tag="loss"):
    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def rows(folder):
    return list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))


def left_in(root):
    """What a user's own tools find there."""
    table = Path(root, "csv/version_0")
    kept = {each.name: torch.load(each)["state_dict"]["layer.weight"].tolist() for each in Path(root).glob("kept/*")}
    return rows(table), scalars(Path(root, "board/version_0")), (table / "hparams.yaml").read_text(), kept


def litter():
    return sorted(each.name for each in FOLDER.rglob(".stepwell-*"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    trainer(str(root)).fit(Logged())
    found = left_in(root)
    assert [len(each) for each in found] == [15, 12, len("width: 3\n"), 2]
    return found


@on(*KINDS)
def test_a_run_that_fails_twice_leaves_what_an_unbroken_one_leaves_on_a_disk(bucket, unbroken):
    for step in (5, 10):
        with pytest.raises(Boom):
            fail_at(trainer(bucket), step).fit(Logged(), ckpt_path="auto")
    (FOLDER / ".pl_auto_save.ckpt").unlink()  # As after a kill, so there are rows to take back.
    (last := trainer(bucket)).fit(Logged(), ckpt_path="auto")
    assert last.ckpt_path.startswith(f"{bucket}/kept/")
    assert left_in(FOLDER) == unbroken
    (summary,) = find_runs(bucket)
    assert (summary.outcome, summary.global_step, len(read_run(summary.path).attempts)) == ("finished", 12, 3)
    assert litter() == [] and "stepwell-uploads" not in [each.name for each in threading.enumerate()]


@on("mountpoint", "gcsfuse")
def test_a_rewind_brings_back_the_files_that_were_pushed_out(bucket, unbroken):
    run, points, steps = trainer(bucket), [], []
    run.on("train_batch.ready", lambda _: steps.append(run.global_step))
    run.on("train_batch.completed", lambda _: points.append(run.capture()), when=lambda _: run.global_step == 6)
    run.on("train_batch.completed", lambda _: run.rewind(points[0]), when=lambda _: run.global_step == 10, once=True)
    run.fit(Logged())
    assert steps == [*range(10), *range(6, 12)] and left_in(FOLDER) == unbroken


@on("mountpoint")
def test_a_process_whose_run_was_resumed_by_another_writes_no_more(bucket, unbroken):
    def take_over(event):
        first.checkpoint_connector.wait()
        trainer(bucket).fit(Logged(), ckpt_path="auto")

    first = trainer(bucket)
    first.on("train_batch.completed", take_over, when=lambda _: first.global_step == 6, once=True)
    with pytest.warns(UserWarning, match="has resumed this run"):
        first.fit(Logged())
    assert left_in(FOLDER) == unbroken


@on("mountpoint")
def test_a_record_and_a_journal_are_uploaded_during_the_run_and_show_it_as_running(bucket):
    path, seen = f"{bucket}/train.journal", []

    def look(event):
        for _ in range(400):
            if storage.exists(path) and find_runs(bucket):
                break
            time.sleep(0.05)
        seen.extend([find_runs(bucket)[0].outcome, read_journal(path).runs[-1].outcome])

    run = quiet_trainer(default_root_dir=bucket, history=bucket, plugins=Journal(path))
    run.on("train_epoch.completed", look, once=True)
    run.fit(Regressor())
    with pytest.raises(Boom):
        fail_at(quiet_trainer(enable_checkpointing=False, plugins=Journal(path)), 1).fit(Regressor())
    assert seen == ["running"] * 2
    assert [each.outcome for each in read_journal(path).runs] == ["finished", "failed"]


@on("url", "mountpoint")
def test_all_that_the_summary_writer_writes_arrives_and_no_piece_grows_for_ever(bucket, monkeypatch):
    monkeypatch.setattr(event_uploads, "PIECE_BYTES", 500)
    logger = TensorBoardLogger(bucket, "", version="run")
    writer = logger.experiment
    for step in range(40):
        logger.log_metrics({"loss": step}, step)
        if step % 3 == 0:
            logger.save()
    writer.add_scalars("both", {"first": 1.0}, 7)
    writer.add_embedding(torch.eye(2), tag="words")
    logger.finalize("success")
    writer.add_scalar("loss", 40, 40)  # A script may have kept it.
    writer.close()
    assert writer.log_dir == logger.log_dir
    assert scalars(FOLDER / "run") == [(step, step) for step in range(41)]
    assert scalars(FOLDER / "run/both_first", "both") == [(7, 1.0)]
    assert (FOLDER / "run/00000/words/tensors.tsv").read_text() == "1.0\t0.0\n0.0\t1.0\n"
    assert max(each.stat().st_size for each in FOLDER.glob("run/events*")) < 600


@on("url")
def test_a_table_is_never_downloaded_and_its_uploads_grow_only_in_step_with_it(bucket):
    logger = CSVLogger(bucket, "", version="run", flush_logs_every_n_steps=1)
    for step in range(2000):
        logger.log_metrics({"loss": step}, step)
    logger.finalize("success")
    assert [int(row["loss"]) for row in rows(FOLDER / "run")] == list(range(2000))
    assert Objects.traffic["down"] == 0
    assert Objects.traffic["up"] < 15 * (FOLDER / "run/metrics.csv").stat().st_size


class Killed(BaseException):
    pass


def write_until_killed(path, data, steps):
    """Nothing is cleaned up after the kill, which comes at a removal or halfway through a copy. Whether it came."""
    done, remove = count(), os.remove

    def step():
        if next(done) >= steps:
            raise Killed

    def copy_in_halves(source, file, length):
        file.write(source.read(len(data) // 2))
        step()
        file.write(source.read())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", copy_in_halves)
        patch.setattr(os, "remove", lambda path: (step(), remove(path), step()))
        try:
            storage.write_bytes(path, data)
        except Killed:
            return True
    return False


@on("mountpoint", "unnamed")
def test_two_kills_at_any_steps_of_replacing_a_file_leave_whole_contents(bucket):
    path, versions = f"{bucket}/last.ckpt", [b"the oldest", b"newer than that", b"newest"]
    found = set()
    for first in range(7):
        for second in range(9):
            storage.write_bytes(path, versions[0])
            assert os.listdir(bucket) == ["last.ckpt"]
            for steps, data in zip((first, second), versions[1:], strict=True):
                before = storage.read(path, lambda file: file.read())
                killed = write_until_killed(path, data, steps)
                now = storage.read(path, lambda file: file.read())
                assert now == data or (killed and now == before)
                assert storage.files_in(bucket) == [path] and storage.size(path) == len(now)
                found.add((killed, now))
    assert len(found) == 5
    write_until_killed(path, b"removed", 3)
    storage.remove(path)
    assert os.listdir(bucket) == []


@on("mountpoint")
def test_a_run_resumes_from_a_checkpoint_whose_replacement_was_killed(bucket):
    quiet_trainer(default_root_dir=bucket, max_epochs=1).fit(Regressor())
    (path,) = map(str, Path(bucket).rglob("*.ckpt"))
    assert write_until_killed(path, Path(path).read_bytes(), 2) and not os.path.exists(path)
    (resumed := quiet_trainer(default_root_dir=bucket)).fit(Regressor(), ckpt_path="auto")
    assert resumed.ckpt_path == path and litter() == []


@on("mountpoint")
def test_a_mount_that_can_not_delete_either_is_told_what_it_needs(bucket, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    storage.write_bytes(f"{bucket}/file", b"old")
    monkeypatch.setattr(os, "remove", refuse)
    with pytest.raises(PermissionError, match="--allow-delete"):
        storage.write_bytes(f"{bucket}/file", b"new")
    assert Path(bucket, "file").read_bytes() == b"old"


def test_only_the_mounts_of_buckets_are_taken_for_them(tmp_path, monkeypatch):
    lines = ["/dev/sda / ext4", "s3fs {}/s3 fuse.s3fs", "/dev/sdb {}/s3/disk xfs", "JuiceFS:a {}/juice fuse.juicefs"]
    Path("mounts").write_text("".join(f"{each.format(tmp_path)} rw 0 0\n" for each in lines))
    monkeypatch.setattr(mounts, "TABLE", "mounts")
    os.mkdir("juice")
    os.symlink("s3/runs", "link")
    found = [each for each in ("s3", "s3/a/b", "s3/disk/a", "s3x", "juice/a", "link") if storage.is_bucket(each)]
    assert found == ["s3", "s3/a/b", "link"] and os.listdir("juice") == []


@on("url")
def test_a_checkpoint_is_hardly_downloaded_to_look_at_it(bucket):
    weights = {str(number): torch.randn(50_000) for number in range(40)}
    files.write({"state_dict": weights, "global_step": 3}, path := f"{bucket}/large.ckpt")
    size = Objects.traffic["up"]
    assert files.peek(path)["global_step"] == 3
    assert Objects.traffic.pop("down") < size / 20 or torch.__version__ < "2.13"  # It reads tensors for "meta" too.
    torch.testing.assert_close(sw.load_checkpoint(path)["state_dict"], weights, rtol=0, atol=0)


@on("url")
def test_a_read_fetches_at_most_twice_what_it_needs_and_a_long_one_takes_few_requests(bucket):
    data = os.urandom(4 << 20)
    storage.write_bytes(path := f"{bucket}/file", data)
    for start, length in [(0, 10), (1 << 20, 100_000), (5, 3 << 20), (len(data) - 3, 10)]:
        Objects.traffic.clear()
        with storage.reading(path) as file:
            file.seek(start)
            read = b"".join(file.read(min(1000, length - at)) for at in range(0, length, 1000))
        assert read == data[start : start + length]
        assert Objects.traffic["down"] <= 2 * length and Objects.traffic["fetches"] <= 10


def save_and_resume_in_shards(kind):
    bucket = buckets.make(kind, FOLDER, pytest.MonkeyPatch())

    def fit(steps, **options):
        torch.manual_seed(0)
        run = quiet_trainer(**ddp_flags(strategy="fsdp"), max_steps=steps, enable_checkpointing=False)
        run.fit(module := Regressor(), loader(8), **options)
        return run, module.layer.weight.full_tensor()

    path = f"{bucket}/one.ckpt"
    if kind != "url" and rank() == 0:
        storage.write_bytes(path, b"an ordinary file, which is in the way")
    run, _ = fit(2)
    run.save_checkpoint(f"{bucket}/other.ckpt")
    downloaded = Objects.traffic["down"]
    for _ in range(2):
        run.save_checkpoint(path)
    return downloaded, torch.equal(fit(4, ckpt_path=path)[1], fit(4)[1])


@pytest.mark.parametrize("kind", ["url", *(pytest.param(each, marks=pytest.mark.slow) for each in buckets.MOUNTS)])
def test_a_sharded_save_reads_nothing_back_and_replaces_the_one_before(kind, monkeypatch):
    assert results_of(save_and_resume_in_shards, 2, kind) == [(0, True)] * 2
    assert sorted(os.listdir(FOLDER)) == ["one.ckpt", "other.ckpt"] and len(os.listdir(FOLDER / "one.ckpt")) == 2
    if kind != "url":
        path = f"{buckets.make(kind, FOLDER, monkeypatch)}/one.ckpt"
        sw.checkpoints.merge_checkpoint(path, path)
        assert torch.load(path)["global_step"] == 2 and sorted(os.listdir(FOLDER)) == ["one.ckpt", "other.ckpt"]
